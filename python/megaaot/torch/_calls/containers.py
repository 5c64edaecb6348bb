"""Takes mappings, tuples, lists and dataclasses apart into their items or fields."""

import dataclasses
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence
from typing import Any

from megaaot.torch._calls.members import Form, Members


def is_container(kind: type) -> bool:
    return issubclass(kind, tuple | list | Mapping) or dataclasses.is_dataclass(kind)


def _members_of(value: Any) -> Members:
    """A dataclass's include the attributes that were assigned to it later."""
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, tuple | list):
        return list(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
    names += [name for name in getattr(value, "__dict__", ()) if name not in names]
    return [(name, getattr(value, name)) for name in names]


def _assemble(kind: Any, members: Members) -> Any:
    if issubclass(kind, Mapping):
        mapping: Callable[..., Any] = kind
        is_dataclass = hasattr(kind, "__dataclass_fields__")
        return mapping(**dict(members)) if is_dataclass else mapping(dict(members))
    if hasattr(kind, "_fields"):
        return tuple.__new__(kind, [value for _, value in members])
    if issubclass(kind, tuple | list):
        return kind([value for _, value in members])
    # Its __post_init__ has done its work on these members already.
    made = object.__new__(kind)
    for name, value in members:
        object.__setattr__(made, name, value)
    return made


def _fill(container: Any, members: Members) -> None:
    if isinstance(container, MutableMapping):
        container.clear()
        for key, item in members:
            container[key] = item
    elif isinstance(container, MutableSequence):
        container[:] = [item for _, item in members]
    else:
        for key in dict(_members_of(container)).keys() - dict(members).keys():
            object.__delattr__(container, key)
        for key, item in members:
            object.__setattr__(container, key, item)


CONTAINER = Form(_members_of, _assemble, _fill)
