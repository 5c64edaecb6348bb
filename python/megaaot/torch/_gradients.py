"""What a step does with the gradients that it finds, and which it leaves.

In PyTorch a gradient may be None, and a graph has no such thing. So a recording notes what its step
does to each `.grad`, and that is done on the host around each launch. Gradients that outlive a
launch lie in the arena.
"""

import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from megaaot.torch import _aliases, _tensors

Parameters = Mapping[str, torch.Tensor]
Names = frozenset[str]

_GRAD = operator.attrgetter("grad")


def held(parameters: Parameters) -> Names:
    return frozenset([name for name, one in parameters.items() if one.grad is not None])


@dataclass(frozen=True)
class Use:
    # The graph is right only if exactly these have a gradient. None if it is right whichever do.
    needs: Names | None = None
    takes: Names = frozenset()  # it reads these from the arena, where zeros stand for None
    leaves: Names = frozenset()  # these are in the arena afterwards
    clears: Names = frozenset()  # and these are None

    def to_json(self) -> dict[str, list[str] | None]:
        return {key: None if names is None else sorted(names) for key, names in vars(self).items()}

    @classmethod
    def from_json(cls, stored: Mapping[str, list[str] | None]) -> "Use":
        return cls(**{key: frozenset(names) for key, names in stored.items() if names is not None})


class Shown:
    """One gradient in the arena, and the tensor for it that the trainer is given."""

    def __init__(self, name: str, view: Callable[[str], torch.Tensor]) -> None:
        self.name, self.view = name, view(name)
        self.address = self.view.data_ptr()
        self._renew()

    def _renew(self) -> None:
        self.tensor = _tensors.apart(self.view, self.view)
        self._storage = self.tensor.untyped_storage()
        self._unshared = self._users()

    def _users(self) -> tuple[int, int]:
        return sys.getrefcount(self.tensor), torch._C._storage_Use_Count(self._storage._cdata)

    def is_in(self, gradient: torch.Tensor | None) -> bool:
        return gradient is not None and gradient.data_ptr() == self.address

    def vacate(self) -> None:
        """Before other values are put there. The trainer may have kept the last ones."""
        if self.is_in(self.tensor):
            if self._users() == self._unshared:
                return
            self.tensor.data = self.tensor.clone()
        _aliases.forbid(self._storage, f"an earlier gradient of {self.name}")
        self._renew()

    def give(self, parameter: torch.Tensor) -> None:
        if not self.is_in(parameter.grad):
            parameter.grad = self.tensor


class Keeper:
    """Does a Use around each launch. All the steps of a state share `shown`."""

    def __init__(
        self,
        use: Use,
        parameters: Parameters,
        shown: dict[str, Shown],
        view: Callable[[str], torch.Tensor],
    ) -> None:
        shown.update({name: Shown(name, view) for name in (use.takes | use.leaves) - set(shown)})
        self._takes = [(parameters[name], shown[name]) for name in sorted(use.takes)]
        self._leaves = [(parameters[name], shown[name]) for name in use.leaves]
        self._remakes = [(parameters[name], shown[name]) for name in use.leaves - use.takes]
        self._clears = [parameters[name] for name in use.clears]

    def before(self) -> None:
        absent = []
        for parameter, one in self._takes:
            if one.is_in(parameter.grad):
                continue
            one.vacate()
            if parameter.grad is None:
                absent.append(one.view)
            else:
                one.view.copy_(parameter.grad.detach())
            parameter.grad = one.tensor
        if absent:
            torch._foreach_zero_(absent)
        for parameter, one in self._remakes:
            parameter.grad = None
            one.vacate()

    def after(self) -> None:
        for parameter, one in self._leaves:
            one.give(parameter)
        for parameter, gradient in zip(self._clears, map(_GRAD, self._clears), strict=True):
            if gradient is not None:
                parameter.grad = None


def like(parameter: torch.Tensor) -> torch.Tensor:
    dtype = getattr(parameter, "grad_dtype", None) or parameter.dtype
    return torch.empty_like(parameter, dtype=dtype, device="meta", requires_grad=False)


def stand_ins(parameters: Parameters) -> dict[str, torch.Tensor]:
    """Gradients whose values don't matter, so that they can all share the largest one's memory."""
    layouts = {name: like(parameter) for name, parameter in parameters.items()}
    memory: dict[torch.dtype, torch.Tensor] = {}
    made = {}
    for name, layout in sorted(layouts.items(), key=lambda item: -item[1].numel()):
        if layout.dtype not in memory:
            memory[layout.dtype] = parameters[name].new_full(
                (layout.numel(),), 1e-3, dtype=layout.dtype
            )
        made[name] = _tensors.apart(memory[layout.dtype], layout)
    return made


def give(parameters: Parameters, gradients: Mapping[str, torch.Tensor]) -> None:
    for name, parameter in parameters.items():
        parameter.grad = gradients[name].detach() if name in gradients else None


@dataclass
class Probe:
    """What one call did, when every parameter had a gradient at its start."""

    produced: set[str] = field(default_factory=set)  # by a backward pass, or assigned
    assigned: set[str] = field(default_factory=set)  # with no look at the one that was there
    added: set[str] = field(default_factory=set)  # to the gradient that was there
    read: set[str] = field(default_factory=set)  # before any backward pass had added to it
    replaced: set[str] = field(default_factory=set)
    left: Names = frozenset()

    def needs(self, everything: Iterable[str]) -> Names | None:
        """For a step that depends on which gradients there are, the case to record first.

        One that adds to gradients and then clears them could take zeros for None, but that would
        cost every trainer that ends its step with zero_grad() the memory for a second set.
        """
        if not self.read and (self.added & self.left or not self.added):
            return None
        return frozenset() if self.produced else frozenset(everything)

    def use(self, needs: Names | None, left: Names, applied: Names) -> Use:
        """A gradient that the step starts afresh and applies has done its work, and isn't kept."""
        takes = self.takes(needs)
        leaves = left - (applied & (self.replaced - self.read - self.added))
        return Use(needs, takes, leaves, (takes | self.replaced) - leaves)

    def takes(self, needs: Names | None) -> Names:
        return frozenset(self.added) if needs is None else needs


@contextlib.contextmanager
def probing(parameters: Parameters) -> Iterator[Probe]:
    """PyTorch has no hook on `.grad`, so the attribute is shadowed meanwhile."""
    probe = Probe()
    names = {id(parameter): name for name, parameter in parameters.items()}
    untouched = dict(names)
    own: Any = vars(torch._C.TensorBase)["grad"]
    # zero_grad() looks at a gradient only to clear it at once. Verification finds out a step that
    # uses it in between.
    glanced: list[str] = []
    cleared_at_once: set[str] = set()

    def get(tensor: torch.Tensor) -> Any:
        if id(tensor) in untouched:
            probe.read.update(glanced)
            glanced[:] = [untouched[id(tensor)]]
        return own.__get__(tensor)

    def put(tensor: torch.Tensor, value: Any = None) -> None:
        name = untouched.pop(id(tensor), None)
        is_new = own.__get__(tensor) is None or (name and name not in {*glanced, *probe.read})
        if value is not None and is_new and id(tensor) in names:
            probe.assigned.add(names[id(tensor)])
        if name is not None:
            probe.replaced.add(name)
            if value is None and glanced == [name]:
                cleared_at_once.add(glanced.pop())
        own.__set__(tensor, value)

    def accumulated(name: str, tensor: torch.Tensor) -> None:
        probe.produced.add(name)
        if untouched.pop(id(tensor), None):
            probe.added.add(name)

    with contextlib.ExitStack() as undo:
        for name, parameter in parameters.items():
            hook = functools.partial(accumulated, name)
            undo.callback(parameter.register_post_accumulate_grad_hook(hook).remove)
        type.__setattr__(
            torch.Tensor, "grad", property(*map(torch.compiler.disable, (get, put, put)))
        )
        undo.callback(delattr, torch.Tensor, "grad")
        yield probe
    probe.produced |= probe.assigned
    probe.read.update(glanced, () if probe.produced else cleared_at_once)
    probe.left = held(parameters)
