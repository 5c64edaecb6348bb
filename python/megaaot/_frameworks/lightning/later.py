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
from typing import Any, NamedTuple

import torch

from megaaot import UsageError
from megaaot._frameworks.lightning.index import Index
from megaaot._frameworks.patching import replacing

_MODULE = ""  # the target that is the module itself
_BATCH_INDEX, _STATE = "batch_idx:", "state:"  # awaited, and no target's name


class Note(NamedTuple):
    hook: str  # that was running, since Lightning logs each one's values in its own way
    autocast: torch.dtype | None
    target: str
    method: str
    arguments: tuple[tuple[Any, ...], dict[str, Any]]


def metrics_of(module: torch.nn.Module) -> dict[str, Any]:
    """Those of torchmetrics, with its collections, by name."""
    library = sys.modules.get("torchmetrics")
    kinds = (library.Metric, library.MetricCollection) if library else ()
    return {name: one for name, one in module.named_modules() if isinstance(one, kinds)}


class _TooEarlyError(UsageError, AttributeError):
    """It is an AttributeError too, so that `hasattr` can be used on what raises it."""


def _refuse(*_: Any, **__: Any) -> Any:
    raise _TooEarlyError(
        "the step uses a metric's value or state, which megaaot works out only after the step; a "
        "value can be logged or returned. To compute with it, use torchmetrics.functional"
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


class ListOfModule(Sequence[Any]):
    """Stands for a list that the step may add to. Once it has, the step may not read it."""

    def __init__(self, later: "Later", name: str, real: list[Any]) -> None:
        self._later, self._name, self.real = later, name, real

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return list

    def append(self, item: Any) -> None:
        self._later.note(self._name, "append", item)

    def extend(self, items: Any) -> None:
        self._later.note(self._name, "extend", list(items))

    def clear(self) -> None:
        self._later.note(self._name, "clear")

    def __iadd__(self, items: Any) -> "ListOfModule":
        self.extend(items)
        return self

    def copy(self) -> list[Any]:
        if any(one.target == self._name for one in self._later.notes):
            raise UsageError(
                f"the step reads self.{self._name} after adding to it, and megaaot adds to it only "
                "after the step; read it in a hook, such as on_train_batch_end"
            )
        return self.real.copy()

    def __len__(self) -> int:
        return len(self.copy())

    def __getitem__(self, place: Any) -> Any:
        return self.copy()[place]

    def __eq__(self, other: object) -> bool:
        return self.copy() == other

    def __add__(self, other: Any) -> Any:
        return self.copy() + other

    def __radd__(self, other: Any) -> Any:
        return other + self.copy()


class Later:
    """`standing_in` goes around a step's call, and `noting` inside its function."""

    def __init__(self, module: Any, loggers: list[Any]) -> None:
        """`loggers` have the module's `log` and `log_dict` as their own, as callbacks do."""
        self._module, self._kind_of_device = module, module.device.type
        self._of_loggers = [(one, self._noters(_MODULE, "log", "log_dict")) for one in loggers]
        self._children: list[torch.nn.Module] | None = None  # as the metrics were last found
        self._metrics: dict[str, Any] = {}
        self._of_metrics: list[tuple[Any, dict[str, Any]]] = []
        self._lists: dict[str, ListOfModule | None] = {}  # None for one that began with items
        self._find_lists()
        self.hook = ""
        self.notes: list[Note] = []

    def _noters(self, target: str, *methods: str) -> dict[str, Any]:
        return {method: functools.partial(self.note, target, method) for method in methods}

    def _stand_in(self, value: Any) -> Any:
        """What a result holds in the place of a value that a graph can't return."""
        if torch.is_tensor(value):
            return value
        if isinstance(value, torch.nn.Module):
            return next((Awaited(n) for n, one in self._metrics.items() if one is value), value)
        if type(value) is Awaited and value.place == _STATE:
            _refuse()
        if type(value) is Index:
            return Awaited(_BATCH_INDEX) if value.is_batchs else operator.index(value)
        return value

    def _kept(self, value: Any) -> Any:
        # A copy, since the step may go on to change the tensor in place.
        return value.detach().clone() if torch.is_tensor(value) else self._stand_in(value)

    def note(self, target: str, method: str, /, *args: Any, **kwargs: Any) -> Awaited | None:
        kind = self._kind_of_device
        autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        self.notes.append(
            Note(self.hook, autocast, target, method, _mapped(self._kept, (args, kwargs)))
        )
        return Awaited(len(self.notes) - 1) if target in self._metrics else None

    def returned(self, result: Any) -> Any:
        return _mapped(self._stand_in, result)

    def _find_metrics(self) -> None:
        """A hook may have made or replaced one."""
        children, known = [*self._module.children()], self._children
        if known is not None and [*map(id, children)] == [*map(id, known)]:
            return
        self._children, self._metrics, self._of_metrics = children, metrics_of(self._module), []
        for name, metric in self._metrics.items():
            state = dict.fromkeys(getattr(metric, "_defaults", ()), Awaited(_STATE))
            methods = self._noters(name, "forward", "update", "compute", "reset")
            self._of_metrics.append((metric, state | methods))

    def _find_lists(self) -> dict[str, ListOfModule]:
        """Those that were empty when they were first seen. A list keeps its stand-in, or the key
        would be read again."""
        reals = {name: one for name, one in vars(self._module).items() if type(one) is list}
        for name, real in reals.items():
            known = self._lists.setdefault(name, None if real else ListOfModule(self, name, real))
            if known is not None and known.real is not real:
                self._lists[name] = ListOfModule(self, name, real)
        return {name: one for name in reals if (one := self._lists[name]) is not None}

    @contextlib.contextmanager
    def standing_in(self) -> Iterator[None]:
        self._find_metrics()
        own, lists = vars(self._module), self._find_lists()
        with contextlib.ExitStack() as undo:
            for holder, attributes in [*self._of_loggers, *self._of_metrics]:
                undo.enter_context(replacing(holder, **attributes))
            own.update(lists)
            try:
                yield
            except TypeError as error:
                if ListOfModule.__name__ not in str(error):
                    raise
                raise UsageError(
                    f"inside a step, a list of the module's is a stand-in ({error}); pass "
                    "list(...) of it"
                ) from error
            finally:
                # What the step has assigned stays, whether that is another list or one of these.
                own.update({n: one.real for n, one in own.items() if type(one) is ListOfModule})

    @contextlib.contextmanager
    def noting(self, hook: str) -> Iterator[list[Note]]:
        before = self.hook, self.notes
        self.hook, self.notes = hook, []
        try:
            yield self.notes
        finally:
            self.hook, self.notes = before

    def catch_up(self, result: Any, notes: list[Note], batch_index: int) -> Any:
        """Makes the calls. Returns the step's result, with the values that it awaited."""
        values: dict[int | str, Any] = {
            name: one.real for name, one in self._lists.items() if one is not None
        }
        values.update(
            [*self._metrics.items(), (_MODULE, self._module), (_BATCH_INDEX, batch_index)]
        )

        def real(value: Any) -> Any:
            return values[value.place] if type(value) is Awaited else value

        for place, (hook, dtype, target, method, arguments) in enumerate(notes):
            autocast = torch.autocast(self._kind_of_device, dtype, enabled=dtype is not None)
            with replacing(self._module, _current_fx_name=hook), autocast:
                args, kwargs = _mapped(real, arguments)
                values[place] = getattr(values[target], method)(*args, **kwargs)
        return _mapped(real, result)
