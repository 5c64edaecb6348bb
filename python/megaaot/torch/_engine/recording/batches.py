"""Makes the other batches that verification needs, from the real one."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from megaaot.torch._tensors import same_values


class Variation(NamedTuple):
    """The default changes a batch most. A step that reads its batch may need a milder one."""

    repeats: bool = True  # whether one row takes the place of another
    only: str | None = None  # the one tensor that changes

    def apply(self, tensors: Mapping[str, torch.Tensor], round_: int) -> dict[str, torch.Tensor]:
        if self.only is None:
            return vary(tensors, round_, self.repeats)
        return {**tensors, **vary({n: t for n, t in tensors.items() if n == self.only}, round_)}


def vary(
    tensors: Mapping[str, torch.Tensor], round_: int, repeats: bool = True
) -> dict[str, torch.Tensor]:
    """Another batch, made from the real one so that it is as valid: its rows, drawn anew.

    Shuffling alone would leave the gradient as it is, so one row also comes twice.
    """
    varied = dict(tensors)
    batched = [tensor for tensor in tensors.values() if tensor.dim() and tensor.numel()]
    if round_ == 0:
        return varied
    # Zeros, such as an RNN's first hidden state, are the same whichever rows are drawn.
    is_wide = (one.is_floating_point() and one.itemsize > 1 for one in batched)
    batched = [one for one, wide in zip(batched, is_wide, strict=True) if not wide or one.any()]
    rows = max(batched, key=torch.Tensor.numel).shape[0] if batched else 0
    # If there is only one row, or they are all alike, its elements are moved instead.
    has_one_row = all(same_values(one[1:], one[:-1]) for one in batched if len(one) == rows > 1)
    for name, tensor in tensors.items():
        if tensor.dim() and tensor.shape[0] == rows and not has_one_row:
            order = (torch.arange(rows, device=tensor.device) + round_) % rows
            order[-1] = order[0 if repeats else -1]
            varied[name] = tensor[order]
        elif tensor.dim() > 1 and has_one_row and rows in (1, len(tensor)):
            varied[name] = tensor.roll(round_, -1)
        if tensor.is_floating_point() and tensor.element_size() > 1:
            varied[name] = varied[name] * (1 - round_ / 8)
            # A batch of nothing but NaNs would stay as it is.
            if tensor.numel() > 1 and not tensor.isfinite().any():
                varied[name][(0,) * tensor.dim()] = round_
    return varied
