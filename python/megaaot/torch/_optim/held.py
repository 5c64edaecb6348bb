"""The state of any optimizer whose update a graph can hold.

Its tensors on the GPU are in the arena. Those that a first step would make wait there, out of the
optimizer's sight, until the launch that stands for that step. Its counts stay on the host, where
each launch advances them. So between calls the optimizer is just as a plain run would leave it.
"""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch.utils.weak import WeakIdKeyDictionary

from megaaot._errors import UsageError
from megaaot.torch import _tensors
from megaaot.torch._calls.trees import field_name, nested_tensors
from megaaot.torch._optim import dry_run, entries
from megaaot.torch._optim.dry_run import Filled, Starts
from megaaot.torch._optim.entries import ATTRIBUTE, GROUP, STATE, Entry

# Where a tensor that is yet to be made will be put: a dict and a key.
Home = tuple[dict[Any, Any], Any]


class State(Protocol):
    names: dict[int, str]  # of its tensors, by id

    def add(self, name: str, role: str, tensor: torch.Tensor) -> None: ...

    def add_unmade(self, name: str, like: torch.Tensor, home: Home) -> None: ...


@dataclass
class _Memory:
    """What is kept of an optimizer from one inventory to the next."""

    graded: set[int] = field(default_factory=set)  # the parameters that have ever been trained
    outline: object = None
    settings: object = None  # with which `starts` was found
    starts: Starts | str = ""
    waiting: dict[Entry, torch.Tensor] = field(default_factory=dict)
    launches_that_started: int = 0


_memories = WeakIdKeyDictionary()


def _settings(optimizer: Any) -> list[Any]:
    values = entries.entries_of(optimizer, (GROUP,)).values()
    items = (item for value in values for _, item in entries.items_of(value))
    return [entries.value_of(item) if entries.is_scalar(item) else item for item in items]


def _outline(optimizer: Any, graded: set[int]) -> object:
    """All that may change which entries a first step makes."""
    settings = [
        bool(one) if entries.is_number(one) else id(one) if torch.is_tensor(one) else repr(one)
        for one in _settings(optimizer)
    ]
    layouts = [(id(p), p.dtype, p.shape, p.stride()) for p in entries.parameters_of(optimizer)]
    return type(optimizer).step, settings, layouts, sorted(graded)


class Held:
    """If `why_not` has a reason, the optimizer can't be held, and nothing else here applies."""

    def __init__(self, name: str, optimizer: Any) -> None:
        self.name, self.optimizer = name, optimizer
        self.parameters = entries.parameters_of(optimizer)
        memory = self.memory = _memories.setdefault(optimizer, _Memory())
        memory.graded |= {
            number
            for number, parameter in enumerate(self.parameters)
            if parameter.requires_grad or optimizer.state.get(parameter)
        }
        outline = _outline(optimizer, memory.graded)
        if outline != memory.outline:
            memory.outline, memory.starts = outline, self._dry_run()
        self.why_not = memory.starts if isinstance(memory.starts, str) else None

    def _dry_run(self) -> Starts | str:
        self.memory.settings = repr(_settings(self.optimizer))
        return dry_run.starts_of(self.optimizer, self.memory.graded)

    @property
    def starts(self) -> Starts:
        return {} if isinstance(self.memory.starts, str) else self.memory.starts

    def holder(self, entry: Entry) -> dict[str, Any]:
        return entries.holder_of(self.optimizer, self.parameters, entry)

    def entries(self) -> dict[Entry, Any]:
        """All of its entries, with those that are yet to be started."""
        ahead = {entry: self.memory.waiting.get(entry, one) for entry, one in self.starts.items()}
        return ahead | entries.entries_of(self.optimizer, (GROUP, STATE, ATTRIBUTE))

    def is_scalar(self, entry: Entry, value: Any) -> bool:
        """Whether a launch follows it on the host. Loading a checkpoint may have moved one."""
        if entry.part == ATTRIBUTE:
            return entries.is_host_scalar(value)
        start = self.starts.get(entry, value)
        is_tensor = type(value) is torch.Tensor and value.dim() == 0
        return entries.is_number(value) or (is_tensor and entries.is_scalar(start))

    def name_of(self, entry: Entry, names: Mapping[int, str]) -> str:
        if entry.part != STATE:
            return entry._replace(key=field_name(entry.key)).name(self.name)
        return f"{self.name}.{names[id(self.parameters[entry.number])]}.{field_name(entry.key)}"

    def tensors_in(
        self, entry: Entry, value: Any, names: Mapping[int, str]
    ) -> list[tuple[str, torch.Tensor]]:
        """Those of an entry's tensors that are its state on the GPU."""
        found = [] if isinstance(value, Filled) else nested_tensors("", value)
        return [
            (self.name_of(entry, names) + path, tensor)
            for path, tensor in found
            if _tensors.on_gpu(tensor) and not self.is_scalar(entry, tensor)
        ]

    def add_to(self, state: State) -> None:
        waiting = self.memory.waiting
        for entry in [one for one in waiting if one.key in self.holder(one)]:
            del waiting[entry]
        for entry, value in self.entries().items():
            if isinstance(value, Filled):
                state.add_unmade(self.name_of(entry, state.names), value.like, (waiting, entry))
            for name, tensor in self.tensors_in(entry, value, state.names):
                state.add(name, "state", tensor)

    def unstarted(self, wanted: Container[Entry]) -> Starts:
        """The first values of those of the entries that it lacks. It doesn't get them yet."""
        lacking = [one for one in self.starts if one in wanted and one.key not in self.holder(one)]
        # A first value may be a setting, as Rprop's rate is.
        if lacking and self.memory.settings != repr(_settings(self.optimizer)):
            starts = self._dry_run()
            if isinstance(starts, str) or not self.starts.keys() <= starts.keys():
                raise UsageError(f"{self.name} now makes another state; take one plain step first")
            self.memory.starts = self.starts | {one: starts[one] for one in self.starts}
        return {entry: self._first_value(entry) for entry in lacking}

    def _first_value(self, entry: Entry) -> Any:
        value = self.starts[entry]
        if isinstance(value, Filled):
            return self.memory.waiting[entry].fill_(value.value)
        with torch.inference_mode(False):
            return value.clone() if torch.is_tensor(value) else value

    def start(self, values: Starts, touched: list[int]) -> None:
        """Gives it the entries that `unstarted` returned, and some parameters an empty state."""
        for number in touched:
            self.optimizer.state.setdefault(self.parameters[number], {})
        for entry, value in values.items():
            entries.make_holder(self.optimizer, self.parameters, entry)[entry.key] = value
            self.memory.waiting.pop(entry, None)
        self.memory.launches_that_started += bool(values)

    def assign(self, entry: Entry, value: Any) -> None:
        holder = self.holder(entry)
        old = holder[entry.key] if entry.item is None else holder[entry.key][entry.item]
        if type(old) is torch.Tensor:
            old.fill_(value)
        else:
            holder[entry.key] = entries.with_item(holder[entry.key], entry.item, value)
