"""Tells, with loops in C, that many attributes are still the objects that they were."""

import sys
from collections.abc import Sequence
from itertools import repeat
from types import FunctionType
from typing import Any

from megaaot.torch._key import loops
from megaaot.torch._key.loops import address_of, words

# Asking for these by name raises an audit event, which is slow once any package has added a hook.
_FUNCTION_PARTS = {
    "__code__": "PyFunction_GetCode",
    "__defaults__": "PyFunction_GetDefaults",
    "__kwdefaults__": "PyFunction_GetKwDefaults",
}


class Attributes:
    """Takes the values that they have now, with None for one that is missing."""

    def __init__(self, owners: Sequence[object], names: Sequence[str]) -> None:
        self._owners, self._names = list(owners), list(map(sys.intern, names))
        self._library = loops.native()
        self.former = self.current()
        self._parts, self._others = words(()), words(())
        for owner, name, value in zip(self._owners, self._names, self.former, strict=True):
            if type(owner) is FunctionType and name in _FUNCTION_PARTS:
                get = loops.python_function(_FUNCTION_PARTS[name])
                self._parts.extend((get, id(owner), 0 if value is None else id(value)))
            else:
                self._others.extend((id(owner), id(name), id(value)))

    def current(self) -> list[Any]:
        return list(map(getattr, self._owners, self._names, repeat(None)))

    def are_same(self) -> bool:
        """False also if C can't tell. The caller then compares `current` with `former`."""
        library, parts, others = self._library, self._parts, self._others
        if library is None or not library.has_parts(address_of(parts), len(parts) // 3):
            return False
        get, release = map(loops.python_function, ("PyObject_GetAttr", "Py_DecRef"))
        try:
            return bool(library.has_attributes(get, release, address_of(others), len(others) // 3))
        except AttributeError:
            return False
