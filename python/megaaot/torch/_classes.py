"""A class as attribute lookup sees it, whatever its metaclass shows instead."""

import gc
from collections.abc import Callable
from typing import Any

_IMMUTABLE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE

# The class and its bases, in the order of lookup.
lineage: Callable[[type], tuple[type, ...]] = vars(type)["__mro__"].__get__


def members(kind: type) -> dict[str, Any]:
    """The dict itself, for which `vars` gives a proxy. Never write to it."""
    own: dict[str, Any]
    (own,) = gc.get_referents(vars(type)["__dict__"].__get__(kind))
    return own


def can_be_swapped(kind: type) -> bool:
    """Whether an instance's `__class__` can be assigned."""
    return not kind.__flags__ & _IMMUTABLE
