"""Many dicts as they once were, and which of them have changed since."""

import array
import ctypes
import functools
from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

Items = list[Any]  # keys and values in turn


def items_of(one: dict[Any, Any]) -> Items:
    return list(chain.from_iterable(dict.items(one)))


@functools.cache
def native() -> Callable[[int, int], int] | None:
    """None in a checkout, where nothing is built, and then every dict has to be looked at."""
    path = Path(__file__).parents[1] / "libexec/megaaot_dicts.so"
    if not path.exists():
        return None
    find = ctypes.PyDLL(str(path)).find_changed
    find.argtypes, find.restype = [ctypes.c_void_p] * 3, ctypes.c_size_t
    return functools.partial(find, ctypes.cast(ctypes.pythonapi.PyDict_Next, ctypes.c_void_p))


class Dicts:
    def __init__(self, dicts: Sequence[dict[Any, Any]]) -> None:
        # This also keeps every object alive, so that no other is given its address.
        self._pairs = [(one, items_of(one)) for one in dicts]
        self._held = array.array("Q")
        for one, items in self._pairs:
            self._held.extend((id(one), *map(id, items), 0))
        self._held.append(0)

    def doubtful(self) -> list[tuple[dict[Any, Any], Items]]:
        """Each that may not hold the very objects that it did, with what it held."""
        find = native()
        if find is None:
            return self._pairs
        numbers = array.array("Q", bytes(8 * len(self._pairs)))
        count = find(self._held.buffer_info()[0], numbers.buffer_info()[0])
        return [self._pairs[number] for number in numbers[:count]]
