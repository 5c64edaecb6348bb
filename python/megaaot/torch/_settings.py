"""The settings that the adapter takes from the environment."""

import os

from megaaot._errors import UsageError

MISS_POLICIES = ("record", "error", "eager")


def is_disabled() -> bool:
    """Whether MEGAAOT_DISABLE has turned megaaot off, so that all runs as plain PyTorch."""
    value = os.environ.get("MEGAAOT_DISABLE", "")
    if value not in ("", "0", "1"):
        raise UsageError(f"MEGAAOT_DISABLE must be 0 or 1, not {value!r}")
    return value == "1"


def is_recording_ahead() -> bool:
    """Whether this runs under `megaaot record`, which names a log for the keys that are met."""
    return bool(os.environ.get("MEGAAOT_KEY_LOG"))


def played_rank_folder() -> str | None:
    """The command's folder, if this process plays one rank for `megaaot record --ranks`."""
    return os.environ.get("MEGAAOT_PLAYED_RANK") or None


def miss_policy(asked: str = "record") -> str:
    from_environment = os.environ.get("MEGAAOT_ON_MISS")
    for name, value in (("on_miss", asked), ("MEGAAOT_ON_MISS", from_environment or asked)):
        if value not in MISS_POLICIES:
            raise UsageError(f"{name} must be one of {', '.join(MISS_POLICIES)}, not {value!r}")
    return from_environment or asked
