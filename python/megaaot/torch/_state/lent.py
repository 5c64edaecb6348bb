"""Gradients that a launch leaves in scratch, so that a trainer can look at them after a whole step.

A step that makes its gradients afresh and applies them would need a second set to keep them in the
arena. Instead `.grad` refers to where they lie. Before anything else uses the scratch they are
*recalled*: whoever still has one gets a copy. The same step's next launch replaces them anyway, so
a steady loop copies nothing.
"""

import operator
import sys
import weakref
from collections.abc import Container

import torch

from megaaot.torch import _compat
from megaaot.torch._state.gradients import Parameters, Shown

_GRAD = operator.attrgetter("grad")


class Lent:
    """One bundle's. It holds the parameters weakly, since their arena holds it."""

    def __init__(self, parameters: Parameters, views: dict[str, torch.Tensor]) -> None:
        self._shown = [Shown(name, view) for name, view in views.items()]
        self._owners = [weakref.ref(parameters[name]) for name in views]
        self._tensors: list[torch.Tensor] = []  # while they are lent
        self._storages: list[int] = []
        self._users: list[int] = []

    def _users_now(self) -> list[int]:
        references = map(sys.getrefcount, self._tensors)
        owners = map(_compat.tensor_use_count, self._tensors)
        return [*references, *owners, *map(_compat.storage_use_count, self._storages)]

    def is_as_left(self, parameters: list[torch.Tensor]) -> bool:
        """Whether each is still in its parameter's `.grad`, and nowhere else."""
        is_there = all(map(operator.is_, map(_GRAD, parameters), self._tensors))
        return bool(self._tensors) and is_there and self._users_now() == self._users

    def lend(self, parameters: list[torch.Tensor]) -> None:
        """Puts them in `.grad`, after a launch, unless they are there still."""
        if self._tensors:
            return
        self._tensors = [one.tensor for one in self._shown]
        self._storages = [_compat.storage_id(one.untyped_storage()) for one in self._tensors]
        for parameter, one in zip(parameters, self._shown, strict=True):
            parameter.grad = one.tensor
        self._users = self._users_now()

    def recall(self, replaced: Container[str] = ()) -> None:
        """The coming launch replaces the gradients of these parameters, so they need no copy."""
        if not self._tensors:
            return
        self._tensors, self._storages = [], []
        for reference, one in zip(self._owners, self._shown, strict=True):
            parameter = _compat.revived(reference)
            if parameter is not None and one.is_in(parameter.grad):
                parameter.grad = None if one.name in replaced else one.view.clone()
            one.vacate()
