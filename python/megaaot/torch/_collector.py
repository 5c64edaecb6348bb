"""Pauses Python's garbage collector, and lists the objects that it knows of."""

import contextlib
import gc
import sys
from collections.abc import Iterator
from typing import Any

_FROZEN_BY_PYTHON = 10_000


def has_frozen() -> bool:
    """Whether the program has called `gc.freeze`. Python freezes a few objects by itself."""
    return gc.get_freeze_count() > _FROZEN_BY_PYTHON


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """Pauses the collector meanwhile. Otherwise a hit sets off dozens of collections."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def all_objects() -> list[Any]:
    """All that the collector tracks. It doesn't list what `gc.freeze` has frozen, which is found by
    following references instead."""
    found = gc.get_objects()
    if has_frozen():
        seen, last = set(map(id, found)), [*found, sys.modules]
        while last:
            held = {id(one): one for one in filter(gc.is_tracked, gc.get_referents(*last))}
            last = [held[number] for number in held.keys() - seen]
            seen.update(held)
            found += last
    return found
