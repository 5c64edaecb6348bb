"""Finds, with one loop in C, which of many dicts have changed."""

import array
import ctypes
import functools
from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any


def items_of(one: dict[Any, Any]) -> list[Any]:
    """Its keys and values in turn."""
    return list(chain.from_iterable(dict.items(one))) if dict.__len__(one) else []


@functools.cache
def native() -> Callable[[int, int], int] | None:
    """The loop, or None in a checkout where it isn't built."""
    path = Path(__file__).parents[2] / "libexec/megaaot_dicts.so"
    if not path.exists():
        return None
    find = ctypes.PyDLL(str(path)).find_changed
    find.argtypes, find.restype = [ctypes.c_void_p] * 3, ctypes.c_size_t
    return functools.partial(find, ctypes.cast(ctypes.pythonapi.PyDict_Next, ctypes.c_void_p))


class Dicts:
    """Holds the addresses of the dicts' keys and values. The caller keeps the values that matter
    alive, so that no other object is given the address of one."""

    def __init__(self, dicts: Sequence[dict[Any, Any]]) -> None:
        self._dicts, self._keys = list(dicts), [*chain.from_iterable(map(dict.keys, dicts))]
        addresses: list[int] = []
        for one in dicts:
            addresses += (id(one), *map(id, items_of(one)), 0)
        self._held = array.array("Q", [*addresses, 0])

    def maybe_changed(self) -> Sequence[int]:
        """The numbers of those that may not hold the very objects that they did."""
        find = native()
        if find is None:
            return range(len(self._dicts))
        numbers = array.array("Q", bytes(8 * len(self._dicts)))
        return numbers[: find(self._held.buffer_info()[0], numbers.buffer_info()[0])]
