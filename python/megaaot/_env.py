"""Environment defaults for training with graphs."""

import os

from megaaot._native.declarations import megaaot_env_callback
from megaaot._native.library import library


def apply_env_defaults() -> dict[str, str]:
    """Sets the variables that `megaaot env` lists, unless the user has. Call it before importing
    PyTorch. Returns "set_by_megaaot", "user_provided" or "off" for each."""
    sources: dict[str, str] = {}

    def report(name: bytes, value: bytes | None, source: bytes, _: object) -> None:
        sources[name.decode()] = source.decode()
        # Python has a copy of the environment, which is the one that PyTorch reads.
        if value is not None:
            os.environb[name] = value

    library().megaaot_apply_env_defaults(megaaot_env_callback(report), None)
    return sources
