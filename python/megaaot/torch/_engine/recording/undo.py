"""Keeps a recording from leaving a trace in the host's generators, gradients and tensors."""

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any

import torch

from megaaot._errors import UsageError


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
    """Refuses a draw from the process's generators. It compares their states, since C code can draw
    with no instruction that names them."""
    before = _host_random_text()
    yield
    for name, state in _host_random_text().items():
        if state != before.get(name, state):
            raise UsageError(
                f"{line or who} draws from {name}, and a graph would keep one draw for ever; "
                f"draw on the GPU, or outside {who} and pass the result as a tensor"
            )


@contextlib.contextmanager
def leaving_no_trace(parameters: list[torch.Tensor]) -> Iterator[None]:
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
    """Gives each tensor the memory of its namesake in `at` meanwhile. That makes the tensors that a
    step reaches by itself into inputs of its graph."""
    own = {name: tensor.data for name, tensor in tensors.items()}
    try:
        for name, tensor in tensors.items():
            tensor.data = at[name]
        yield
    finally:
        for name, tensor in tensors.items():
            tensor.data = own[name]
