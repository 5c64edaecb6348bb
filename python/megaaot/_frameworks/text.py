"""Pads a tokenizer's batch on to one of a few lengths, and cuts that padding off the results."""

import copy
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

import megaaot.torch

IGNORED = -100  # the label that a loss leaves out
_IDS, _MASK = "input_ids", "attention_mask"
_SHORTEST = (64, 128, 192, 256)

Fills = dict[str, int]  # by the name of each entry of one sequence


def _usual_lengths() -> Iterator[int]:
    """From 128 on, each is at most half as long again as the last."""
    yield from _SHORTEST
    for power in itertools.count(9):
        yield from (3 << power - 2, 1 << power)


def leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """All that lies in a batch's or a result's containers, by name."""
    if isinstance(value, Mapping | list | tuple):
        for key, one in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves(f"{name}.{key}", one)
    else:
        yield name, value


def _length(batch: Any, fills: Fills) -> int:
    return int(batch[next(iter(fills))].shape[1])


class Padded(NamedTuple):
    batch: Any
    # Whether its recording must be shown to ignore padding. It is in the key, so a recording that
    # wasn't shown to never serves a batch that was padded.
    needs_proof: bool


class Padding:
    """For the batches of one loader. With no `lengths` it uses the usual ones."""

    def __init__(self, model: torch.nn.Module, lengths: list[int] | None) -> None:
        configs = (vars(module).get("config") for module in model.modules())
        config = next((one for one in configs if hasattr(one, "is_encoder_decoder")), None)
        self._pad_id = max(getattr(config, "pad_token_id", None) or 0, 0)
        self._has_decoder = getattr(config, "is_encoder_decoder", False)
        self._limit = getattr(config, "max_position_embeddings", None)
        self.lengths = lengths
        self.fixed: list[int] | None = None  # the sequences' lengths, if the data has only one

    def sequences(self, batch: Any) -> list[Fills]:
        """The input's, and then a decoder's. There are none unless every entry is understood."""
        if not isinstance(batch, Mapping) or not {_IDS, _MASK} <= batch.keys():
            return []
        tensors = {name: one for name, one in batch.items() if isinstance(one, torch.Tensor)}
        wide = {name: one for name, one in tensors.items() if one.dim() > 1}
        inputs = {_IDS: self._pad_id, _MASK: 0, "token_type_ids": 0}
        outputs = {"decoder_input_ids": self._pad_id, "decoder_attention_mask": 0}
        (outputs if self._has_decoder else inputs).update(labels=IGNORED, shift_labels=IGNORED)
        # Floats are the weights of several classes for each row, and are left alone. Or they are a
        # number for each token, and then no fill is left out of the loss.
        floats = (
            wide.pop("labels") if "labels" in wide and wide["labels"].is_floating_point() else None
        )
        if _IDS not in wide or (floats is not None and floats.shape[:2] == wide[_IDS].shape):
            return []
        found = [{k: v for k, v in one.items() if k in wide} for one in (inputs, outputs)]
        shapes = [{wide[name].shape for name in fills} for fills in found]
        is_understood = wide.keys() <= {*inputs, *outputs}
        is_regular = all(len(one) <= 1 and all(len(s) == 2 for s in one) for one in shapes)
        return [fills for fills in found if fills] if is_understood and is_regular else []

    def lengths_of(self, batch: Any) -> list[int]:
        return [_length(batch, fills) for fills in self.sequences(batch)]

    def _choices(self, index: int, length: int) -> list[int]:
        if self.lengths is not None:
            return self.lengths
        if self.fixed and length <= self.fixed[index]:
            return [self.fixed[index]]
        usual = next(one for one in _usual_lengths() if one >= length)
        return [min(usual, self._limit) if self._limit and length <= self._limit else usual]

    def apply(self, batch: Any) -> Padded:
        sequences = self.sequences(batch)
        if not sequences or self.lengths == []:
            return Padded(batch, False)
        lengths = [_length(batch, fills) for fills in sequences]
        if lengths == self.fixed:
            return Padded(batch, False)
        for index, (fills, length) in enumerate(zip(sequences, lengths, strict=True)):
            choices = self._choices(index, length)
            batch = megaaot.torch.pad(
                batch, fills, lengths=choices, keep=batch.keys() - fills.keys()
            )
        return Padded(batch, True)

    def padded_as(self, batch: Any, other: Any) -> Any:
        for fills in self.sequences(batch):
            lengths, others = [_length(other, fills)], batch.keys() - fills.keys()
            batch = megaaot.torch.pad(batch, fills, lengths=lengths, keep=others)
        return batch

    def resized(self, batch: Any, rows: int, lengths: Iterable[int], is_full: bool = True) -> Any:
        """A batch to record or to check with, made by repeating this one's rows and tokens. Unless
        it is full, its first row ends with a position of padding."""
        made = copy.copy(batch)
        for name, value in batch.items():
            if isinstance(value, torch.Tensor) and value.dim():
                made[name] = value[torch.arange(rows, device=value.device) % len(value)]
        for fills, length in zip(self.sequences(batch), lengths, strict=True):
            for name, fill in fills.items():
                value = made[name]
                value = value[:, torch.arange(length, device=value.device) % value.shape[1]]
                # With nothing left out, no loss is a mean of nothing.
                made[name] = value.clamp(min=1 if name.endswith(_MASK) else 0).contiguous()
                if not is_full:
                    made[name][0, -1] = fill
        return made

    def trimmed(self, result: Any, batch: Any, padded: Any) -> Any:
        """Cuts the result's sequences back to the lengths of `batch`, in place."""
        pairs = list(zip(self.lengths_of(padded), self.lengths_of(batch), strict=True))
        return _trimmed(result, pairs) if any(long != short for long, short in pairs) else result


def _trimmed(value: Any, pairs: list[tuple[int, int]]) -> Any:
    """A sequence is the last of `pairs`, unless it lies under a name that begins with "encoder"."""
    if isinstance(value, torch.Tensor):
        long, short = pairs[-1]
        # A matrix of floats has a number for each class, and not for each token.
        is_sequence = value.dim() > 1 + value.is_floating_point() and value.shape[1] == long
        return value[:, :short].contiguous() if is_sequence else value
    if isinstance(value, dict):
        for key, one in list(value.items()):
            value[key] = _trimmed(one, pairs[:1] if str(key).startswith("encoder") else pairs)
    elif type(value) in (list, tuple) or hasattr(type(value), "_make"):
        make = getattr(type(value), "_make", type(value))  # a named tuple's, if it is one
        return make(_trimmed(one, pairs) for one in value)
    return value
