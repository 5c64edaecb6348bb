"""Takes any other object apart: a BlockMask, a cache of keys and values, a class that is registered
with pytree.

An object of Python's making is its attributes, and the items of any container that it extends. It
is copied without its constructor or its pytree functions, which may leave an attribute out or work
one out again. Those functions serve only for a class that keeps its contents in C.
"""

import collections
import contextlib
import types
from typing import Any

from megaaot.torch._calls.members import Form, Members, Part, split
from megaaot.torch._compat import pytree

_IMMUTABLE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
_DICTS = (dict, collections.OrderedDict, collections.defaultdict, collections.UserDict)
_SEQUENCES = (list, tuple, collections.deque)
# What C keeps of a container besides its items.
_SETTINGS: dict[type, str] = {
    collections.defaultdict: "default_factory",
    collections.deque: "maxlen",
}


def _base_of(kind: type) -> Any:
    """The nearest base whose instances hold more than attributes, or else `object`."""
    for base in kind.__mro__:
        is_native = base.__flags__ & _IMMUTABLE or isinstance(
            vars(base).get("__new__"), types.BuiltinFunctionType
        )
        if base in _DICTS or (is_native and base.__basicsize__ > object.__basicsize__):
            return base
    return object


def can_copy(kind: type) -> bool:
    """Whether Python can see all of an instance. A copy's finalizer might close what both hold."""
    is_open = _base_of(kind) in (object, types.SimpleNamespace, *_DICTS, *_SEQUENCES)
    return is_open and not hasattr(kind, "__del__")


def _slots(kind: type) -> dict[str, types.MemberDescriptorType]:
    return {
        name: member
        for base in reversed(kind.__mro__)
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    }


def attributes_of(value: Any) -> dict[str, Any]:
    """Those in its dict, and those in its slots."""
    found = dict(vars(value)) if type(value).__dictoffset__ else {}
    for name, slot in _slots(type(value)).items():
        with contextlib.suppress(AttributeError):
            found[name] = slot.__get__(value)
    return found


def set_attributes(value: Any, attributes: dict[str, Any]) -> None:
    """Assigns them without running any of the class's code."""
    slots = _slots(type(value))
    for name, item in attributes.items():
        if name in slots:
            slots[name].__set__(value, item)
        else:
            vars(value)[name] = item


def _members_of(value: Any) -> Members:
    base, attributes = _base_of(type(value)), attributes_of(value)
    if base is collections.UserDict:
        items = list(attributes.pop("data").items())
    elif base in _DICTS:
        items = list(base.items(value))
    elif base in _SEQUENCES:
        items = list(enumerate(base.__iter__(value)))
    else:
        return list(attributes.items())
    if base in _SETTINGS:
        attributes[_SETTINGS[base]] = getattr(value, _SETTINGS[base])
    return items + [(Part(name), item) for name, item in attributes.items()]


def _fill(value: Any, members: Members) -> None:
    base, (items, attributes) = _base_of(type(value)), split(members)
    if base is collections.UserDict:
        attributes["data"] = dict(items)
    elif base in _DICTS:
        base.clear(value)
        for key, item in items:
            base.__setitem__(value, key, item)
        if base is collections.defaultdict:
            object.__setattr__(value, _SETTINGS[base], attributes.pop(_SETTINGS[base]))
    elif base is collections.deque:
        base.__init__(value, [item for _, item in items], attributes.pop(_SETTINGS[base]))
    elif base is list:
        base.__init__(value, [item for _, item in items])
    elif base is not tuple:
        attributes = dict(items)
    for name in attributes_of(value).keys() - attributes.keys():
        object.__delattr__(value, name)
    set_attributes(value, attributes)


def _assemble(kind: Any, members: Members) -> Any:
    base = _base_of(kind)
    if base is tuple:
        made = tuple.__new__(kind, [item for _, item in split(members)[0]])
    else:
        made = base.__new__(kind)
    _fill(made, members)
    return made


def _children_of(value: Any) -> Members:
    children, context = pytree.flatten(value)
    return [*enumerate(children), (Part("context"), context)]


def _unflatten(kind: type, members: Members) -> Any:
    children, parts = split(members)
    return pytree.unflatten(kind, [child for _, child in children], parts["context"])


OBJECT = Form(_members_of, _assemble, _fill)
NATIVE_NODE = Form(_children_of, _unflatten)
