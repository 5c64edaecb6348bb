"""The note that a recording leaves in its bundle: all that a launch has to do on the host."""

import dataclasses
import functools
import json
import types
import typing
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

from megaaot._errors import UsageError
from megaaot.torch._calls.trees import Tree
from megaaot.torch._engine.assumptions import Assumption
from megaaot.torch._engine.effects import Effect
from megaaot.torch._engine.host_work import Operation

NAME = "torch"  # among the bundle's notes
N = TypeVar("N", bound="Note")


class Alias(NamedTuple):
    """Where an output lies in `base`. It has no `part` if it is the whole of it."""

    name: str
    base: str
    is_of_output: bool
    part: tuple[list[int], list[int], int] | None  # a shape, strides and an offset
    base_strides: list[int]

    def view(self, base: torch.Tensor) -> torch.Tensor:
        """Makes the output as a view of `base`, and refuses an input that has gaps.

        The recording ran on a copy of that input with no gaps. So its offsets don't apply, and it
        couldn't tell a view from `contiguous()`, which copies only where there are gaps.
        """
        axes = zip(base.shape, base.stride(), self.base_strides, strict=True)
        if not self.is_of_output and any(size > 1 and now != then for size, now, then in axes):
            raise sharing_refusal(self.name, self.base)
        if self.part is None:
            return base.view_as(base)
        shape, strides, offset = self.part
        return base.as_strided(shape, strides, base.storage_offset() + offset)


def sharing_refusal(name: str, other: str) -> UsageError:
    return UsageError(
        f"{name} shares memory with {other} in a way that their copies can't; clone it first"
    )


@dataclasses.dataclass
class Note:
    """Steps and blocks add fields to it. It is stored as JSON, and read back by their types."""

    graphs: list[str] = dataclasses.field(default_factory=list)
    restoring: list[str] = dataclasses.field(default_factory=list)  # graphs that rewind their draws
    result: Tree = None
    effects: list[Effect] = dataclasses.field(default_factory=list)
    shared: list[Alias] = dataclasses.field(default_factory=list)  # outputs that are made as views
    assumptions: list[Assumption] = dataclasses.field(default_factory=list)  # in the call's order
    host_work: list[Operation] = dataclasses.field(default_factory=list)
    drawn_from: list[Tree] = dataclasses.field(default_factory=list)  # that work's generators
    changes_key: bool = False  # whether the effects give the next call another key

    def begins_on_host(self) -> bool:
        """Whether the graph begins with a pause, so that a trainer in C can't leave out a draw."""
        return bool(self.drawn_from) or any(one.output is None for one in self.assumptions)

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), default=sorted)

    @classmethod
    def from_json(cls: type[N], text: str) -> N:
        kind: Any = cls
        note: N = _reader(kind)(json.loads(text))
        return note


@functools.cache
def _reader(kind: Any) -> Callable[[Any], Any]:
    """Makes a function that restores what JSON loses: dataclasses, named tuples and sets."""
    origin = typing.get_origin(kind)
    if origin in (types.UnionType, typing.Union):
        read = _reader(typing.get_args(kind)[0])
        return lambda stored: None if stored is None else read(stored)
    if origin in (list, frozenset):
        read = _reader(typing.get_args(kind)[0])
        return lambda stored: origin(map(read, stored))
    if hasattr(kind, "_fields"):
        return lambda stored: kind(*stored)
    if hasattr(kind, "__dataclass_fields__"):
        readers = {name: _reader(field.type) for name, field in kind.__dataclass_fields__.items()}
        return lambda stored: kind(**{name: readers[name](one) for name, one in stored.items()})
    return lambda stored: stored
