"""Reads classes and instances without running their code, which could hide or invent members."""

import abc
import gc
import threading
from collections.abc import Callable
from types import BuiltinFunctionType, GetSetDescriptorType, MemberDescriptorType
from typing import Any

from megaaot.torch._calls.names import IMMUTABLE
from megaaot.torch._key import code

# The class and its bases, in the order of lookup.
mro: Callable[[type], tuple[type, ...]] = vars(type)["__mro__"].__get__
_module_of, _name_of = vars(type)["__module__"].__get__, vars(type)["__qualname__"].__get__
_members_of, _flags_of = vars(type)["__dict__"].__get__, vars(type)["__flags__"].__get__


def label(kind: type) -> str:
    return f"{code.module_name(_module_of(kind))}.{_name_of(kind).replace('.<locals>', '')}"


def members(kind: type) -> dict[str, Any]:
    """The dict itself, for which `vars` gives a proxy. Never write to it."""
    own: dict[str, Any]
    (own,) = gc.get_referents(_members_of(kind))
    return own


def member(kind: type, name: str) -> Any:
    """The class's own member of that name, or a base's, or None."""
    return next((members(base)[name] for base in mro(kind) if name in members(base)), None)


def can_change(kind: type) -> bool:
    """Whether its members, and an instance's `__class__`, can be assigned."""
    return not _flags_of(kind) & IMMUTABLE


def native_base(kind: type) -> type | None:
    """The base that is written in C, if its instances keep anything there."""
    for base in mro(kind)[:-1]:
        is_native = (
            not can_change(base) or type(members(base).get("__new__")) is BuiltinFunctionType
        )
        if is_native and base.__basicsize__ > object.__basicsize__:
            return base
    return None


def attributes(value: object) -> dict[str, Any] | None:
    """An instance's own dict, got without running any of its code."""
    # A threading.local has one for each thread, which no descriptor gives.
    if issubclass(type(value), threading.local):
        return threading.local.__getattribute__(value, "__dict__")  # type: ignore[no-any-return,arg-type]
    for base in mro(type(value)):
        getter = members(base).get("__dict__")
        if type(getter) in (GetSetDescriptorType, MemberDescriptorType):
            found = getter.__get__(value)  # type: ignore[union-attr]
            return found if isinstance(found, dict) else None
    return None


def registered(kind: type) -> list[str]:
    """The labels of the classes that an abstract one's `register` was given."""
    references = vars(abc)["_get_dump"](kind)[0]
    return sorted(label(one) for reference in references if (one := reference()))


def slots(kind: type) -> dict[str, MemberDescriptorType]:
    return {
        name: member
        for base in reversed(mro(kind))
        if "__slots__" in members(base)
        for name, member in members(base).items()
        if type(member) is MemberDescriptorType
    }
