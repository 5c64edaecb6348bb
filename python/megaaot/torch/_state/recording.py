"""Finds out what a step does with its gradients and to its state's memory, for a recording."""

import contextlib
import functools
import inspect
import sys
import traceback
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from megaaot._errors import UsageError
from megaaot.torch import _compat, _tensors
from megaaot.torch._calls import wrappers
from megaaot.torch._compat import patches
from megaaot.torch._state.gradients import Names, Parameters, Use, held, like, misfit
from megaaot.torch._state.inventory import Inventory

_UNDONE_BYTES_MAX = 1 << 20  # of one tensor


def stand_ins(parameters: Parameters) -> dict[str, torch.Tensor]:
    """Gradients whose values don't matter, so that they can all share the largest one's memory."""
    forms = {name: like(parameter) for name, parameter in parameters.items()}
    leaves = [leaf for form in forms.values() for _, leaf in wrappers.leaves("", form)]
    sizes = {leaf.dtype: leaf.numel() for leaf in sorted(leaves, key=torch.Tensor.numel)}
    device = next((parameter.device for parameter in parameters.values()), None)
    memory = {
        dtype: torch.full((size,), 1e-3, dtype=dtype, device=device)
        for dtype, size in sizes.items()
    }
    return {
        name: wrappers.with_leaves("", form, lambda _, one: _tensors.apart(memory[one.dtype], one))
        for name, form in forms.items()
    }


def give(parameters: Parameters, gradients: Mapping[str, torch.Tensor]) -> None:
    for name, parameter in parameters.items():
        parameter.grad = gradients[name].detach() if name in gradients else None


def _is_plain_array(gradient: Any) -> bool:
    is_plain = type(gradient) is torch.Tensor and gradient.layout == torch.strided
    return is_plain and _tensors.is_as_stored(gradient) and gradient.numel() > 0


@dataclass
class Probe:
    """What one call did, when every parameter had a gradient at its start."""

    produced: set[str] = field(default_factory=set)  # by a backward pass, or assigned
    assigned: set[str] = field(default_factory=set)  # with no look at the one that was there
    added: set[str] = field(default_factory=set)  # to the gradient that was there
    read: set[str] = field(default_factory=set)  # before any backward pass had added to it
    replaced: set[str] = field(default_factory=set)
    left: Names = frozenset()
    # The class of each gradient from a backward pass that its place in the arena couldn't hold.
    misfits: dict[str, type] = field(default_factory=dict)

    def needs(self, everything: Iterable[str]) -> Names | None:
        """For a step that depends on which gradients there are, the case to record first.

        One that adds to gradients and then clears them could take zeros for None, but that would
        cost every trainer that ends its step with zero_grad() the memory for a second set.
        """
        if not self.read and (self.added & self.left or not self.added):
            return None
        return frozenset() if self.produced else frozenset(everything)

    def use(self, needs: Names | None, left: Parameters, applied: Names) -> Use:
        """Concludes the Use. `left` are the parameters that have a gradient after the call.

        One that the step starts afresh and applies is lent. It isn't kept at all if it is sparse
        or a subclass, since those have no one place.
        """
        takes = self.takes(needs)
        fresh = applied & left.keys() & (self.replaced - self.read - self.added)
        leaves = frozenset(left.keys() - fresh)
        for name in sorted(self.misfits.keys() & (takes | leaves)):
            raise misfit(name, self.misfits[name])
        lends = frozenset(name for name in fresh if _is_plain_array(left[name].grad))
        return Use(needs, takes, leaves, (takes | self.replaced) - leaves - lends, lends)

    def takes(self, needs: Names | None) -> Names:
        return frozenset(self.added) if needs is None else needs


def _is_in_zero_grad() -> bool:
    """Whether PyTorch's own zero_grad is running, which never uses what it clears."""
    own = [inspect.unwrap(kind.zero_grad).__code__ for kind in (Module, Optimizer)]
    return any(frame.f_code in own for frame, _ in traceback.walk_stack(sys._getframe()))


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
                glanced.clear()
                cleared_at_once.update(() if _is_in_zero_grad() else [name])
        own.__set__(tensor, value)

    def arrived(name: str, form: torch.Tensor, gradient: torch.Tensor | None) -> None:
        if gradient is not None and not wrappers.fits(gradient, form):
            probe.misfits[name] = type(gradient)

    def accumulated(name: str, tensor: torch.Tensor) -> None:
        probe.produced.add(name)
        if untouched.pop(id(tensor), None):
            probe.added.add(name)

    with contextlib.ExitStack() as undo:
        for name, parameter in parameters.items():
            hook = functools.partial(accumulated, name)
            undo.callback(parameter.register_post_accumulate_grad_hook(hook).remove)
            hook = functools.partial(arrived, name, like(parameter))
            undo.callback(parameter.register_hook(hook).remove)
        undo.enter_context(patches.shadowing_grad(get, put))
        yield probe
    probe.produced |= probe.assigned
    probe.read.update(glanced, () if probe.produced else cleared_at_once)
    probe.left = held(parameters)


class EarlyWrites:
    """Finds which of the state has changed between its making and `look`.

    Versions alone wouldn't tell, since batch normalisation doesn't count its writes. Only small
    buffers can be put back, so only those are compared. The library checks the rest.
    """

    def __init__(
        self,
        inventory: Inventory,
        gradients: Mapping[str, torch.Tensor],
        exchanged: set[int | None],
    ) -> None:
        """`exchanged` has the storages that the call's collectives have written, as it goes on."""
        self._exchanged = exchanged
        self._tensors = {one.name: one.tensor for one in inventory.tensors}
        for name, gradient in gradients.items():
            self._tensors |= wrappers.leaves(f"{name}.grad", gradient)
        self._versions = self._versions_now()
        self._copies = {
            one.name: one.tensor.detach().clone()
            for one in inventory.tensors
            if one.role == "state" and 0 < one.tensor.nbytes <= _UNDONE_BYTES_MAX
            if _tensors.is_dense(one.tensor)
        }
        self._counted: set[str] = set()
        self._differences: dict[str, torch.Tensor] = {}

    def _versions_now(self) -> dict[str, int]:
        counting = {name: t for name, t in self._tensors.items() if not t.is_inference()}
        return {name: _compat.version_of(tensor) for name, tensor in counting.items()}

    def look(self) -> None:
        """It doesn't wait for the GPU."""
        self._counted = {name for name, _ in self._versions_now().items() - self._versions.items()}
        storages = ((name, _tensors.storage_of(one)) for name, one in self._tensors.items())
        self._counted |= {name for name, storage in storages if storage in self._exchanged}
        for name, copy in self._copies.items():
            self._differences[name] = (self._tensors[name].detach() != copy).any()

    def conclude(self, written: Container[int]) -> tuple[list[torch.Tensor], list[str]]:
        """The changed tensors that can be put back, and the names of those that can't. `written`
        has the storages that operators wrote, which on another batch may change them."""
        changed = self._counted | {name for name, one in self._differences.items() if one}
        changed |= {n for n, one in self._tensors.items() if _tensors.storage_of(one) in written}
        small = [self._tensors[name] for name in sorted(changed & self._copies.keys())]
        return small, sorted(changed - self._copies.keys())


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
