"""Undoing what recording does to the trainer."""

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any

import torch

from megaaot._errors import UsageError
from megaaot.torch._state import Inventory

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


def _host_random_text() -> dict[str, str]:
    def text(state: Any) -> str:
        if isinstance(state, tuple):
            return repr([text(part) for part in state])
        return repr(state.tolist() if hasattr(state, "tolist") else state)

    return {name: text(state) for name, state in _host_random().items()}


@contextlib.contextmanager
def refusing_host_draws(who: str, line: str) -> Iterator[None]:
    """The process's own generators can be drawn from in C, with no instruction that names them."""
    before = _host_random_text()
    yield
    for name, state in _host_random_text().items():
        if state != before.get(name, state):
            raise UsageError(
                f"{line or who} draws from {name}, and a graph would keep one draw for ever; "
                f"draw on the GPU, or outside {who} and pass the result as a tensor"
            )


def _place_of(tensor: torch.Tensor) -> object:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


@contextlib.contextmanager
def refusing_moves(inventory: Inventory) -> Iterator[None]:
    """A graph finds the state where it was, and as it was laid out."""
    before = [(slot, slot.tensor.data) for slot in inventory.slots]
    try:
        yield
    finally:
        moved = [(slot, data) for slot, data in before if _place_of(slot.tensor) != _place_of(data)]
        for slot, data in moved:
            slot.tensor.data = data
    for slot, _ in moved:
        raise UsageError(
            f"the step gives {slot.name} other memory or another shape, as assigning .data does, "
            "which a graph can't do; use copy_"
        )


@contextlib.contextmanager
def leaving_none(parameters: list[torch.Tensor]) -> Iterator[None]:
    """Puts back the gradients and the host's generators. The library puts back the state's values,
    and `Host` what Python's objects held."""
    python, pytorch, *numpy = _host_random().values()
    gradients = [parameter.grad for parameter in parameters]
    flags = [parameter.requires_grad for parameter in parameters]
    try:
        yield
    finally:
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
