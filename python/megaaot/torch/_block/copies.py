"""Copies between PyTorch's tensors and those at a block's fixed addresses.

They are all that a block adds to the GPU's work, and PyTorch's copy of a list is well short of the
memory's speed. So a kernel of our own makes those that only move bytes.
"""

from collections.abc import Iterable

import torch

from megaaot.torch import _tensors
from megaaot.torch._block import copy_kernel

_Pair = tuple[torch.Tensor, torch.Tensor]  # to and from


def _form(tensor: torch.Tensor) -> object:
    return tensor.dtype, tensor.device, tensor.shape, tensor.stride()


class Fixed:
    """A tensor of a bundle. It has no gaps."""

    def __init__(self, view: torch.Tensor) -> None:
        self.view, self.address, self.bytes = view, view.data_ptr(), view.nbytes
        self._form = _form(view)

    def is_like(self, tensor: torch.Tensor) -> bool:
        """Whether the same bytes would mean the same values in both."""
        return (
            type(tensor) in _tensors.PLAIN_CLASSES
            and tensor.layout is torch.strided
            and _form(tensor) == self._form
            and _tensors.is_as_stored(tensor)
        )


def _copy_alike(pairs: list[_Pair]) -> None:
    """By type, since a launch for each would take longer than a small block."""
    by_type: dict[torch.dtype, list[_Pair]] = {}
    for pair in pairs:
        by_type.setdefault(pair[0].dtype, []).append(pair)
    for dtype, group in by_type.items():
        # The list form lacks some integer types.
        if dtype.is_floating_point and len(group) > 1:
            torch._foreach_copy_([to for to, _ in group], [source for _, source in group])
        else:
            for to, source in group:
                to.copy_(source)


class Copier:
    """`stream` is always the device's current one, which PyTorch's copies use."""

    def __init__(self, device: torch.device) -> None:
        self._kernel = copy_kernel.load(device)

    def put(self, pairs: Iterable[tuple[Fixed, torch.Tensor]], stream: int) -> None:
        alike = []
        for fixed, value in pairs:
            _tensors.check_memory("one of the block's tensors", value)
            if fixed.is_like(value):
                alike.append(((fixed.view, value), (fixed.address, value.data_ptr(), fixed.bytes)))
            else:
                fixed.view.copy_(value)
        self._copy(alike, stream)

    def take(self, sources: Iterable[Fixed], stream: int) -> list[torch.Tensor]:
        """Returns copies that PyTorch owns."""
        alike = []
        for fixed in sources:
            new = torch.empty_like(fixed.view)
            alike.append(((new, fixed.view), (new.data_ptr(), fixed.address, fixed.bytes)))
        self._copy(alike, stream)
        return [new for (new, _), _ in alike]

    def _copy(self, alike: list[tuple[_Pair, copy_kernel.Copy]], stream: int) -> None:
        ours, theirs = [], []
        for pair, copy in alike:
            to, source, size = copy
            if self._kernel and size and not (to | source) % copy_kernel.ALIGNMENT:
                ours.append(copy)
            else:
                theirs.append(pair)
        if theirs:
            _copy_alike(theirs)
        if ours and self._kernel:
            self._kernel(ours, stream)
