"""The adapter's part in verifying an optimizer's update.

The library holds the graph against the plain step, and both run the updates of `_updates`. So two
things are added here. Those updates are first held against the user's own optimizer. Then each is
marked as a cut, at which the library compares the gradients before the update can amplify their
rounding (megaaot_mark_cut in megaaot_aot.h).
"""

import contextlib
import ctypes
import functools
from collections.abc import Iterator

import torch

from megaaot._library import CTensor, Layout, c_tensors, library
from megaaot.torch import _tensors, _update_check, _updates
from megaaot.torch._state import Inventory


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
    inventory: Inventory, parameters: _updates.Tensors, gradients: _updates.Tensors
) -> list[Layout]:
    """The gradients that can be replaced, by name. The rest reach the update as they are."""
    layouts = [
        _tensors.layout_of(f"{inventory.names[id(parameter)]}.grad", "state", gradient)._replace(
            bytes=gradient.nbytes
        )
        for parameter, gradient in zip(parameters, gradients, strict=True)
        if id(parameter) in inventory.names and _can_hold_noise(gradient)
    ]
    return sorted(run[0] for run in _tensors.overlapping(layouts) if len(run) == 1)


def _cut(
    recording: ctypes.c_void_p,
    inventory: Inventory,
    parameters: _updates.Tensors,
    gradients: _updates.Tensors,
) -> None:
    layouts = _cut_layouts(inventory, parameters, gradients)
    if layouts:
        stream = torch.cuda.current_stream().cuda_stream
        size = ctypes.sizeof(CTensor)
        library().megaaot_mark_cut(recording, c_tensors(layouts), len(layouts), size, stream)


@contextlib.contextmanager
def verifying_updates(recording: ctypes.c_void_p, inventory: Inventory) -> Iterator[None]:
    """Wraps a step's whole recording. The state must be in its arena, with its rates sent."""
    _update_check.check(inventory)
    listener = functools.partial(_cut, recording, inventory)
    _updates.listeners.append(listener)
    try:
        yield
    finally:
        _updates.listeners.remove(listener)
