"""Copies between PyTorch's tensors and those at a block's fixed addresses.

They are all that a block adds to the GPU's work, and PyTorch's copy of a list is well short of the
memory's speed. So a kernel of our own makes those that only move bytes.
"""

from collections.abc import Iterable

import torch

from megaaot.torch import _compat, _tensors
from megaaot.torch._block import copy_kernel
from megaaot.torch._block.copy_kernel import ALIGNMENT

_Pair = tuple[torch.Tensor, torch.Tensor]  # to and from


class Fixed:
    """A tensor of a bundle. If it has gaps, it is never given a tensor that has the same.

    If it `gives_way`, what is copied to it or from it is the first to leave the GPU's cache.
    """

    def __init__(self, view: torch.Tensor, gives_way: bool = False) -> None:
        self.view, self.address, self.bytes = view, view.data_ptr(), view.nbytes
        self.gives_way = gives_way
        self.suits_kernel = self.bytes > 0 and self.address % ALIGNMENT == 0
        self._form = view.dtype, view.device, view.shape, view.stride()
        self._itemsize, self._is_complex = view.itemsize, view.is_complex()

    def find_bytes(self, tensor: torch.Tensor) -> int | None:
        """The tensor's address, if the bytes there would mean the same values here.

        This is much of a small block's time on the host, so it asks PyTorch little.
        """
        if (
            type(tensor) not in _tensors.PLAIN_CLASSES
            or tensor.layout is not torch.strided
            or (tensor.dtype, tensor.device, tensor.shape, tensor.stride()) != self._form
            or tensor.is_neg()
            or (self._is_complex and tensor.is_conj())
        ):
            return None
        address, start = tensor.data_ptr(), tensor.storage_offset() * self._itemsize
        # The storage of autograd's zeros starts at 0, and any other may have been shrunk.
        is_there = address > start and tensor.untyped_storage().nbytes() >= start + self.bytes
        return address if is_there else None


def _copy_alike(pairs: list[_Pair]) -> None:
    """By type, since a launch for each would take longer than a small block."""
    by_type: dict[torch.dtype, list[_Pair]] = {}
    for pair in pairs:
        by_type.setdefault(pair[0].dtype, []).append(pair)
    for dtype, group in by_type.items():
        # The list form lacks some integer types.
        if dtype.is_floating_point and len(group) > 1:
            _compat.foreach_copy_([to for to, _ in group], [source for _, source in group])
        else:
            for to, source in group:
                to.copy_(source)


class Copier:
    """`stream` is always the device's current one, which PyTorch's copies use."""

    def __init__(self, device: torch.device) -> None:
        self._kernel = copy_kernel.load(device)

    def put(self, pairs: Iterable[tuple[Fixed, torch.Tensor]], stream: int) -> None:
        ours, theirs = [], []
        for fixed, value in pairs:
            source = fixed.find_bytes(value)
            if source is None:
                _tensors.check_memory("one of the block's tensors", value)
                fixed.view.copy_(value)
            elif self._kernel and fixed.suits_kernel and not source % ALIGNMENT:
                ours.append((fixed.address, source, fixed.bytes, fixed.gives_way))
            else:
                theirs.append((fixed.view, value))
        self._copy(ours, theirs, stream)

    def take(self, sources: Iterable[Fixed], stream: int) -> list[torch.Tensor]:
        """Returns copies that PyTorch owns."""
        ours, theirs, made = [], [], []
        for fixed in sources:
            made.append(new := torch.empty_like(fixed.view))
            to = new.data_ptr()
            if self._kernel and fixed.suits_kernel and not to % ALIGNMENT:
                ours.append((to, fixed.address, fixed.bytes, fixed.gives_way))
            else:
                theirs.append((new, fixed.view))
        self._copy(ours, theirs, stream)
        return made

    def give_back(self, pairs: Iterable[tuple[Fixed, torch.Tensor]], stream: int) -> None:
        """Copies into PyTorch's tensors as a kernel would, without autograd counting a change."""
        ours = []
        for fixed, value in pairs:
            to = fixed.find_bytes(value)
            if to is not None and self._kernel and fixed.suits_kernel and not to % ALIGNMENT:
                ours.append((to, fixed.address, fixed.bytes, fixed.gives_way))
                continue
            # An expanded tensor holds each value once, and PyTorch won't write to it whole.
            once = tuple(slice(None if stride else 1) for stride in value.stride())
            with torch.inference_mode(value.is_inference()):
                value.data[once].copy_(fixed.view[once])
        self._copy(ours, [], stream)

    def _copy(self, ours: list[copy_kernel.Copy], theirs: list[_Pair], stream: int) -> None:
        if theirs:
            _copy_alike(theirs)
        if ours and self._kernel:
            self._kernel(ours, stream)
