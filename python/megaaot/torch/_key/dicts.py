"""Finds which of many dicts have changed.

One loop in C compares dicts with what they held. Where Python can report writes to dicts, only
those that it has reported are compared, so the time doesn't depend on how many there are.
"""

import ctypes
import functools
import sys
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

from megaaot.torch._key import loops
from megaaot.torch._key.loops import address_of, words

WRITES_KEPT = 1024
# Looking up one write in Python takes about as long as comparing this many dicts in C.
_DICTS_PER_WRITE = 8


def items_of(one: dict[Any, Any]) -> list[Any]:
    """Its keys and values in turn."""
    return list(chain.from_iterable(dict.items(one))) if dict.__len__(one) else []


class Writes(ctypes.Structure):
    """The ids of the watched dicts that were last written to, in a ring that dicts.c fills."""

    _fields_ = (("count", ctypes.c_size_t), ("dicts", ctypes.c_size_t * WRITES_KEPT))

    def since(self, start: int, most: int) -> set[int] | None:
        """None if there have been more than `most`, or if the ring no longer has them all."""
        end, ring = self.count, self.dicts
        if end - start > most:
            return None
        written = {ring[index % WRITES_KEPT] for index in range(start, end)}
        return written if self.count - start <= WRITES_KEPT else None


class Watcher(NamedTuple):
    number: int
    writes: Writes


@functools.cache
def watcher() -> Watcher | None:
    """The process's one watcher of dicts, or None if it can't have one that misses nothing."""
    library, version = loops.native(), sys.version_info[:3]
    # Python 3.13.0 doesn't report some assignments to attributes, and the ring needs the GIL.
    if library is None or version < (3, 12) or version == (3, 13, 0) or "t" in sys.abiflags:
        return None
    try:
        number = ctypes.pythonapi["PyDict_AddWatcher"](library.note_write)
    except RuntimeError:  # Python has room for only a few
        return None
    return Watcher(number, Writes.in_dll(library, "dict_writes"))


class Dicts:
    """Holds the addresses of the dicts' keys and values. The caller keeps the values that matter
    alive, so that no other object is given the address of one."""

    def __init__(self, dicts: Sequence[dict[Any, Any]]) -> None:
        self._dicts, self._keys = list(dicts), [*chain.from_iterable(map(dict.keys, dicts))]
        self._library, self._watcher = loops.native(), watcher()
        ids = words(map(id, dicts))
        self._all = words(range(len(ids)))
        self._numbers = dict(zip(ids, self._all, strict=True))
        if self._library and self._watcher:
            watch = loops.python_function("PyDict_Watch")
            self._library.watch_all(watch, self._watcher.number, address_of(ids), len(ids))
        self._accepted = self.mark()
        starts, addresses = [], list[int]()
        for one in dicts:
            starts.append(len(addresses))
            addresses += (id(one), *map(id, items_of(one)), 0)
        self._starts, self._held = words(starts), words(addresses)

    def mark(self) -> int:
        """Stands for this moment, for `accept`."""
        return self._watcher.writes.count if self._watcher else 0

    def accept(self, mark: int) -> None:
        """Says that no change up to that moment matters, so those needn't be given again."""
        self._accepted = mark

    def _suspects(self) -> Sequence[int]:
        most = len(self._all) // _DICTS_PER_WRITE
        written = self._watcher.writes.since(self._accepted, most) if self._watcher else None
        if written is None:
            return self._all
        return [self._numbers[one] for one in written if one in self._numbers]

    def maybe_changed(self) -> Sequence[int]:
        """The numbers of those that may not hold the very objects that they did."""
        suspects = self._suspects()
        if not suspects or self._library is None:
            return suspects
        numbers, next_item = words(suspects), loops.python_function("PyDict_Next")
        arrays = map(address_of, (self._held, self._starts, numbers))
        return numbers[: self._library.keep_changed(next_item, *arrays, len(numbers))]
