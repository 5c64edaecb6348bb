"""What a step does with the gradients that it finds, and which it leaves.

In PyTorch a gradient may be None, and a graph has no such thing. So a recording notes what its step
does to each `.grad`, and that is done on the host around each launch. Gradients that outlive a
launch lie in the arena.
"""

import operator
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

from megaaot.torch import _compat, _tensors
from megaaot.torch._state import aliases

Parameters = Mapping[str, torch.Tensor]
Names = frozenset[str]

_GRAD = operator.attrgetter("grad")


def held(parameters: Parameters) -> Names:
    return frozenset([name for name, one in parameters.items() if one.grad is not None])


@dataclass(frozen=True)
class Use:
    """What a recording does with gradients, by the names of their parameters."""

    # The graph is right only if exactly these have a gradient. None if it is right whichever do.
    needs: Names | None = None
    takes: Names = frozenset()  # it reads these from the arena, where zeros stand for None
    leaves: Names = frozenset()  # these are in the arena afterwards
    clears: Names = frozenset()  # and these are None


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
        storage = _compat.storage_id(self._storage)
        return sys.getrefcount(self.tensor), _compat.storage_use_count(storage)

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

    def give(self, parameter: torch.Tensor) -> None:
        if not self.is_in(parameter.grad):
            parameter.grad = self.tensor


class Keeper:
    """Sets `.grad` before and after each launch, as a Use says. A state's steps share `shown`."""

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
            _compat.foreach_zero_(absent)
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
