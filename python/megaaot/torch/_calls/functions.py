"""Takes closures, partials and bound methods apart, as FlexAttention's `mask_mod` needs.

Each batch may bring a new function over its own tensors. So a function's members are what it has
captured, and its kind is its *bare* function: the same code and globals, with nothing captured.
The key reads that one.
"""

import contextlib
import functools
import types
import weakref
from typing import Any

from megaaot.torch._calls.members import Form, Members, Part, split

# By the ids of its code and its globals. The key's readings keep each alive.
_bare: "weakref.WeakValueDictionary[tuple[int, int], types.FunctionType]" = (
    weakref.WeakValueDictionary()
)


def new_function(code: types.CodeType, scope: dict[str, Any], name: str) -> types.FunctionType:
    """A function with that qualified name, with empty cells and no defaults."""
    cells = tuple(types.CellType() for _ in code.co_freevars)
    made = types.FunctionType(code, scope, closure=cells)
    made.__qualname__ = name
    return made


def cells_of(function: types.FunctionType) -> list[tuple[str, types.CellType]]:
    return list(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def _bare_of(function: types.FunctionType) -> types.FunctionType:
    code, scope = function.__code__, function.__globals__
    if (bare := _bare.get((id(code), id(scope)))) is None:
        bare = _bare[id(code), id(scope)] = new_function(code, scope, function.__qualname__)
    return bare


def _captured_by(function: types.FunctionType) -> Members:
    """Its closure and its defaults, by the names of their variables."""
    code, members = function.__code__, []
    for name, cell in cells_of(function):
        with contextlib.suppress(ValueError):  # the variable has no value yet
            members.append((name, cell.cell_contents))
    positional = reversed(code.co_varnames[: code.co_argcount])
    members += zip(positional, reversed(function.__defaults__ or ()), strict=False)
    members += (function.__kwdefaults__ or {}).items()
    is_renamed = function.__name__ != code.co_name
    return [*members, (Part("name"), function.__name__)] if is_renamed else members


def _close_over(bare: types.FunctionType, members: Members) -> types.FunctionType:
    code, (variables, parts) = bare.__code__, split(members)
    made, values = new_function(code, bare.__globals__, bare.__qualname__), dict(variables)
    for name, cell in cells_of(made):
        if name in values:
            cell.cell_contents = values.pop(name)
    positional = [name for name in code.co_varnames[: code.co_argcount] if name in values]
    made.__defaults__ = tuple(map(values.pop, positional)) or None
    made.__kwdefaults__ = values or None
    made.__name__ = parts.get("name", code.co_name)
    return made


def _partial_members(partial: "functools.partial[Any]") -> Members:
    return [(Part("function"), partial.func), *enumerate(partial.args), *partial.keywords.items()]


def _new_partial(_: type, members: Members) -> Any:
    arguments, parts = split(members)
    positional = [item for key, item in arguments if type(key) is int]
    keywords = {key: item for key, item in arguments if type(key) is str}
    return functools.partial(parts["function"], *positional, **keywords)


def _method_members(method: types.MethodType) -> Members:
    return [("function", method.__func__), ("self", method.__self__)]


def _bind(_: type, members: Members) -> Any:
    return types.MethodType(*(item for _, item in members))


FORMS: dict[type, Form] = {
    types.FunctionType: Form(_captured_by, _close_over, kind_of=_bare_of),
    functools.partial: Form(_partial_members, _new_partial),
    types.MethodType: Form(_method_members, _bind),
}
