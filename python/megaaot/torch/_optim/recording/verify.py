"""The adapter's part in verifying an optimizer's update.

The library holds the graph against the plain step, and both run the updates of `updates`. So two
things are added here. Those updates are first held against the user's own optimizer. Then each is
marked as a cut, at which the library compares the gradients before the update can amplify their
rounding (megaaot_mark_cut in megaaot_aot.h).
"""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from typing import Any

import torch

from megaaot._native.library import CTensor, Layout, c_tensors, library
from megaaot.torch import _compat, _tensors
from megaaot.torch._optim.optimizers import Optimizers
from megaaot.torch._optim.recording import updates
from megaaot.torch._optim.recording.check import Names, check

# What verification uses in place of a rate of 0, and the largest loss scale that it uses.
_TRIAL_RATE, _TRIAL_SCALE = 1e-4, 256.0


def _can_hold_noise(gradient: torch.Tensor) -> bool:
    """Whether it is an array of floats with no gaps, in which no element appears twice."""
    if type(gradient) not in _tensors.PLAIN_CLASSES or gradient.layout != torch.strided:
        return False
    is_float = gradient.is_floating_point() or gradient.is_complex()
    if not (is_float and gradient.itemsize > 1 and gradient.numel()):
        return False
    axes = sorted(range(gradient.dim()), key=gradient.stride, reverse=True)
    return _tensors.is_as_stored(gradient) and gradient.detach().permute(axes).is_contiguous()


def _cut_layouts(
    names: Names, parameters: updates.Tensors, gradients: updates.Tensors
) -> list[Layout]:
    """The gradients that can be replaced, by name. The rest reach the update as they are."""
    layouts = [
        _tensors.layout_of(f"{names[id(parameter)]}.grad", "state", gradient)._replace(
            bytes=gradient.nbytes
        )
        for parameter, gradient in zip(parameters, gradients, strict=True)
        if id(parameter) in names and _can_hold_noise(gradient)
    ]
    return sorted(run[0] for run in _tensors.overlapping(layouts) if len(run) == 1)


def _cut(
    recording: ctypes.c_void_p,
    names: Names,
    parameters: updates.Tensors,
    gradients: updates.Tensors,
) -> None:
    layouts = _cut_layouts(names, parameters, gradients)
    if layouts:
        stream = torch.cuda.current_stream().cuda_stream
        size = ctypes.sizeof(CTensor)
        library().megaaot_mark_cut(recording, c_tensors(layouts), len(layouts), size, stream)


@contextlib.contextmanager
def verifying_updates(
    recording: ctypes.c_void_p, optimizers: Optimizers, names: Names
) -> Iterator[None]:
    """Wraps a step's whole recording. The state must be in its arena, with its rates sent."""
    check(optimizers, names)
    listener = functools.partial(_cut, recording, names)
    updates.listeners.append(listener)
    try:
        yield
    finally:
        updates.listeners.remove(listener)


@contextlib.contextmanager
def values_that_train(optimizers: Optimizers) -> Iterator[None]:
    """Replaces a rate of 0 and a large loss scale meanwhile. Both would hide a wrong update."""
    optimizers.send_rates()
    rates = [rate.store["tensor"] for rate in optimizers.rates if rate.key == "lr"]
    scales = [_compat.scale_of(scaler) for scaler in optimizers.scalers.values()]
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


@contextlib.contextmanager
def noting_stepped(optimizers: Optimizers) -> Iterator[set[int]]:
    """Gathers the ids of the parameters of the optimizers that step meanwhile."""
    stepped: set[int] = set()

    def on_step(optimizer: Any, *_: Any) -> None:
        stepped.update(id(p) for group in optimizer.param_groups for p in group["params"])

    with contextlib.ExitStack() as hooks:
        for optimizer in optimizers.by_name.values():
            hooks.callback(optimizer.register_step_post_hook(on_step).remove)
        yield stepped
