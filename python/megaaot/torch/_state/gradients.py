"""What a step does with the gradients that it finds, and which it leaves.

In PyTorch a gradient may be None, and a graph has no such thing. So a recording notes what its step
does to each `.grad`, and that is done on the host around each launch. Gradients that outlive a
launch lie in the arena, or are `lent`.
"""

import operator
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

from megaaot._errors import UsageError
from megaaot.torch import _compat, _tensors
from megaaot.torch._calls import wrappers
from megaaot.torch._state import aliases

Parameters = Mapping[str, torch.Tensor]
Names = frozenset[str]

_GRAD, _TENSOR, _STORAGE_ID = map(operator.attrgetter, ("grad", "tensor", "storage_id"))


def held(parameters: Parameters) -> Names:
    return frozenset([name for name, one in parameters.items() if one.grad is not None])


@dataclass(frozen=True)
class Use:
    """What a recording does with gradients, by the names of their parameters."""

    # The graph is right only if exactly these have a gradient. None if it is right whichever do.
    needs: Names | None = None
    takes: Names = frozenset()  # it reads these from the arena, where zeros stand for None
    leaves: Names = frozenset()  # these are in the arena afterwards
    clears: Names = frozenset()  # these are None
    lends: Names = frozenset()  # and these are where it made them, in scratch

    def after(self, held: Names) -> Names:
        """The parameters that have a gradient after a launch, given those that had one before."""
        return held - self.clears | self.leaves | self.lends


class Shown:
    """One gradient in the arena, and the tensor for it that the trainer is given."""

    def __init__(self, name: str, view: torch.Tensor) -> None:
        self.name, self.view = name, view
        self.address = self.view.data_ptr()
        self._renew()

    def _renew(self) -> None:
        self.tensor = _tensors.apart(self.view, self.view)
        self._storage = self.tensor.untyped_storage()
        self.storage_id = _compat.storage_id(self._storage)
        self._unshared = self._users()

    def _users(self) -> tuple[int, ...]:
        """Those of the tensor, in Python and in C++, and those of its memory."""
        owners = sys.getrefcount(self.tensor), _compat.tensor_use_count(self.tensor)
        return *owners, _compat.storage_use_count(self.storage_id)

    def is_in(self, gradient: torch.Tensor | None) -> bool:
        return gradient is not None and gradient.data_ptr() == self.address

    def vacate(self) -> None:
        """Readies the place for other values. If the trainer kept the last ones, it gets a copy."""
        if self.is_in(self.tensor):
            if self._users() == self._unshared:
                return
            self.tensor.data = self.tensor.clone()
        aliases.forbid(self._storage, f"an earlier gradient of {self.name}")
        self._renew()


class ShownWrapper:
    """A gradient that is a wrapper, each of whose leaves is `Shown`. The wrapper is made anew each
    time, since one that was held here would look like a trainer that keeps those leaves."""

    def __init__(self, name: str, view: torch.Tensor, shown: dict[str, Shown]) -> None:
        self.name, self.view = name, view
        self._leaves = {k: _shown(k, leaf, shown) for k, leaf in wrappers.leaves(name, view)}

    @property
    def tensor(self) -> torch.Tensor:
        return wrappers.with_leaves(self.name, self.view, lambda name, _: self._leaves[name].tensor)

    def is_in(self, gradient: torch.Tensor | None) -> bool:
        return gradient is not None and addresses(gradient) == addresses(self.view)

    def vacate(self) -> None:
        for leaf in self._leaves.values():
            leaf.vacate()


def _shown(name: str, view: torch.Tensor, shown: dict[str, Shown]) -> Shown:
    if name not in shown:
        shown[name] = Shown(name, view)
    return shown[name]


def addresses(gradient: torch.Tensor) -> list[int]:
    return [leaf.data_ptr() for _, leaf in wrappers.leaves("", gradient)]


def misfit(name: str, kind: type) -> UsageError:
    return UsageError(
        f"the gradient of {name} is a {kind.__name__} that is unlike zeros_like({name}), so it "
        "can't be kept outside the graph; clear it, make it and apply it in one step"
    )


def copy(name: str, place: torch.Tensor, gradient: torch.Tensor) -> None:
    """Copies a parameter's gradient to its place in the arena."""
    if not wrappers.fits(gradient, place):
        raise misfit(name, type(gradient))
    pairs = zip(wrappers.leaves("", place), wrappers.leaves("", gradient), strict=True)
    for (_, to), (_, leaf) in pairs:
        to.copy_(leaf.detach())


class _Steady:
    """Tells, with no loop in Python, that gradients are as the last launch left them: each is in
    the arena and in its `.grad`, and the trainer has kept none of those that are `remade`."""

    def __init__(self, pairs: list[tuple[torch.Tensor, Shown]], remade: list[Shown]) -> None:
        self._parameters = [parameter for parameter, _ in pairs]
        self._shown, self._remade = [one for _, one in pairs], remade
        self._addresses = [one.address for one in self._shown]
        self._unshared: list[int] | None = None

    def _users(self) -> list[int]:
        tensors = list(map(_TENSOR, self._remade))
        owners = *map(sys.getrefcount, tensors), *map(_compat.tensor_use_count, tensors)
        return [*owners, *map(_compat.storage_use_count, map(_STORAGE_ID, self._remade))]

    def _are_in_place(self) -> bool:
        tensors = list(map(_TENSOR, self._shown))
        are_given = all(map(operator.is_, map(_GRAD, self._parameters), tensors))
        return are_given and list(map(torch.Tensor.data_ptr, tensors)) == self._addresses

    def learn(self) -> None:
        """Call it after each launch. After the first, nothing but `.grad` has a remade one."""
        if self._unshared is None:
            self._unshared = self._users()

    def holds(self) -> bool:
        return self._are_in_place() and self._users() == self._unshared


class Keeper:
    """Sets `.grad` before and after each launch, as a Use says. A state's steps share `shown`.
    `view` gives a gradient's place, and `zero` clears the places at some addresses. A launch that
    `pauses` runs the trainer's code between `before` and `after`."""

    def __init__(
        self,
        use: Use,
        parameters: Parameters,
        shown: dict[str, Shown],
        view: Callable[[str], torch.Tensor],
        zero: Callable[[frozenset[int]], None],
        may_be_undone: bool,
        pauses: bool,
    ) -> None:
        self._zero, self._may_be_undone = zero, may_be_undone
        self._found: list[tuple[torch.Tensor, Shown | ShownWrapper | torch.Tensor | None]] = []

        def show(name: str) -> Shown | ShownWrapper:
            place = shown[name].view if name in shown else view(name)
            is_wrapper = wrappers.is_wrapper(place)
            return ShownWrapper(name, place, shown) if is_wrapper else _shown(name, place, shown)

        pairs = {name: (parameters[name], show(name)) for name in use.takes | use.leaves}
        self._takes = [pairs[name] for name in sorted(use.takes)]
        self._leaves = [pairs[name] for name in use.leaves]
        self._remakes = [pairs[name] for name in use.leaves - use.takes]
        self._clears = [parameters[name] for name in use.clears]
        plain = [(parameter, one) for parameter, one in pairs.values() if type(one) is Shown]
        remade = [one for _, one in self._remakes if type(one) is Shown]
        may_stay = bool(pairs) and len(plain) == len(pairs) and not pauses
        self._steady = _Steady(plain, remade) if may_stay else None
        self._is_steady = False  # whether this launch finds them as it will leave them

    def before(self) -> None:
        absent, self._found = [], []
        self._is_steady = self._steady is not None and self._steady.holds()
        if self._is_steady:
            return
        for parameter, one in self._takes:
            if one.is_in(parameter.grad):
                continue
            if self._may_be_undone:
                self._found.append((parameter, parameter.grad))
            one.vacate()
            if parameter.grad is not None:
                copy(one.name, one.view, parameter.grad)
            elif type(one) is Shown:
                absent.append(one.address)
            else:
                copy(one.name, one.view, torch.zeros_like(one.view))
            parameter.grad = one.tensor
        if absent:
            self._zero(frozenset(absent))
        for parameter, one in self._remakes:
            # Holding the one in the arena would make it look as if the trainer had kept it.
            if self._may_be_undone:
                self._found.append(
                    (parameter, one if one.is_in(parameter.grad) else parameter.grad)
                )
            parameter.grad = None
            one.vacate()

    def undo(self) -> None:
        """Puts each `.grad` back, after a launch that stopped before it wrote any."""
        for parameter, found in self._found:
            parameter.grad = found.tensor if isinstance(found, Shown | ShownWrapper) else found
        self._found = []

    def after(self) -> None:
        self._found = []
        for parameter, one in () if self._is_steady else self._leaves:
            if not one.is_in(parameter.grad):
                parameter.grad = one.tensor
        if self._steady:
            self._steady.learn()
        for parameter, gradient in zip(self._clears, map(_GRAD, self._clears), strict=True):
            if gradient is not None:
                parameter.grad = None


like = wrappers.gradient_form
