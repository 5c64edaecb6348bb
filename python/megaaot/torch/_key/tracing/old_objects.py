"""Which objects were there before a call.

What a call makes for itself is no part of the key, and must not be held either, since that would
keep its activations alive.
"""

import functools
import gc
import types
from typing import Any

import torch

from megaaot.torch._collector import has_frozen
from megaaot.torch._key import classes, natives

_UNCHANGING = natives.SCALARS | {types.CodeType}
# What these hold is reached with no instruction that touches them.
_TRANSPARENT = (tuple, types.CellType, types.MethodType, functools.partial)


class OldObjects:
    """The garbage collector lists most objects. It leaves out a dict of numbers, an object that
    holds no other, and whatever is frozen. Each of those is added when its holder is first met,
    which is before the call can have written to the holder."""

    def __init__(self) -> None:
        self._objects: dict[int, Any] = {}
        self._opened: set[int] = set()
        self._has_frozen = has_frozen()

    def __contains__(self, number: int) -> bool:
        return number in self._objects

    def take(self) -> list[Any]:
        """Adds the objects that there are now, and returns them."""
        found = gc.get_objects()
        self._objects.update(zip(map(id, found), found, strict=True))
        self._opened.clear()
        return found

    def clear(self) -> None:
        self._objects.clear()

    def add(self, value: Any) -> None:
        """Adds a value that an old object holds, if the collector may not have listed it."""
        kind = type(value)
        if kind in _UNCHANGING:
            return
        # A block's stand-ins take the places of its parameters.
        if not gc.is_tracked(value) or (self._has_frozen and kind is not torch.nn.Parameter):
            self._objects[id(value)] = value
        if kind in _TRANSPARENT:
            self.open(value)

    def open(self, holder: Any) -> None:
        """Adds all that an old object holds, once."""
        if id(holder) in self._opened or id(holder) not in self._objects:
            return
        self._opened.add(id(holder))
        if issubclass(type(holder), type | types.ModuleType):
            return
        own = classes.attributes(holder)
        held = gc.get_referents(holder)
        if type(holder) is natives.CACHED_FUNCTION:
            held += gc.get_referents(*(one for one in held if type(one) is dict))
        for one in (*held, *(own or {}).values()):
            self.add(one)
