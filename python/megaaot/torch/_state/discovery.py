"""Finds the state of a step that was given none, from the names in its function.

It may miss an object. That does no harm: a step that reaches a parameter, an optimizer or a scaler
outside its state is refused, and is told to pass `state`.
"""

import contextlib
import functools
import inspect
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from megaaot._errors import UsageError
from megaaot.torch._optim import wrappers

Named = Iterator[tuple[str, Any]]


def _is_state(value: object) -> bool:
    """A list or a dict counts if all of its items do, so that no data is searched."""
    if isinstance(value, list | tuple | Mapping):
        items = value.values() if isinstance(value, Mapping) else value
        return bool(value) and all(map(_is_state, items))
    kinds = (torch.nn.Module, torch.nn.Parameter, torch.GradScaler)
    return isinstance(value, kinds) or wrappers.is_optimizer(value)


def _names_in(body: types.CodeType) -> list[str]:
    inner = (one for one in body.co_consts if isinstance(one, types.CodeType))
    return [*body.co_names, *(name for one in inner for name in _names_in(one))]


def _variables_of(function: types.FunctionType) -> Named:
    body, scope = function.__code__, function.__globals__
    for name, cell in zip(body.co_freevars, function.__closure__ or (), strict=True):
        # A variable that hasn't been assigned yet raises this.
        with contextlib.suppress(ValueError):
            yield name, cell.cell_contents
    yield from ((name, scope[name]) for name in _names_in(body) if name in scope)


class _Search:
    """Follows the step's function, and the functions and classes of its own module."""

    def __init__(self) -> None:
        self.found: dict[str, Any] = {}
        self._seen: dict[int, Any] = {}
        self._home: str | None = None
        self._holders: list[Any] = []  # instances of that module's classes, such as `self`
        self._names: dict[str, None] = {}  # all that its functions use, in order

    def visit(self, name: str, value: Any) -> None:
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if _is_state(value):
            while name in self.found:
                name += "'"
            self.found[name] = value
        elif isinstance(value, functools.partial):
            self.visit(name, value.func)
            self._visit_all((f"arg{index}", one) for index, one in enumerate(value.args))
            self._visit_all(iter(value.keywords.items()))
        elif isinstance(value, types.MethodType):
            self.visit(name, value.__func__)
            self.visit("model", value.__self__)
        elif isinstance(value, types.FunctionType):
            self._function(inspect.unwrap(value))
        elif type(value) is types.SimpleNamespace or self._is_at_home(type(value)):
            self._holders.append(value)

    def _visit_all(self, named: Named) -> None:
        for name, value in named:
            self.visit(name, value)

    def _is_at_home(self, code: Any) -> bool:
        self._home = self._home or code.__module__
        return bool(self._home == code.__module__)

    def _function(self, function: Any) -> None:
        if not isinstance(function, types.FunctionType):
            self.visit("model", function)
        elif self._is_at_home(function):
            self._names |= dict.fromkeys(_names_in(function.__code__))
            self._visit_all(_variables_of(function))

    def visit_attributes(self) -> None:
        """A method that is found may name more attributes, so this repeats until none is new."""
        count = 0
        while count < len(self._seen):
            count = len(self._seen)
            for holder in list(self._holders):
                names = ["__call__", *self._names]
                self._visit_all((n, inspect.getattr_static(holder, n, None)) for n in names)


def discover(function: Any) -> dict[str, Any]:
    """The modules, parameters, optimizers and GradScalers that it names, by those names."""
    search = _Search()
    search.visit("model", function)
    search.visit_attributes()
    return search.found


def checked(step: str, state: dict[str, Any]) -> dict[str, Any]:
    if not state:
        raise UsageError(
            f"the step '{step}' names no module or optimizer that megaaot can find; pass them, as "
            "in state={'model': model, 'optimizer': optimizer}"
        )
    return state
