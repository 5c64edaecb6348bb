"""Numbers that follow what an optimizer does with its settings and counts.

While a step is recorded, each is replaced by a `Setting`, which notes on a `Tape` all that is
worked out from it. There are three ways for one to leave the tape:

- A kernel is given it. The graph then reads it from a table, which each launch fills.
- It is compared. The answer is a *fact*, which goes in the key.
- Anything else needs its value. The settings behind it are then *baked*: they go in the key whole.
"""

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

from megaaot.torch._compat import patches
from megaaot.torch._optim import entries, program
from megaaot.torch._optim.entries import Entry


class CannotCaptureError(Exception):
    """An optimizer can't be in the graph. The text goes on from "since"."""

    def __init__(self, why: str, optimizer: str | None = None) -> None:
        super().__init__(why)
        self.optimizer = optimizer


class Tape:
    """One call's arithmetic. With no `table` yet, each number is put on the GPU as it is needed."""

    def __init__(self, device: torch.device, table: torch.Tensor | None, dispatch: Any) -> None:
        self.device, self.dispatch = device, dispatch
        self.nodes: list[program.Node] = []
        self.slots: dict[int, int] = {}  # in the table, by node
        self.facts: dict[int, None] = {}
        self.baked: dict[int, None] = {}
        self._tables = {} if table is None else {table.dtype: table}
        self._known: dict[str, Setting] = {}

    def _node(self, node: program.Node, value: Callable[[], Any]) -> "Setting":
        """One node serves for equal ones, so that the parameters of a group share a slot."""
        text = repr(node)
        if text not in self._known:
            self._known[text] = Setting(self, len(self.nodes), value())
            self.nodes.append(node)
        return self._known[text]

    def read(self, optimizer: str, entry: Entry, value: Any) -> "Setting":
        return self._node([program.READ, optimizer, list(entry)], lambda: value)

    def constant(self, value: Any) -> "Setting":
        if type(value) is Setting:
            return value
        number = value if type(value) in (int, bool) else float(value)
        return self._node([program.CONST, number], lambda: number)

    def apply(self, operation: str, *operands: Any) -> "Setting":
        given = [self.constant(one) for one in operands]
        function = functools.partial(program.function_of(operation), *(one.value for one in given))
        try:
            return self._node([operation, *(one.node for one in given)], function)
        except (ArithmeticError, ValueError):
            # Whoever catches this takes a path that holds only for these values.
            for one in given:
                self.bake(one)
            raise

    def decide(self, comparison: "Setting") -> bool:
        self.facts[comparison.node] = None
        return bool(comparison.value)

    def bake(self, setting: "Setting") -> Any:
        self.baked[setting.node] = None
        return setting.value

    def on_gpu(self, setting: "Setting", dtype: torch.dtype) -> torch.Tensor:
        """Its value as a scalar on the GPU, which must not be changed."""
        slot = self.slots.setdefault(setting.node, len(self.slots))
        whole = self._tables.get(torch.float64)
        if whole is None:
            return torch.full((), setting.value, dtype=torch.float64, device=self.device).to(dtype)
        if slot >= len(whole):
            raise CannotCaptureError("its arithmetic differs from call to call")
        if dtype not in self._tables:
            self._tables[dtype] = whole.to(dtype)
        return self._tables[dtype][slot]

    def close(self) -> None:
        """Lets go of the GPU's memory."""
        self._tables.clear()


def is_megaaots(frame: FrameType) -> bool:
    """Whether it is megaaot's own, whose tracing looks at all that the step handles. That is no use
    by the step, and must bake nothing."""
    return str(frame.f_globals.get("__name__")).startswith("megaaot.")


def _binary(operation: str, is_reflected: bool = False) -> Callable[..., Any]:
    def method(self: "Setting", other: Any) -> Any:
        if not (type(other) in (Setting, bool) or entries.is_number(other)):
            return NotImplemented
        result = self.tape.apply(operation, *((other, self) if is_reflected else (self, other)))
        return self.tape.decide(result) if operation in program.COMPARISONS else result

    return method


def _baking(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *rest: function(self.tape.bake(self), *rest)


class Setting:
    """It is no subclass of float, whose value C could read unseen. Only `isinstance` says so."""

    __slots__ = ("node", "tape", "value")

    def __init__(self, tape: Tape, node: int, value: Any) -> None:
        self.tape, self.node, self.value = tape, node, value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return Setting if is_megaaots(sys._getframe(1)) else type(self.value)

    def __neg__(self) -> "Setting":
        return self.tape.apply("neg", self)

    def __abs__(self) -> "Setting":
        return self.tape.apply("abs", self)

    def __bool__(self) -> bool:
        return self.tape.decide(self.tape.apply("ne", self, 0))

    def item(self) -> "Setting":
        return self

    __pos__ = item

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.tape.bake(self), name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        setting = next(one for one in leaves(args, kwargs or {}) if type(one) is Setting)
        return setting.tape.dispatch(setting.tape, func, args, kwargs or {})


for _name in program.ARITHMETIC:
    setattr(Setting, f"__{_name}__", _binary(_name))
    setattr(Setting, f"__r{_name}__", _binary(_name, is_reflected=True))
for _name in program.COMPARISONS:
    setattr(Setting, f"__{_name}__", _binary(_name))
for _function in (float, int, round, hash, repr, str, format, math.floor, math.ceil, math.trunc):
    setattr(Setting, f"__{_function.__name__}__", _baking(_function))
setattr(Setting, "__index__", _baking(lambda value: value.__index__()))  # noqa: B010


def leaves(*values: Any) -> Iterator[Any]:
    """What the lists, tuples and dicts among the values hold."""
    for value in values:
        if type(value) in (list, tuple, dict):
            yield from leaves(*(value.values() if type(value) is dict else value))
        else:
            yield value


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Applies the function to the leaves. A container in which nothing changes stays itself."""
    if type(value) not in (list, tuple, dict):
        return function(value)
    old = list(value.values() if type(value) is dict else value)
    new = [mapped(function, one) for one in old]
    if all(a is b for a, b in zip(old, new, strict=True)):
        return value
    return dict(zip(value, new, strict=True)) if type(value) is dict else type(value)(new)


def _followed(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def follow(*args: Any) -> Any:
        is_setting = len(args) == 1 and type(args[0]) is Setting
        return args[0].tape.apply(name, args[0]) if is_setting else function(*args)

    return follow


def following_math() -> contextlib.ExitStack:
    """Meanwhile, `math.sqrt` and its like note what they do to a Setting, and don't bake it."""
    undo = contextlib.ExitStack()
    for name in program.MATH:
        undo.enter_context(patches.replacing(vars(math), name, _followed(name, vars(math)[name])))
    return undo


def plain_math() -> contextlib.ExitStack:
    """Undoes `following_math` meanwhile, for a compiler that knows those functions."""
    undo = contextlib.ExitStack()
    for name in program.MATH:
        undo.enter_context(patches.replacing(vars(math), name, program.function_of(name)))
    return undo
