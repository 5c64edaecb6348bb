"""Nested inputs and outputs: their tensors by name, and their shape as JSON.

A later process has to rebuild a step's outputs without calling it, so the shape is stored.
"""

import dataclasses
import enum
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch

from megaaot._errors import UsageError

Tree = Any  # JSON

_CONSTANTS = (type(None), bool, int, float, str)


def _members(value: Any) -> list[tuple[Any, Any]] | None:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, tuple | list):
        return list(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    return None


def _assemble(kind: Any, members: list[tuple[Any, Any]]) -> Any:
    if hasattr(kind, "__dataclass_fields__") or hasattr(kind, "_fields"):
        return kind(**dict(members))
    if issubclass(kind, Mapping):
        mapping: Callable[..., Any] = kind
        return mapping(dict(members))
    return kind([value for _, value in members])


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
        return torch.Tensor
    if isinstance(value, (*_CONSTANTS, enum.Enum, torch.dtype, torch.device)):
        return repr(value)
    members = _members(value)
    if members is None:
        raise UsageError(
            f"{name} is a {type(value).__name__}; a step takes and returns tensors, numbers, "
            "strings and None, in tuples, lists, dicts and dataclasses"
        )
    inner = [(key, flatten(item, f"{name}.{field_name(key)}", tensors)) for key, item in members]
    return (type(value).__name__, *inner)


def substitute(value: Any, name: str, tensors: Mapping[str, torch.Tensor]) -> Any:
    """A copy of the value, with other tensors in it."""
    if isinstance(value, torch.Tensor):
        return tensors[name]
    members = _members(value)
    if members is None:
        return value
    inner = [(key, substitute(item, f"{name}.{field_name(key)}", tensors)) for key, item in members]
    return _assemble(type(value), inner)


def _find_class(module: str, qualified: str) -> Any:
    found: Any = sys.modules.get(module)
    for part in qualified.split("."):
        found = getattr(found, part, None)
    return found


def encode(value: Any, name: str) -> Tree:
    if isinstance(value, torch.Tensor):
        return {"tensor": name}
    if type(value) in _CONSTANTS:
        return {"constant": value}
    kind, members = type(value), _members(value)
    if members is None or _find_class(kind.__module__, kind.__qualname__) is not kind:
        raise UsageError(
            f"{name} is a {kind.__qualname__}, which a later process couldn't rebuild; "
            "return a tuple, a dict, or a class that is defined at the top of a module"
        )
    if not all(type(key) in _CONSTANTS for key, _ in members):
        raise UsageError(f"the keys of {name} must be strings or numbers")
    inner = [[key, encode(item, f"{name}.{field_name(key)}")] for key, item in members]
    return {"class": [kind.__module__, kind.__qualname__], "members": inner}


def _class_of(tree: Tree) -> type:
    kind = _find_class(*tree["class"])
    if not isinstance(kind, type):
        raise UsageError(f"the step returns a {'.'.join(tree['class'])}; import that module first")
    return kind


def builder(tree: Tree, find: Callable[[str], torch.Tensor]) -> Callable[[], Any]:
    """A function that makes the outputs anew, from copies of the tensors that `find` gives."""
    if "tensor" in tree:
        return find(tree["tensor"]).clone
    if "constant" in tree:
        return lambda: tree["constant"]
    kind = _class_of(tree)
    parts = [(key, builder(item, find)) for key, item in tree["members"]]
    return lambda: _assemble(kind, [(key, make()) for key, make in parts])


def rebuild(tree: Tree, tensors: Mapping[str, torch.Tensor]) -> Any:
    """The outputs, with these very tensors in them."""
    if "tensor" in tree:
        return tensors[tree["tensor"]]
    if "constant" in tree:
        return tree["constant"]
    members = [(key, rebuild(item, tensors)) for key, item in tree["members"]]
    return _assemble(_class_of(tree), members)
