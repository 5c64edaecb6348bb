"""Undoing what recording does to the trainer."""

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any

import torch

from megaaot.torch._state import Inventory
from megaaot.torch._watch import Watch

# What verification uses in place of a rate of 0, and the largest loss scale that it uses.
_TRIAL_RATE, _TRIAL_SCALE = 1e-4, 256.0


def _host_random() -> dict[str, Any]:
    states = {
        "Python's random": random.getstate(),
        "PyTorch's CPU generator": torch.get_rng_state(),
    }
    if "numpy" in sys.modules:
        states["NumPy's random"] = sys.modules["numpy"].random.get_state()
    return states


def host_random_text() -> dict[str, str]:
    def text(state: Any) -> str:
        if isinstance(state, tuple):
            return repr([text(part) for part in state])
        return repr(state.tolist() if hasattr(state, "tolist") else state)

    return {name: text(state) for name, state in _host_random().items()}


@contextlib.contextmanager
def leaving_none(parameters: list[torch.Tensor], watch: Watch) -> Iterator[None]:
    """The library puts the state's values back. This does the same for all that is on the host."""
    python, pytorch, *numpy = _host_random().values()
    gradients = [parameter.grad for parameter in parameters]
    flags = [parameter.requires_grad for parameter in parameters]
    watch.save()
    try:
        yield
    finally:
        watch.restore()
        for parameter, gradient, flag in zip(parameters, gradients, flags, strict=True):
            parameter.requires_grad_(flag).grad = gradient
        random.setstate(python)
        torch.set_rng_state(pytorch)
        for state in numpy:
            sys.modules["numpy"].random.set_state(state)


@contextlib.contextmanager
def pointing(tensors: dict[str, torch.Tensor], at: dict[str, torch.Tensor]) -> Iterator[None]:
    """Tensors that the step reaches by itself are inputs too, so they lie in scratch meanwhile."""
    own = {name: tensor.data for name, tensor in tensors.items()}
    try:
        for name, tensor in tensors.items():
            tensor.data = at[name]
        yield
    finally:
        for name, tensor in tensors.items():
            tensor.data = own[name]


@contextlib.contextmanager
def values_that_train(inventory: Inventory) -> Iterator[None]:
    """With a rate of 0, or a loss scale that overflows, a wrong update would go unnoticed."""
    for rate in inventory.rates:
        rate.send()
    rates = [rate.store["tensor"] for rate in inventory.rates if rate.key == "lr"]
    scales = [scaler._scale for scaler in inventory.scalers.values()]
    saved = [(tensor, tensor.clone()) for tensor in rates + scales]
    try:
        for tensor in rates:
            tensor.masked_fill_(tensor == 0, _TRIAL_RATE)
        for tensor in scales:
            tensor.clamp_(max=_TRIAL_SCALE)
        yield
    finally:
        for tensor, value in saved:
            tensor.copy_(value)
