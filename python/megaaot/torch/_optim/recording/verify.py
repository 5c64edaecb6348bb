"""The adapter's part in the library's verification of an update.

Each update is marked as a cut, at which the library compares the gradients before the update can
amplify their rounding (megaaot_mark_cut in megaaot_aot.h). The plain trials run the same form of an
update as the graph, so `check` and `check_held` hold that against the user's own optimizer.
"""

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any

import torch

from megaaot._native.library import CTensor, Layout, c_tensors, library
from megaaot.torch import _compat, _tensors
from megaaot.torch._compat import ranks
from megaaot.torch._optim.entries import Entry
from megaaot.torch._optim.optimizers import Optimizers
from megaaot.torch._optim.recording import updates
from megaaot.torch._optim.recording.check import Names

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
        for parameter, gradient in zip(parameters, map(ranks.local_of, gradients), strict=True)
        if id(parameter) in names and _can_hold_noise(gradient)
    ]
    return sorted(run[0] for run in _tensors.overlapping(layouts) if len(run) == 1)


def cut(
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


def trial_value(entry: Entry, value: Any) -> Any:
    """The value of a setting with which to verify. A rate of 0 would hide a wrong update."""
    return _TRIAL_RATE if entry.key == "lr" and value == 0 else value


@contextlib.contextmanager
def values_that_train(optimizers: Optimizers) -> Iterator[None]:
    """Replaces a rate of 0 and a large loss scale meanwhile. Both would hide a wrong update."""
    optimizers.send_rates()
    # Verification starts from the state as it is when the recording begins.
    for held in optimizers.held.values():
        held.unstarted(held.starts)
    rates = [rate.store["tensor"] for rate in optimizers.rates if rate.entry.key == "lr"]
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
