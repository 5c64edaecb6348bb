"""Finds out what a step does with its gradients and to its state's memory, for a recording."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from megaaot._errors import UsageError
from megaaot.torch import _compat, _tensors
from megaaot.torch._compat import patches
from megaaot.torch._state.gradients import Names, Parameters, Use, held, like
from megaaot.torch._state.inventory import Inventory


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
        """Concludes the Use. A gradient that the step starts afresh and applies isn't kept."""
        takes = self.takes(needs)
        leaves = left - (applied & (self.replaced - self.read - self.added))
        return Use(needs, takes, leaves, (takes | self.replaced) - leaves)

    def takes(self, needs: Names | None) -> Names:
        return frozenset(self.added) if needs is None else needs


@contextlib.contextmanager
def probing(parameters: Parameters) -> Iterator[Probe]:
    """Notes each use of a `.grad` meanwhile. PyTorch has no hook for that, so it is shadowed."""
    probe = Probe()
    names = {id(parameter): name for name, parameter in parameters.items()}
    untouched = dict(names)
    own = _compat.TENSOR_FIELDS["grad"]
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
        undo.enter_context(patches.shadowing_grad(get, put))
        yield probe
    probe.produced |= probe.assigned
    probe.read.update(glanced, () if probe.produced else cleared_at_once)
    probe.left = held(parameters)


def _place_of(tensor: torch.Tensor) -> object:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


@contextlib.contextmanager
def refusing_moves(inventory: Inventory) -> Iterator[None]:
    """Refuses a step that moves or reshapes the state, which a graph finds where it was."""
    before = [(member, member.tensor.data) for member in inventory.tensors]
    try:
        yield
    finally:
        moved = [
            (member, data) for member, data in before if _place_of(member.tensor) != _place_of(data)
        ]
        for member, data in moved:
            member.tensor.data = data
    for member, _ in moved:
        raise UsageError(
            f"the step gives {member.name} other memory or another shape, as assigning .data does, "
            "which a graph can't do; use copy_"
        )
