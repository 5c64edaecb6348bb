"""Nested inputs and outputs: their tensors by name, and their shape as JSON.

A later process has to rebuild a step's outputs without calling it, so the shape is stored.
"""

import dataclasses
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from megaaot._errors import UsageError
from megaaot.torch import _attributes

Tree = Any  # JSON


def members_of(value: Any) -> list[tuple[Any, Any]] | None:
    """Of a container, by key, position or name. A dataclass has more if they were assigned."""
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
    if not all(type(key) in _attributes.JSON_CONSTANTS for key, _ in members):
        raise UsageError(f"the keys of {name} must be strings or numbers")


def field_name(text: object) -> str:
    """A key's field can't have a space or an equals sign in its name."""
    name = str(text)
    if name.isidentifier() or name.isdigit():
        return name
    return "".join(c if c.isprintable() and c not in " =%" else f"%{ord(c):02X}" for c in name)


def name_clash(name: str) -> UsageError:
    """A launch finds its tensors by name, so one would be given the other's values."""
    return UsageError(
        f"two tensors would be named {name}; rename an argument or a key, or keep them in a list"
    )


def flatten(value: Any, name: str, tensors: dict[str, torch.Tensor]) -> Any:
    """Adds the tensors to `tensors`, and returns all the rest in a form that can be hashed."""
    if isinstance(value, torch.Tensor):
        if name in tensors:
            raise name_clash(name)
        tensors[name] = value
        return _attributes.marked(torch.Tensor, _attributes.of(value))
    if isinstance(value, _attributes.CONSTANTS):
        return _attributes.marked(repr(value), _attributes.of(value))
    members = members_of(value)
    if members is None:
        raise UsageError(
            f"{name} is a {type(value).__name__}; a step takes and returns tensors, numbers, "
            "strings and None, in tuples, lists, dicts and dataclasses"
        )
    inner = [(key, flatten(item, f"{name}.{field_name(key)}", tensors)) for key, item in members]
    return _attributes.marked((type(value).__name__, *inner), _attributes.of(value, members))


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
    _attributes.give(made, name, _attributes.of(value, members or ()))
    return made


def find_named(module: str, qualified: str) -> Any:
    found: Any = sys.modules.get(module)
    for part in qualified.split("."):
        found = getattr(found, part, None)
    return found


def encode(value: Any, name: str) -> Tree:
    if isinstance(value, torch.Tensor):
        return {"tensor": name} | _attributes.to_json(name, _attributes.of(value))
    if type(value) in _attributes.JSON_CONSTANTS:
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
    attributes = _attributes.to_json(name, _attributes.of(value, members))
    return {"class": [kind.__module__, kind.__qualname__], "members": inner, **attributes}


def _class_of(tree: Tree) -> type:
    kind = find_named(*tree["class"])
    if not isinstance(kind, type):
        raise UsageError(f"the step returns a {'.'.join(tree['class'])}; import that module first")
    return kind


def builder(tree: Tree, find: Callable[[str], torch.Tensor]) -> Callable[[], Any]:
    """A function that makes the outputs anew, from copies of the tensors that `find` gives."""
    if "tensor" in tree:
        tensor = find(tree["tensor"])
        return lambda: _attributes.restored(tensor.clone(), tree)
    if "constant" in tree:
        return lambda: tree["constant"]
    kind = _class_of(tree)
    parts = [(key, builder(item, find)) for key, item in tree["members"]]
    return lambda: _attributes.restored(_assemble(kind, [(k, make()) for k, make in parts]), tree)


def rebuild(tree: Tree, tensors: Mapping[str, torch.Tensor]) -> Any:
    """The outputs, with these very tensors in them."""
    if "tensor" in tree:
        return _attributes.restored(tensors[tree["tensor"]], tree)
    if "constant" in tree:
        return tree["constant"]
    members = [(key, rebuild(item, tensors)) for key, item in tree["members"]]
    return _attributes.restored(_assemble(_class_of(tree), members), tree)
