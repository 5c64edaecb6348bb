"""Keeps Python's garbage collector from slowing a run's start."""

import contextlib
import gc
from collections.abc import Iterator

_NEVER = 1 << 30
_FROZEN_BY_PYTHON = 10_000


@contextlib.contextmanager
def loading() -> Iterator[None]:
    """Turns off automatic collections of the oldest generation meanwhile. Loading steps makes many
    lasting objects, which would set one off. It takes as long as the loading, and finds nothing."""
    thresholds = gc.get_threshold()
    gc.set_threshold(*thresholds[:2], _NEVER)
    try:
        yield
    finally:
        # Freezing and unfreezing resets the counts that would start that collection afterwards.
        # Skip it if the program has frozen objects itself, since it would unfreeze those too.
        if gc.get_freeze_count() < _FROZEN_BY_PYTHON:
            gc.freeze()
            gc.unfreeze()
        gc.set_threshold(*thresholds)
