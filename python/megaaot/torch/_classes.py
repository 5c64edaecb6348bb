"""A class as attribute lookup sees it, whatever its metaclass shows instead."""

import gc
import inspect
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


def makers(kind: type) -> dict[str, Any]:
    """Its own methods that may run when a class that derives from it, or is its instance, is used.

    Those with which a metaclass makes a class have run by then.
    """
    own = members(kind)
    if issubclass(kind, type):
        keys = [key for key in own if key.startswith("__") and inspect.isfunction(own[key])]
        return {key: own[key] for key in keys if key != "__init__"}
    return {key: own[key] for key in ("__new__", "__init__") if key in own}


def can_be_swapped(kind: type) -> bool:
    """Whether an instance's `__class__` can be assigned."""
    return not kind.__flags__ & _IMMUTABLE
