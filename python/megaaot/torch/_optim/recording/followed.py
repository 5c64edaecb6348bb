"""Puts Settings in the place of an optimizer's numbers for one call, and takes them out again."""

import contextlib
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from megaaot.torch._optim import entries
from megaaot.torch._optim.entries import ATTRIBUTE, GROUP, STATE, Entry
from megaaot.torch._optim.held import Held
from megaaot.torch._optim.recording.scalars import Scalars
from megaaot.torch._optim.recording.settings import CannotCaptureError, Setting, Tape


def _items(whole: dict[Entry, Any]) -> dict[Entry, Any]:
    return {
        entry._replace(item=item): one
        for entry, value in whole.items()
        for item, one in entries.items_of(value)
    }


class Followed:
    """Of an optimizer that isn't held, only the groups are followed, for the step's own use."""

    def __init__(self, name: str, optimizer: Any, held: Held | None) -> None:
        self.name, self.optimizer, self._held = name, optimizer, held
        self._parameters = entries.parameters_of(optimizer)
        self._parts = (GROUP, STATE, ATTRIBUTE) if held else (GROUP,)
        self.unstarted = held.unstarted(held.starts) if held else {}
        is_scalar = held.is_scalar if held else lambda _, value: entries.is_scalar(value)
        whole = entries.entries_of(optimizer, self._parts) | self.unstarted
        self.scalars = {
            entry: one
            for entry, one in _items(whole).items()
            if type(entry.key) is str and is_scalar(entry, one)
        }
        # Read now, since a checkpoint may have left one on the GPU.
        self._values = {entry: entries.value_of(one) for entry, one in self.scalars.items()}
        self.touched: list[int] = []  # the parameters that the last call gave an empty state
        self.changes: dict[Entry, Any] = {}  # by the last call, with the new values

    def _holder(self, entry: Entry) -> dict[str, Any]:
        return entries.holder_of(self.optimizer, self._parameters, entry)

    def _get(self, entry: Entry) -> Any:
        value = self._holder(entry)[entry.key]
        return value if entry.item is None else value[entry.item]

    def _put(self, entry: Entry, value: Any) -> None:
        holder = self._holder(entry)
        holder[entry.key] = entries.with_item(holder[entry.key], entry.item, value)

    def dicts(self) -> list[dict[Any, Any]]:
        state = [self.optimizer.state, *self.optimizer.state.values()] if self._held else []
        return [*self.optimizer.param_groups, *state]

    def _groups_and_state(self) -> dict[Entry, Any]:
        return _items(entries.entries_of(self.optimizer, self._parts[:2]))

    @contextlib.contextmanager
    def standing_in(self, tape: Tape, choose: Callable[[Entry, Any], Any]) -> Iterator[None]:
        """Goes around a call. `choose` gives the value to use for an entry, from its own."""
        own = vars(self.optimizer)
        saved = [(holder, holder.copy()) for holder in self.dicts()]
        attributes = {
            entry.key: own[entry.key] for entry in self.scalars if entry.part == ATTRIBUTE
        }
        state = self.optimizer.state if self._held else {}
        try:
            for parameter in [one for one in state if not state[one]]:
                del state[parameter]
            for entry, value in self.unstarted.items():
                entries.make_holder(self.optimizer, self._parameters, entry)[entry.key] = value
            given: dict[Entry, Any] = {}
            first: dict[int, Entry] = {}  # of the entries that hold each tensor
            for entry, real in self.scalars.items():
                source = first.setdefault(id(real), entry) if torch.is_tensor(real) else entry
                given[entry] = tape.read(self.name, source, choose(source, self._values[entry]))
                self._put(entry, given[entry])
            given = self._groups_and_state() | given
            yield
            self.touched = [n for n, one in enumerate(self._parameters) if state.get(one) == {}]
            now = self._groups_and_state()
            now |= {entry: self._get(entry) for entry in given if entry.part == ATTRIBUTE}
            self.changes = {
                entry: now.get(entry)
                for entry in given | now
                if now.get(entry, self) is not given.get(entry, self)
            }
        finally:
            own.update(attributes)
            for holder, contents in saved:
                holder.clear()
                holder.update(contents)

    def writes(self, tape: Tape) -> dict[Entry, Setting]:
        """The numbers that the last call has assigned, if it has changed nothing else."""
        for entry, value in self.changes.items():
            is_number = type(value) is Setting or entries.is_number(value)
            if entry not in self.scalars or not is_number:
                raise CannotCaptureError(f"it replaces its {entry.key} at each step", self.name)
        return {entry: tape.constant(value) for entry, value in self.changes.items()}

    @contextlib.contextmanager
    def stepping(self, tape: Tape, compiled: list[types.FunctionType]) -> Iterator[Scalars]:
        """Goes around the optimizer's step, in which a scalar that was a tensor is one again."""
        mode = Scalars(tape)
        tensors = {entry: one for entry, one in self.scalars.items() if torch.is_tensor(one)}
        made: dict[int, torch.Tensor] = {}
        for entry, real in tensors.items():
            if id(real) not in made:
                made[id(real)] = mode.stand_in(tape.constant(self._get(entry)), real.dtype)
            self._put(entry, made[id(real)])
        with mode.following(compiled):
            yield mode
        for entry in tensors:
            if not torch.is_tensor(now := self._get(entry)):
                raise CannotCaptureError(f"it replaces its {entry.key} with a number")
            self._put(entry, mode.setting_of(now))
