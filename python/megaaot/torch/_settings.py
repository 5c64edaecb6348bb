"""What the environment asks for, and the watch on modules that recording needs."""

import os

# PyTorch loads its own CUPTI, which must be the one that is used.
import torch  # noqa: F401

from megaaot._errors import Error, MachineError, UsageError
from megaaot._library import library

MISS_POLICIES = ("record", "error", "eager")

_why_not_watching: str | None = None


def is_disabled() -> bool:
    value = os.environ.get("MEGAAOT_DISABLE", "")
    if value not in ("", "0", "1"):
        raise UsageError(f"MEGAAOT_DISABLE must be 0 or 1, not {value!r}")
    return value == "1"


def miss_policy(asked: str = "record") -> str:
    from_environment = os.environ.get("MEGAAOT_ON_MISS")
    for name, value in (("on_miss", asked), ("MEGAAOT_ON_MISS", from_environment or asked)):
        if value not in MISS_POLICIES:
            raise UsageError(f"{name} must be one of {', '.join(MISS_POLICIES)}, not {value!r}")
    return from_environment or asked


def start_watching() -> None:
    """A failure matters only if a step misses, so it is kept until then."""
    global _why_not_watching
    if is_disabled() or miss_policy() != "record":
        return
    try:
        library().megaaot_watch_modules()
    except Error as error:
        _why_not_watching = str(error)


def stop_watching() -> None:
    """Frees CUPTI for torch.profiler. Afterwards steps can be loaded, but not recorded."""
    if not is_disabled():
        library().megaaot_stop_watching()


def check_watching() -> None:
    if _why_not_watching:
        raise MachineError(f"cannot record: {_why_not_watching}")
