"""`megaaot.torch.pad`: pads a batch to one of a few lengths, so that a few recordings serve all.

It is plain PyTorch, on any device, and keeps no state. So it can run in a DataLoader's workers.
"""

import collections
import copy
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypeVar

import torch

from megaaot._errors import UsageError

B = TypeVar("B")
Fills = Mapping[Any, float]  # by an entry's name or position
Axes = tuple[int, ...]

_SHORTEST_DEFAULT = 64
_USUAL_AXIS = 1


def _name(key: Hashable) -> str:
    return "the batch" if key is None else f"batch[{key!r}]"


def _entries_of(batch: Any) -> dict[Any, Any]:
    """A lone tensor is one entry, under the key None."""
    if isinstance(batch, torch.Tensor):
        return {None: batch}
    if isinstance(batch, Mapping):
        return dict(batch)
    if isinstance(batch, tuple | list):
        return dict(enumerate(batch))
    raise UsageError(
        f"a batch to pad is a tensor, a mapping, a tuple or a list, not {type(batch).__name__}"
    )


def _like(batch: Any, entries: dict[Any, Any]) -> Any:
    """A new batch of the same class."""
    if isinstance(batch, torch.Tensor):
        return entries[None]
    # A copy keeps the attributes, such as those of a tokenizer's batch.
    if isinstance(batch, dict | collections.UserDict):
        made = copy.copy(batch)
        for key, value in entries.items():
            made[key] = value
        return made
    kind = type(batch)
    if isinstance(batch, Mapping):
        return kind(entries)
    return kind(*entries.values()) if hasattr(kind, "_fields") else kind(entries.values())


def _sequences_of(batch: Any, fill: Any, keep: Collection[Any]) -> list[Fills]:
    """The fills, with one mapping for each set of entries that share a length."""
    if isinstance(batch, torch.Tensor):
        return [{None: fill}]
    sequences = list(fill) if isinstance(fill, tuple | list) else [fill]
    if not all(isinstance(one, Mapping) for one in sequences):
        raise UsageError(
            "`fill` must give each entry's fill by its name or position, such as "
            "{'input_ids': pad_id, 'attention_mask': 0, 'labels': -100}"
        )
    if isinstance(keep, str):
        raise UsageError(f"`keep` is a list of names; write [{keep!r}]")
    named = collections.Counter(key for one in [*sequences, keep] for key in one)
    for key in (key for key, count in named.items() if count > 1):
        raise UsageError(f"{_name(key)} is named twice in `fill` and `keep`; name it once")
    return sequences


def _has_axis(value: Any, axis: int) -> bool:
    """Whether it is, or holds, a tensor with that axis."""
    if isinstance(value, torch.Tensor):
        return -value.dim() <= axis < value.dim()
    members = value.values() if isinstance(value, Mapping) else value
    is_container = isinstance(value, Mapping | tuple | list)
    return is_container and any(_has_axis(one, axis) for one in members)


def _axes_of(key: Hashable, value: Any, own: int | Axes | None, usual: int) -> Axes:
    """The axes to pad in an entry that has a fill. A label for each row has none."""
    if not isinstance(value, torch.Tensor):
        raise UsageError(
            f"{_name(key)} is a {type(value).__name__}, and only tensors can be padded; make the "
            "batch of tensors first, as a tokenizer does with padding=True and return_tensors='pt'"
        )
    if own is None and key is not None and not _has_axis(value, usual):
        return ()
    axes = own if isinstance(own, tuple) else (usual if own is None else own,)
    for axis in (one for one in axes if not _has_axis(value, one)):
        raise UsageError(
            f"{_name(key)} has the shape {list(value.shape)}, with no axis {axis} to pad; give "
            "its sequence's axis as `axis`"
        )
    return axes


def _check_fill(key: Hashable, tensor: torch.Tensor, fill: Any) -> None:
    if fill is None or isinstance(fill, str | Mapping | tuple | list):
        cure = "give the tokenizer a pad token, or use" if fill is None else "use"
        raise UsageError(f"the fill of {_name(key)} is {fill!r}; {cure} a number")
    if tensor.is_floating_point() or tensor.is_complex():
        return
    limits = None if tensor.dtype == torch.bool else torch.iinfo(tensor.dtype)
    least, most = (limits.min, limits.max) if limits else (0, 1)
    if not least <= fill <= most or fill != int(fill):
        raise UsageError(
            f"{_name(key)} is {tensor.dtype}, which can't hold the fill {fill}; convert it first"
        )


def _common_length(entries: dict[Any, Any], axes: dict[Any, Axes]) -> int:
    (first, length), *others = [(k, entries[k].shape[axis]) for k in axes for axis in axes[k]]
    for key, other in others:
        if other != length:
            raise UsageError(
                f"{_name(first)} has the length {length} and {_name(key)} has {other}. If they are "
                "different sequences, as an encoder's and a decoder's are, give `fill` a list with "
                "a mapping for each; if a sequence is on another axis, give `axis`"
            )
    return int(length)


def _padded_length(key: Hashable, length: int, lengths: list[int] | None) -> int:
    if lengths is None:
        return max(_SHORTEST_DEFAULT, 1 << (length - 1).bit_length())
    if length > max(lengths):
        raise UsageError(
            f"{_name(key)} has the length {length}, and the longest of `lengths` is "
            f"{max(lengths)}; add a longer one, or truncate the sequences first"
        )
    return min(one for one in lengths if one >= length)


def _extend(tensor: torch.Tensor, axes: Axes, length: int, fill: float, side: str) -> torch.Tensor:
    """The result is contiguous even if nothing is added, since strides are in the key too."""
    for axis in axes:
        shape = list(tensor.shape)
        shape[axis] = length - shape[axis]
        added = tensor.new_full(shape, fill)
        tensor = torch.cat([added, tensor] if side == "left" else [tensor, added], axis)
    return tensor.contiguous()


def pad(
    batch: B,
    fill: float | Fills | Sequence[Fills],
    *,
    lengths: Iterable[int] | None = None,
    side: Literal["right", "left"] = "right",
    axis: int | Mapping[Any, int | Axes] = _USUAL_AXIS,
    keep: Collection[Any] = (),
) -> B:
    """Returns a new batch, padded to the shortest of `lengths` that holds it.

        batch = pad(batch, {"input_ids": pad_id, "attention_mask": 0, "labels": -100})

    batch: a tensor, or a mapping, tuple or list of entries. The result has the same class.
    fill: for a tensor, a number. Otherwise a mapping from each entry's name or position to its
        number; those entries must have one length. For sequences of different lengths, such as an
        encoder's and a decoder's, a list of such mappings. It may name entries that are absent.
    lengths: by default, the powers of two from 64 up. A longer batch is an error.
    side: where the fill goes.
    axis: of the sequence. A mapping gives the axis, or the axes, of each entry that doesn't have it
        at 1. An entry with too few axes, such as a label for each row, is left alone.
    keep: the entries that have such an axis and are not sequences, such as images. One that is in
        neither `fill` nor `keep` is an error, since no fill is right for every kind of entry.
    """
    if side not in ("right", "left"):
        raise UsageError(f"side must be 'right' or 'left', not {side!r}")
    choices = None if lengths is None else list(lengths)
    if choices is not None and min(choices, default=0) < 1:
        raise UsageError(f"`lengths` must have one or more lengths, all above 0, not {choices}")
    entries, sequences = _entries_of(batch), _sequences_of(batch, fill, keep)
    own_axes, usual = (axis, _USUAL_AXIS) if isinstance(axis, Mapping) else ({}, axis)
    for key, value in entries.items():
        is_named = key in keep or any(key in fills for fills in sequences)
        if not is_named and (key in own_axes or _has_axis(value, usual)):
            raise UsageError(
                f"{_name(key)} may be a sequence, and has no fill; give it one in `fill`, or name "
                "it in `keep`"
            )
    padded = {}
    for fills in sequences:
        present = [key for key in fills if entries.get(key) is not None]
        axes = {key: _axes_of(key, entries[key], own_axes.get(key), usual) for key in present}
        axes = {key: found for key, found in axes.items() if found}
        if not axes:
            continue
        length = _padded_length(next(iter(axes)), _common_length(entries, axes), choices)
        for key in axes:
            _check_fill(key, entries[key], fills[key])
            padded[key] = _extend(entries[key], axes[key], length, fills[key], side)
    if not padded:
        raise UsageError(
            f"the batch has nothing to pad: of its entries {list(entries)}, none has a fill and an "
            f"axis {usual}; check `fill` and `axis`"
        )
    result: B = _like(batch, entries | padded)
    return result
