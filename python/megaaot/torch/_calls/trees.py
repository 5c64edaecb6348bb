"""Nested inputs and outputs: their tensors by name, and their shape as JSON.

A later process has to rebuild a step's outputs without calling it, so the shape is stored.
"""

import dataclasses
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from megaaot._errors import UsageError
from megaaot.torch._calls import attributes

_ESCAPED = frozenset(" =%")

Tree = Any  # JSON
# Makes a value from its tree, given a function that gives each tensor by name.
Builder = Callable[[Callable[[str], torch.Tensor]], Any]


def members_of(value: Any) -> list[tuple[Any, Any]] | None:
    """A container's members by key, position or name, or None for any other value. A dataclass's
    include the attributes that were assigned to it later."""
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, tuple | list):
        return list(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
        names += [name for name in getattr(value, "__dict__", ()) if name not in names]
        return [(name, getattr(value, name)) for name in names]
    return None


def _assemble(kind: Any, members: list[tuple[Any, Any]]) -> Any:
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


def _remake(name: str, kind: type, members: list[tuple[Any, Any]]) -> Any:
    """Assembles a container, and checks that its constructor has left the members as they are."""
    problem = UsageError(
        f"{name} is a {kind.__qualname__}, which can't be made again from its members; use a dict, "
        "a list or a dataclass"
    )
    try:
        made = _assemble(kind, members)
    except Exception as error:
        raise problem from error
    if [(k, id(v)) for k, v in members_of(made) or ()] != [(k, id(v)) for k, v in members]:
        raise problem
    return made


def nodes(arguments: Mapping[str, Any]) -> Iterator[tuple[str, Any, list[tuple[Any, Any]] | None]]:
    """Each value at any depth, with its name, and with its members if it is a container."""
    waiting = list(arguments.items())
    while waiting:
        name, value = waiting.pop()
        members = members_of(value)
        yield name, value, members
        waiting += [(f"{name}.{field_name(key)}", item) for key, item in members or ()]


def check_keys(name: str, members: list[tuple[Any, Any]]) -> None:
    if not all(type(key) in attributes.JSON_CONSTANTS for key, _ in members):
        raise UsageError(f"the keys of {name} must be strings or numbers")


def field_name(text: object) -> str:
    """Escapes a name for use in a key, whose fields can't have a space or an equals sign."""
    name = str(text)
    if name.isidentifier() or (name.isprintable() and _ESCAPED.isdisjoint(name)):
        return name
    return "".join(c if c.isprintable() and c not in _ESCAPED else f"%{ord(c):02X}" for c in name)


def name_clash(name: str) -> UsageError:
    """The error for two tensors with one name. A launch would give one the other's values."""
    return UsageError(
        f"two tensors would be named {name}; rename an argument or a key, or keep them in a list"
    )


def flatten(value: Any, name: str, tensors: dict[str, torch.Tensor]) -> Any:
    """Adds the tensors to `tensors`, and returns all the rest in a form that can be hashed."""
    if isinstance(value, torch.Tensor):
        if name in tensors:
            raise name_clash(name)
        tensors[name] = value
        return attributes.marked(torch.Tensor, attributes.of(value))
    if isinstance(value, attributes.CONSTANTS):
        return attributes.marked(repr(value), attributes.of(value))
    members = members_of(value)
    if members is None:
        raise UsageError(
            f"{name} is a {type(value).__name__}; a step takes and returns tensors, numbers, "
            "strings and None, in tuples, lists, dicts and dataclasses"
        )
    inner = [(key, flatten(item, f"{name}.{field_name(key)}", tensors)) for key, item in members]
    return attributes.marked((type(value).__name__, *inner), attributes.of(value, members))


def substitute(value: Any, name: str, tensors: Mapping[str, torch.Tensor]) -> Any:
    """A copy of the value, with other tensors in it."""
    members = members_of(value)
    if isinstance(value, torch.Tensor):
        made = tensors[name]
    elif members is None:
        return value
    else:
        inner = [
            (key, substitute(one, f"{name}.{field_name(key)}", tensors)) for key, one in members
        ]
        made = _remake(name, type(value), inner)
    attributes.give(made, name, attributes.of(value, members or ()))
    return made


def find_named(module: str, qualified: str) -> Any:
    found: Any = sys.modules.get(module)
    for part in qualified.split("."):
        found = getattr(found, part, None)
    return found


def encode(value: Any, name: str) -> Tree:
    if isinstance(value, torch.Tensor):
        return {"tensor": name} | attributes.to_json(name, attributes.of(value))
    if type(value) in attributes.JSON_CONSTANTS:
        return {"constant": value}
    kind, members = type(value), members_of(value)
    if members is None or find_named(kind.__module__, kind.__qualname__) is not kind:
        raise UsageError(
            f"{name} is a {kind.__qualname__}, which a later process couldn't rebuild; "
            "return a tuple, a dict, or a class that is defined at the top of a module"
        )
    check_keys(name, members)
    _remake(name, kind, members)
    inner = [[key, encode(item, f"{name}.{field_name(key)}")] for key, item in members]
    tree = {"class": [kind.__module__, kind.__qualname__], "members": inner}
    return tree | attributes.to_json(name, attributes.of(value, members))


def _class_of(tree: Tree) -> type:
    kind = find_named(*tree["class"])
    if not isinstance(kind, type):
        raise UsageError(f"the step returns a {'.'.join(tree['class'])}; import that module first")
    return kind


def builder(tree: Tree) -> Builder:
    """Finds the tree's classes now, so that a missing one is refused before any launch."""
    if "tensor" in tree:
        return lambda find: attributes.restored(find(tree["tensor"]), tree)
    if "constant" in tree:
        return lambda _: tree["constant"]
    kind, parts = _class_of(tree), [(key, builder(item)) for key, item in tree["members"]]
    return lambda find: attributes.restored(
        _assemble(kind, [(key, make(find)) for key, make in parts]), tree
    )


def _is_nameable(key: Any) -> bool:
    """Whether a dict's key reads the same in every process. A parameter and its `id` don't."""
    is_address = type(key) is int and key >= 1 << 32
    return attributes.is_constant(key) and not is_address


def nested_tensors(name: str, value: Any) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, list | tuple | dict):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for place, (key, item) in enumerate(items):
            shown = field_name(key) if _is_nameable(key) else f"#{place}"
            yield from nested_tensors(f"{name}.{shown}", item)
