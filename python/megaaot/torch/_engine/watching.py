"""Has the library watch CUDA's modules as they load. Only then can their kernels be recorded."""

# PyTorch loads its own CUPTI, which must be the one that is used.
import torch  # noqa: F401

from megaaot._errors import Error, MachineError
from megaaot._native.library import library
from megaaot.torch._settings import is_disabled, miss_policy

_why_not_watching: str | None = None


def start_watching() -> None:
    """Keeps a failure for `check_watching`, since it matters only if a step misses."""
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
