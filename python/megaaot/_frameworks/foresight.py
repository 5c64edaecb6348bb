"""Finds one batch of each kind that a loader can give, whatever its seed.

A batch's kind is its shapes once it is padded, and whether each of its masks is full, since a model
chooses its attention kernel by that. The loader itself is never iterated, which would use up a
stream. Its dataset, collator and sampler are read in a forked process, so that no generator, count
or cursor of theirs moves in this one.
"""

import collections
import functools
import itertools
import pickle
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Sized
from typing import Any, TypeVar

import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from megaaot import UsageError
from megaaot._frameworks.apart import ApartError, apart, pickled
from megaaot._frameworks.on_host import HostForGpu
from megaaot._frameworks.text import IGNORED, Padding, leaves

T = TypeVar("T")
_SAMPLED = 16  # examples, to tell whether they all have one shape
_LONG_SCAN = 100_000
_VALUES_MAX = 3  # a step refuses an argument that takes more values than this in quick succession
_CONSTANTS = (str, bytes, int, float)


class _UnreadableError(UsageError):
    """The data can't be read in a forked process."""


def tensors_in(batch: Any) -> Iterator[tuple[str, torch.Tensor]]:
    return ((name, one) for name, one in leaves("", batch) if isinstance(one, torch.Tensor))


def _shapes(batch: Any) -> tuple[tuple[str, torch.Size], ...]:
    return tuple((name, one.shape) for name, one in tensors_in(batch))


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
    labels = (one for name, one in tensors_in(batch) if name.endswith("labels"))
    return sum(int((one != IGNORED).sum()) for one in labels)


def can_be_sampled(loader: Any) -> bool:
    """Whether it batches a dataset whose examples can be had by number."""
    dataset, sampler = getattr(loader, "dataset", None), getattr(loader, "batch_sampler", None)
    is_indexed = isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset)
    # A loader with an `__iter__` of its own may give other batches than its collator does.
    author = getattr(getattr(type(loader), "__iter__", None), "__module__", "")
    is_plain = author.startswith(("torch.", "accelerate."))
    return is_indexed and is_plain and isinstance(sampler, Sized)


def _row_counts(loader: Any) -> Iterable[int]:
    """Only under `_read_ahead`, since even a sampler's length may take random draws."""
    sampler = loader.batch_sampler
    # accelerate's wrapper fills up the last batches of all ranks, unless told not to.
    if getattr(sampler, "even_batches", False) and getattr(sampler, "batch_size", None):
        return [sampler.batch_size // (sampler.num_processes if sampler.split_batches else 1)]
    if type(sampler) is BatchSampler and isinstance(sampler.sampler, Sized):
        whole, rest = divmod(len(sampler.sampler), sampler.batch_size)
        return [sampler.batch_size] * bool(whole) + [rest] * bool(rest and not sampler.drop_last)
    return map(len, sampler)


def rows_of(loader: Any) -> list[int]:
    """The numbers of rows that its batches have."""
    return sorted(set(_read_ahead(lambda: _row_counts(loader))), reverse=True)


def _read_ahead(
    produce: Callable[[], Iterable[T]],
    what: str = "a loader's data can't be read ahead",
    cure: str = "have it read only local files, and fill its cache on disk beforehand",
) -> Iterator[T]:
    try:
        yield from apart(produce)
    except ApartError as error:
        raise _UnreadableError(
            f"{what} in a forked process ({error}), so not all batches can be foreseen; {cure}"
        ) from None


def count_loaders(make: Callable[[], Sized]) -> int:
    """How many loaders a hook makes. If it fails in a forked process, that is 0, with a warning."""

    def count() -> list[int]:
        with HostForGpu():
            return [len(make())]

    try:
        return next(_read_ahead(count))
    except _UnreadableError as error:
        _warn_of_stream(error)
        return 0


def _warn_of_stream(error: _UnreadableError) -> None:
    warnings.warn(f"megaaot: {error}. Until then it counts as a stream", stacklevel=4)


def _no_loader() -> None:
    pass


def getter(loader: Any) -> Callable[[], Any]:
    """Wraps a loader that exists already, to give to `Source`. For a stream it returns
    `_no_loader`, so that no process is forked to read it."""
    return (lambda: loader) if can_be_sampled(loader) else _no_loader


class Source:
    """One loader, with the `padding` of its batches. `get_loader` is called only in forked
    processes, so it may be a hook of the user's that has effects."""

    def __init__(
        self, get_loader: Callable[[], Any], model: torch.nn.Module, lengths: list[int] | None
    ) -> None:
        self._get_loader = get_loader
        self.padding = Padding(model, lengths)
        self.usual: list[Any] = []  # one batch like most of its own, if it can be sampled
        self.length: int | None = None  # in batches, if it can be sampled
        self._changing: set[str] = set()
        self._rows: list[int] = []
        self._count = 0  # of its examples
        self._unreadable: _UnreadableError | None = None
        if get_loader is _no_loader:
            return
        try:
            found = filter(None, _read_ahead(self._sample))
            self.length, self._rows, self._count = next(found, (None, [], 0))
            sampled = list(found)
        except _UnreadableError as error:
            self._give_up(error)
            return
        if not sampled:
            return
        ((batch, self._varies, self._changing, self._is_stacked),) = sampled
        self.usual, self._is_text = [batch], bool(self.padding.sequences(batch))
        if self._is_text and not self._varies and lengths is None:
            self.padding.fixed = self.padding.lengths_of(batch)

    @functools.cached_property
    def _loader(self) -> Any:
        """Only under `_read_ahead`."""
        with HostForGpu():
            return self._get_loader()

    def _give_up(self, error: _UnreadableError) -> None:
        self._unreadable, self.usual = error, []
        _warn_of_stream(error)

    def read_or_give_up(self, produce: Callable[[], Iterable[T]], what: str, cure: str) -> list[T]:
        """What `produce` yields in a forked process. If it fails there, the list is empty, and the
        loader counts as a stream."""
        try:
            return list(_read_ahead(produce, what, cure))
        except _UnreadableError as error:
            self._give_up(error)
            return []

    def _sample(self) -> Iterator[Any]:
        """Yields nothing for a stream. Otherwise it yields the loader's length, its numbers of rows
        and its number of examples. Unless it is empty, a usual batch follows, and what single
        examples show: whether their shapes vary, which constants do, and whether they are stacked.
        Between those it yields None, as a sign of life."""
        if not can_be_sampled(self._loader):
            return
        length, rows, count = len(self._loader), set(), len(self._loader.dataset)
        for number in _row_counts(self._loader) if length else ():
            rows.add(number)
            yield None
        yield length, sorted(rows, reverse=True), count
        if not rows:
            return
        sample = sorted({count * place // _SAMPLED for place in range(_SAMPLED)})
        usual = [*itertools.islice(itertools.cycle(sample), max(rows))]
        found = []
        for one in self._collate([usual, *([index] for index in sample)]):
            found.append(one)
            yield None
        batch, *singles = found
        is_stacked = _is_as_long_as_its_rows(batch, singles[: len(usual)], singles)
        yield batch, len(set(map(_shapes, singles))) > 1, _changing_constants(singles), is_stacked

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
        """Only under `_read_ahead`. It has workers if the loader does, since a dataset may need
        its `worker_init_fn` or ask which worker it is in."""
        loader = self._loader

        def by_value(rows: Any) -> bytes:
            return pickled(loader.collate_fn(rows))

        ours = DataLoader(
            loader.dataset,
            batch_sampler=batches,
            collate_fn=by_value if loader.num_workers else loader.collate_fn,
            num_workers=loader.num_workers if is_long else min(loader.num_workers, 1),
            worker_init_fn=loader.worker_init_fn,
            # Only a forked worker is held to what the copy may do.
            multiprocessing_context="fork" if loader.num_workers else None,
        )
        yield from map(pickle.loads, ours) if loader.num_workers else ours

    def _kind(self, batch: Any) -> Hashable:
        padded, needs_proof = self.padding.apply(batch)
        masks = (one for name, one in tensors_in(padded) if name.endswith("attention_mask"))
        return _shapes(padded), needs_proof, tuple(bool(one.all()) for one in masks)

    def _examples(self) -> list[int]:
        """One of each kind: that with the most labels, so that its loss is a number."""
        count = self._count
        if count > _LONG_SCAN:
            warnings.warn(
                f"megaaot: reading all {count} examples, to find the shapes of their batches; for "
                "text, pass `lengths` to spare that",
                stacklevel=2,
            )
        best: dict[Hashable, tuple[int, int]] = collections.defaultdict(lambda: (-1, 0))
        singles = self._collate(([n] for n in range(count)), is_long=True)
        found = _read_ahead(lambda: ((self._kind(one), _labelled(one)) for one in singles))
        for index, (kind, labelled) in enumerate(found):
            best[kind] = max(best[kind], (labelled, index))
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
        if self._unreadable and len(self._rows) != 1:
            raise UsageError(f"{self._unreadable}, or spare it a short last batch with drop_last")
        if not self.usual:
            return []
        if self._is_text and self.padding.lengths:
            return self._at_each_length(self.usual[0], self._rows)
        if not self._is_text and not self._varies:
            shorter = [[n % self._count for n in range(rows)] for rows in self._rows[1:]]
            return [*self.usual, *(_read_ahead(lambda: self._collate(shorter)) if shorter else ())]
        if not (self._is_text or self._is_stacked):
            raise UsageError(
                "a batch's shapes depend on all its examples, as when they are joined end to end, "
                "so they can't all be recorded; have the collator pack or pad each batch to one "
                "shape"
            )
        # A batch is as long as its longest row, so two kinds of rows make every kind of batch.
        mixes = itertools.product(self._rows, itertools.product(self._examples(), repeat=2))
        batches = self._collate([first] + [rest] * (n - 1) for n, (first, rest) in mixes)
        return list({self._kind(one): one for one in _read_ahead(lambda: batches)}.values())
