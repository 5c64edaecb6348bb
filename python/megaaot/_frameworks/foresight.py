"""Finds one batch of each kind that a loader can give, whatever its seed.

A batch's kind is its shapes once it is padded, and whether each of its masks is full, since a model
chooses its attention kernel by that. The loader itself is never iterated, which would use up a
stream or advance a sampler. Its dataset and its collator are given to another.
"""

import collections
import copy
import itertools
import warnings
from collections.abc import Hashable, Iterable, Iterator, Sized
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from megaaot import UsageError
from megaaot._frameworks.text import IGNORED, Padding, leaves
from megaaot._frameworks.untouched import holds_iterator, leaving_untouched

_SAMPLED = 16  # examples, to tell whether they all have one shape
_LONG_SCAN = 100_000
_VALUES_MAX = 3  # a step refuses an argument that takes more values than this in quick succession
_CONSTANTS = (str, bytes, int, float)


def _tensors_in(batch: Any) -> Iterator[tuple[str, torch.Tensor]]:
    return ((name, one) for name, one in leaves("", batch) if isinstance(one, torch.Tensor))


def _shapes(batch: Any) -> tuple[tuple[str, torch.Size], ...]:
    return tuple((name, one.shape) for name, one in _tensors_in(batch))


def _changing_constants(batches: list[Any]) -> set[str]:
    """The names of the strings and numbers that have too many values among these."""
    found = {pair for one in batches for pair in leaves("", one) if type(pair[1]) in _CONSTANTS}
    counts = collections.Counter(name for name, _ in found)
    return {name for name, count in counts.items() if count > _VALUES_MAX}


def _is_as_long_as_its_rows(batch: Any, rows: list[Any], singles: list[Any]) -> bool:
    """Whether its tensors have a row for each example, with the sizes of the largest. `rows` are
    its own examples and `singles` are all that were sampled, each as a batch of one."""
    whole, shapes = dict(_shapes(batch)), [dict(_shapes(one)) for one in rows]
    firsts = {tuple((name, shape[:1]) for name, shape in _shapes(one)) for one in singles}
    if len(firsts) > 1 or shapes[0].keys() != whole.keys():
        return False
    sizes = {name: zip(*(one[name][1:] for one in shapes), strict=False) for name in whole}
    return all(shape[1:] == tuple(map(max, sizes[name])) for name, shape in whole.items())


def _labelled(batch: Any) -> int:
    labels = (one for name, one in _tensors_in(batch) if name.endswith("labels"))
    return sum(int((one != IGNORED).sum()) for one in labels)


def _refuse_if_changed(first: Any, again: Any) -> None:
    """Compares two readings of some batches. If they differ, the first advanced something that
    wasn't put back, such as a generator in an extension, and the job would get other data."""
    before, after = dict(_tensors_in(first)), dict(_tensors_in(again))
    try:
        torch.testing.assert_close(after, before, rtol=0, atol=0, equal_nan=True)
    except AssertionError:
        raise UsageError(
            "reading a batch ahead changed what the dataset or its collator gives next, in a way "
            "that can't be put back; give the loader a worker, with num_workers=1 or Trainer's "
            "dataloader_num_workers=1"
        ) from None


def can_be_sampled(loader: Any) -> bool:
    """Whether it batches a dataset whose examples can be had by number."""
    dataset, sampler = getattr(loader, "dataset", None), getattr(loader, "batch_sampler", None)
    is_indexed = isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset)
    # A loader with an `__iter__` of its own may give other batches than its collator does.
    author = getattr(getattr(type(loader), "__iter__", None), "__module__", "")
    is_plain = author.startswith(("torch.", "accelerate."))
    if not (is_indexed and is_plain and isinstance(sampler, Sized) and len(sampler) > 0):
        return False
    return bool(loader.num_workers) or not holds_iterator(dataset, loader.collate_fn)


def rows_of(loader: Any) -> list[int]:
    """The numbers of rows that its batches have."""
    sampler = loader.batch_sampler
    # accelerate's wrapper fills up the last batches of all ranks, unless told not to.
    if getattr(sampler, "even_batches", False) and getattr(sampler, "batch_size", None):
        return [sampler.batch_size // (sampler.num_processes if sampler.split_batches else 1)]
    if type(sampler) is BatchSampler and isinstance(sampler.sampler, Sized):
        whole, rest = divmod(len(sampler.sampler), sampler.batch_size)
        return [sampler.batch_size] * bool(whole) + [rest] * bool(rest and not sampler.drop_last)
    own = copy.deepcopy(sampler, {id(loader.dataset): loader.dataset})
    return sorted(set(map(len, own)), reverse=True)


class Source:
    """One loader, with the `padding` of its batches."""

    def __init__(self, loader: Any, model: torch.nn.Module, lengths: list[int] | None) -> None:
        self._loader, self._device = loader, next(model.parameters()).device
        self.padding = Padding(model, lengths)
        self.usual: list[Any] = []  # one batch like most of its own, if it can be sampled
        self._changing: set[str] = set()
        if not can_be_sampled(loader):
            return
        count = len(loader.dataset)
        sample = sorted({count * place // _SAMPLED for place in range(_SAMPLED)})
        with leaving_untouched(self._device):
            self._rows = rows_of(loader)
        usual = [*itertools.islice(itertools.cycle(sample), self._rows[0])]
        batch, *singles = self._read([usual, *([index] for index in sample)])
        self.usual, self._is_text = [batch], bool(self.padding.sequences(batch))
        self._varies = len(set(map(_shapes, singles))) > 1
        self._changing = _changing_constants(singles)
        self._is_stacked = _is_as_long_as_its_rows(batch, singles[: len(usual)], singles)
        if self._is_text and not self._varies and lengths is None:
            self.padding.fixed = self.padding.lengths_of(batch)

    def refuse_changing_constants(self, batch: Any) -> None:
        """Refuses a batch that holds a string or a number which differs between examples. It is
        checked as the step gets it, since a hook may have dropped such values by then."""
        for name, value in leaves("", batch) if self._changing else ():
            if name in self._changing and type(value) in _CONSTANTS:
                raise UsageError(
                    f"batch{name} is a {type(value).__name__} that differs from one example to the "
                    "next, and each value would need a recording of its own; have the dataset or "
                    "the collator drop it, or make it a tensor, such as the example's index"
                )

    def _collate(self, batches: Iterable[list[int]], is_long: bool = False) -> Iterator[Any]:
        """Reads in workers if the loader does. A dataset may open a file at its first use, and the
        job's workers must not inherit that."""
        loader = self._loader
        workers = loader.num_workers if is_long else min(loader.num_workers, 1)
        with leaving_untouched(self._device, loader.dataset, loader.collate_fn):
            yield from DataLoader(
                loader.dataset,
                batch_sampler=batches,
                collate_fn=loader.collate_fn,
                num_workers=workers,
                worker_init_fn=loader.worker_init_fn,
                multiprocessing_context=loader.multiprocessing_context,
            )

    def _read(self, batches: list[list[int]]) -> list[Any]:
        """Reads them twice if that is done in this process, to see that it changes nothing."""
        found = list(self._collate(batches))
        if not self._loader.num_workers:
            _refuse_if_changed(found, list(self._collate(batches)))
        return found

    def _kind(self, batch: Any) -> Hashable:
        padded, needs_proof = self.padding.apply(batch)
        masks = (one for name, one in _tensors_in(padded) if name.endswith("attention_mask"))
        return _shapes(padded), needs_proof, tuple(bool(one.all()) for one in masks)

    def _examples(self) -> list[int]:
        """One of each kind: that with the most labels, so that its loss is a number."""
        count = len(self._loader.dataset)
        if count > _LONG_SCAN:
            warnings.warn(
                f"megaaot: reading all {count} examples, to find the shapes of their batches; for "
                "text, pass `lengths` to spare that",
                stacklevel=2,
            )
        best: dict[Hashable, tuple[int, int]] = collections.defaultdict(lambda: (-1, 0))
        for index, single in enumerate(self._collate(([n] for n in range(count)), is_long=True)):
            kind = self._kind(single)
            best[kind] = max(best[kind], (_labelled(single), index))
        return [index for _, index in best.values()]

    def _at_each_length(self, batch: Any, rows: list[int]) -> list[Any]:
        sequences = len(self.padding.sequences(batch))
        lengths = itertools.product(self.padding.lengths or (), repeat=sequences)
        kinds = itertools.product(rows, lengths, (False, True))
        return [self.padding.resized(batch, *kind) for kind in kinds]

    def like(self, seen: Any) -> list[Any]:
        """For a stream, of which only this batch is known: one like it at each length."""
        if self.usual or not self.padding.sequences(seen):
            return []
        if self.padding.lengths is None:
            raise UsageError(
                "the lengths of a stream's batches can't be known beforehand, so they can't all be "
                "recorded; name those to pad to, as in lengths=[512, 1024]"
            )
        return self._at_each_length(seen, [len(seen["input_ids"])])

    def every_kind(self) -> list[Any]:
        """As the collator gives them. There are none unless it can be sampled."""
        if not self.usual:
            return []
        if self._is_text and self.padding.lengths:
            return self._at_each_length(self.usual[0], self._rows)
        if not self._is_text and not self._varies:
            count = len(self._loader.dataset)
            shorter = [[n % count for n in range(rows)] for rows in self._rows[1:]]
            return [*self.usual, *self._read(shorter)]
        if not (self._is_text or self._is_stacked):
            raise UsageError(
                "a batch's shapes depend on all its examples, as when they are joined end to end, "
                "so they can't all be recorded; have the collator pack or pad each batch to one "
                "shape"
            )
        # A batch is as long as its longest row, so two kinds of rows make every kind of batch.
        mixes = itertools.product(self._rows, itertools.product(self._examples(), repeat=2))
        batches = self._collate([first] + [rest] * (n - 1) for n, (first, rest) in mixes)
        return list({self._kind(batch): batch for batch in batches}.values())
