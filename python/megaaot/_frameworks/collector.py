"""Keeps Python's garbage collector from slowing a run's start."""

import contextlib
import gc
from collections.abc import Iterator

_NEVER = 1 << 30
_FROZEN_BY_PYTHON = 10_000


@contextlib.contextmanager
def loading() -> Iterator[None]:
    """Around the loading of steps, which makes many objects that last. Those would set off a
    collection of all objects, which takes about as long as the loading, and finds nothing."""
    thresholds = gc.get_threshold()
    gc.set_threshold(*thresholds[:2], _NEVER)
    try:
        yield
    finally:
        # This clears the collector's counts. It would also undo a program's own freeze.
        if gc.get_freeze_count() < _FROZEN_BY_PYTHON:
            gc.freeze()
            gc.unfreeze()
        gc.set_threshold(*thresholds)
