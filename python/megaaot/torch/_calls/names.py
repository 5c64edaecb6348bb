"""Names by which a later process finds the classes, functions and constants of a result."""

import ast
import enum
import inspect
import sys
import types
from typing import Any

import torch

from megaaot._errors import UsageError
from megaaot.torch._calls import functions

Tree = Any  # JSON

IMMUTABLE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE, among a class's flags
_LOCALS = ".<locals>."
_TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
# Classes that aren't found under their own names.
_ELSEWHERE: dict[type, list[str]] = {types.MethodType: ["types", "MethodType"]}


def find_named(module: str, qualified: str) -> Any:
    found: Any = sys.modules.get(module)
    for part in qualified.split("."):
        found = getattr(found, part, None)
    return found


def has_borrowed_module(kind: type) -> bool:
    """Whether the class names a module that doesn't have it, and so may be anyone's. One that is
    made by a call, as of ABCMeta or types.new_class, names the module that ran that call."""
    own = vars(type)
    if own["__flags__"].__get__(kind) & IMMUTABLE:
        return False
    module, name = own["__module__"].__get__(kind), own["__qualname__"].__get__(kind)
    members = getattr(sys.modules.get(module), "__dict__", {})
    return "." not in name and members.get(name) is not kind


def name_of(value: Any) -> list[str] | None:
    """The module and the name under which a class or a function is found, if it is."""
    module = str(getattr(value, "__module__", None))
    # PyTorch's functions from C have the qualified name of a class that it doesn't show.
    for name in (getattr(value, "__qualname__", ""), getattr(value, "__name__", "")):
        if isinstance(name, str) and find_named(module, name) is value:
            return [module, name]
    return _ELSEWHERE.get(value) if isinstance(value, type) else None


def _find_nested(module: str, qualified: str) -> types.FunctionType | None:
    """The bare function for one that is defined inside another, if only one has that name."""
    outer, *inner = qualified.split(_LOCALS)
    function = inspect.unwrap(find_named(module, outer))
    if not inner or not hasattr(function, "__code__"):
        return None
    code = function.__code__
    for name in inner:
        nested = [one for one in code.co_consts if inspect.iscode(one) and one.co_name == name]
        if len(nested) != 1:
            return None
        code = nested[0]
    return functions.new_function(code, function.__globals__, qualified)


def _member_name(member: enum.Enum) -> list[str] | None:
    name = name_of(type(member))
    is_listed = member.name in type(member).__members__
    return [name[0], f"{name[1]}.{member.name}"] if name and is_listed else None


def encode(value: Any) -> Tree | None:
    """The tree that names the value, or None if a later process couldn't find it."""
    if type(value) in (bytes, complex):
        return {"literal": repr(value)}
    if isinstance(value, _TORCH_CONSTANTS):
        return {"named": ["torch", str(value).removeprefix("torch.")]}
    if isinstance(value, torch.device):
        # Each rank has a GPU of its own, and all have one recording.
        is_current = value == torch.empty(0, device=value.type).device
        return {"current": value.type} if is_current else {"device": str(value)}
    name = _member_name(value) if isinstance(value, enum.Enum) else name_of(value)
    return {"named": name} if name else None


def encode_bare(bare: types.FunctionType) -> Tree | None:
    name = [bare.__module__, bare.__qualname__]
    found = _find_nested(*name)
    is_found = found and found.__code__ is bare.__code__ and found.__globals__ is bare.__globals__
    return {"nested": name} if is_found else None


def decode(tree: Tree) -> Any:
    ((how, name),) = tree.items()
    if how == "literal":
        return ast.literal_eval(name)
    if how in ("current", "device"):
        return torch.empty(0, device=name).device if how == "current" else torch.device(name)
    found = find_named(*name) if how == "named" else _find_nested(*name)
    if found is None:
        raise UsageError(f"the step returns a {'.'.join(name)}; import that module first")
    return found
