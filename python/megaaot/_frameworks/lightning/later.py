"""Puts off a step's bookkeeping until after its launch.

A LightningModule's step logs, updates metrics and appends to lists. All of that changes the host at
every call, which a graph can't do. So stand-ins note each such call, the step returns the notes
with its results, and the real calls are then made from them, in order, as plain PyTorch.
"""

import contextlib
import dataclasses
import functools
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from megaaot import UsageError
from megaaot._frameworks.lightning.index import Index
from megaaot._frameworks.patching import replacing

Note = tuple[str, str, str, tuple[Any, ...], dict[str, Any]]  # hook, target, method, arguments

_MODULE = ""  # the target that is the module itself


def metrics_of(module: torch.nn.Module) -> dict[str, Any]:
    """Those of torchmetrics, with its collections, by name."""
    library = sys.modules.get("torchmetrics")
    kinds = (library.Metric, library.MetricCollection) if library else ()
    return {name: one for name, one in module.named_modules() if isinstance(one, kinds)}


class _TooEarlyError(UsageError, AttributeError):
    """It is an AttributeError too, so that `hasattr` can be used on what raises it."""


def _refuse(*_: Any, **__: Any) -> Any:
    raise _TooEarlyError(
        "the step computes with a metric's value or state, which megaaot works out only after the "
        "step; it can be logged or returned. To compute with it, use torchmetrics.functional"
    )


@dataclasses.dataclass(eq=False)
class Awaited:
    """The result of the call that was noted at this place, or the target of this name."""

    place: int | str

    __bool__ = __float__ = __getitem__ = __neg__ = __format__ = __getattr__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _refuse
    __truediv__ = __rtruediv__ = __lt__ = __gt__ = __le__ = __ge__ = __eq__ = _refuse
    __hash__ = object.__hash__
    __torch_function__ = classmethod(_refuse)


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    # First, since a step may log its learning rate, and may not ask for that one's class.
    if torch.is_tensor(value):
        return function(value)
    if type(value) is dict:
        return {key: _mapped(function, one) for key, one in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_mapped(function, one) for one in value)
    return function(value)


class _List(Sequence[Any]):
    """Stands for a list that the step may add to. Once it has, the step may not read it."""

    def __init__(self, later: "Later", name: str, real: list[Any]) -> None:
        self._later, self._name, self.real = later, name, real

    def append(self, item: Any) -> None:
        self._later.note(self._name, "append", item)

    def extend(self, items: Any) -> None:
        self._later.note(self._name, "extend", list(items))

    def _items(self) -> list[Any]:
        if any(target == self._name for _, target, *_ in self._later.notes):
            raise UsageError(
                f"the step reads self.{self._name} after adding to it, and megaaot adds to it only "
                "after the step; read it in a hook, such as on_train_batch_end"
            )
        return self.real

    def __len__(self) -> int:
        return len(self._items())

    def __getitem__(self, place: Any) -> Any:
        return self._items()[place]


class Later:
    """`standing_in` goes around a step's call, and `noting` inside its function."""

    def __init__(self, module: Any, loggers: list[Any]) -> None:
        """`loggers` have the module's `log` and `log_dict` as their own, as callbacks do."""
        self._module, self._metrics = module, metrics_of(module)
        self._lists = [name for name, one in vars(module).items() if type(one) is list and not one]
        self._stand_ins: dict[str, _List] = {}
        self._patches = [(one, self._noters(_MODULE, "log", "log_dict")) for one in loggers]
        for name, metric in self._metrics.items():
            state = dict.fromkeys(getattr(metric, "_defaults", ()), Awaited(name))
            methods = self._noters(name, "forward", "update", "compute", "reset")
            self._patches.append((metric, state | methods))
        self.hook = ""  # that is running, since Lightning logs each one's values in its own way
        self.notes: list[Note] = []

    def _noters(self, target: str, *methods: str) -> dict[str, Any]:
        return {method: functools.partial(self.note, target, method) for method in methods}

    def _kept(self, value: Any) -> Any:
        # A copy, since the step may go on to change the tensor in place.
        if torch.is_tensor(value):
            return value.detach().clone()
        if isinstance(value, torch.nn.Module):
            return next((Awaited(n) for n, one in self._metrics.items() if one is value), value)
        return operator.index(value) if type(value) is Index else value

    def note(self, target: str, method: str, /, *args: Any, **kwargs: Any) -> Awaited | None:
        self.notes.append((self.hook, target, method, *_mapped(self._kept, (args, kwargs))))
        return Awaited(len(self.notes) - 1) if target in self._metrics else None

    def _list(self, name: str) -> _List:
        """The same one at each call, or the key would be read again."""
        real, known = vars(self._module)[name], self._stand_ins.get(name)
        if known is None or known.real is not real:
            known = self._stand_ins[name] = _List(self, name, real)
        return known

    @contextlib.contextmanager
    def standing_in(self) -> Iterator[None]:
        own = vars(self._module)
        lists = {name: self._list(name) for name in self._lists if type(own.get(name)) is list}
        with contextlib.ExitStack() as undo:
            for holder, attributes in [*self._patches, (self._module, lists)]:
                undo.enter_context(replacing(holder, **attributes))
            yield

    @contextlib.contextmanager
    def noting(self, hook: str) -> Iterator[list[Note]]:
        before = self.hook, self.notes
        self.hook, self.notes = hook, []
        try:
            yield self.notes
        finally:
            self.hook, self.notes = before

    def catch_up(self, result: Any, notes: list[Note]) -> Any:
        """Makes the calls. Returns the step's result, with the values that it awaited."""
        values: dict[int | str, Any] = dict(self._metrics.items())

        def real(value: Any) -> Any:
            return values[value.place] if type(value) is Awaited else value

        for place, (hook, target, method, args, kwargs) in enumerate(notes):
            holder = self._module if target == _MODULE else values.get(target)
            holder = vars(self._module)[target] if holder is None else holder
            with replacing(self._module, _current_fx_name=hook):
                values[place] = getattr(holder, method)(
                    *_mapped(real, args), **_mapped(real, kwargs)
                )
        return _mapped(real, result)
