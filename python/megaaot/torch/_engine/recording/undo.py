"""Keeps a recording from leaving a trace in the host's generators, gradients and tensors."""

import contextlib
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from megaaot._errors import UsageError
from megaaot.torch._engine.host_work import rewinding
from megaaot.torch._key import natives


def _process_generators() -> dict[str, Any]:
    """By name, those that C code can draw from with no instruction that names them."""
    found = {
        "Python's random": random.random.__self__,  # type: ignore[attr-defined]
        "PyTorch's CPU generator": torch.default_generator,
    }
    if "numpy" in sys.modules:
        found["NumPy's random"] = sys.modules["numpy"].random.random.__self__
    return found


def _state_text(state: Any) -> str:
    if isinstance(state, tuple | dict):
        return repr([*map(_state_text, state.values() if isinstance(state, dict) else state)])
    return repr(state.tolist() if hasattr(state, "tolist") else state)


@contextlib.contextmanager
def refusing_host_draws(
    who: str, line: str, others: Iterable[Any] = (), redo: Callable[[], object] = bool
) -> Iterator[None]:
    """Refuses draws from the process's generators, or from the `others`, unless `redo` leaves those
    in the same states."""
    generators = _process_generators() | {
        f"its generator number {n}": one for n, one in enumerate(others, 1)
    }

    def states() -> list[str]:
        accesses = filter(None, map(natives.generator_access, generators.values()))
        return [_state_text(get()) for get, _ in accesses]

    with rewinding([*generators.values()], always=True):
        yield
        drawn = states()
    with rewinding([*generators.values()], always=True):
        redo()
        redone = states()
    for name, state, other in zip(generators, drawn, redone, strict=True):
        if state != other:
            raise draw_refusal(line, name, who)


def draw_refusal(line: str, generator: str, who: str) -> UsageError:
    return UsageError(
        f"{line or who} draws from {generator}, and a graph would keep one draw for ever; draw on "
        f"the GPU, or outside {who} and pass the result as a tensor"
    )


@contextlib.contextmanager
def leaving_no_trace(parameters: list[torch.Tensor]) -> Iterator[None]:
    """Puts back the gradients and the host's generators. The library puts back the state's values,
    and `Host` what Python's objects held."""
    gradients = [parameter.grad for parameter in parameters]
    flags = [parameter.requires_grad for parameter in parameters]
    try:
        with rewinding([*_process_generators().values()], always=True):
            yield
    finally:
        for parameter, gradient, flag in zip(parameters, gradients, flags, strict=True):
            parameter.requires_grad_(flag).grad = gradient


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
