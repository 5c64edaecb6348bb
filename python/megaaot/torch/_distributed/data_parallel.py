"""What a data-parallel step does besides its graphs: all that DDP does on the host."""

import contextlib
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from megaaot._errors import UsageError
from megaaot.torch import _compat, _tensors
from megaaot.torch._calls import dtensors, wrappers
from megaaot.torch._distributed.backward import Follower
from megaaot.torch._distributed.communicator import connect, guard_saving, rank_count
from megaaot.torch._state import gradients, sharing

Ids = frozenset[int]  # of parameters
_BROADCAST_BYTES = 250 << 20


@dataclass
class RankNote:
    """What a recording tells its launches about the ranks. Gradients go by parameter."""

    buckets: str  # a digest of their contents and order
    averaged: frozenset[str]
    unaveraged: frozenset[str]  # made under no_sync
    accumulates: bool  # so it has a twin, for the other side of no_sync
    is_hidden: bool  # whether one compiled function gives nearly all the gradients at once
    has_forward: bool
    has_buffers: bool
    has_synced: bool  # in its last backward pass


@dataclass
class _Ledger:
    """What the steps of one model have to know of each other's calls."""

    # DDP broadcasts buffers before a forward pass only if the last one had its gradients averaged.
    are_buffers_due: bool = True
    unaveraged: Ids = frozenset()


_ledgers: "weakref.WeakKeyDictionary[Any, _Ledger]" = weakref.WeakKeyDictionary()


def _broadcast(tensors: list[torch.Tensor]) -> None:
    if tensors:
        leaves = [leaf.detach() for one in tensors for _, leaf in wrappers.leaves("", one)]
        _compat.broadcast_coalesced(leaves, _BROADCAST_BYTES)


@torch.no_grad()
def _average(parameters: Iterable[torch.Tensor]) -> None:
    found = [one.grad for one in parameters if one.grad is not None]
    for gradient in found:
        gradient /= dist.get_world_size()
    for work in [dist.all_reduce(gradient, async_op=True) for gradient in found]:
        work.wait()


class _Averager(Follower):
    """Averages the gradients after each pass of a step that runs plainly. Nothing overlaps."""

    def end(self) -> None:
        super().end()
        carried, order = self.passes[-1] or ([], [])
        _average(self.parameters[name] for name in sorted({*carried, *order}))


class DataParallel:
    """Making one is collective, and gives every rank the weights and buffers of rank 0."""

    def __init__(self, objects: sharing.Objects, is_disabled: bool) -> None:
        self.is_syncing = True
        self._objects = objects
        self._modules = [one for one in objects.values() if isinstance(one, torch.nn.Module)]
        owners = [one for one in objects.values() if not isinstance(one, torch.Tensor)]
        self._ledgers = [_ledgers.setdefault(one, _Ledger()) for one in owners] or [_Ledger()]
        weights = list(self._weights().values())
        if not weights:
            raise UsageError("a data-parallel step needs the model in its `state`")
        inner = (one for module in self._modules for one in module.modules())
        is_wrapped = any(isinstance(one, DistributedDataParallel) for one in inner)
        if is_wrapped or any(map(dtensors.is_dtensor, weights)):
            raise UsageError(
                "the model is sharded or wrapped in DDP already; make the step without "
                "data_parallel=True"
            )
        if not is_disabled and not all(map(_tensors.on_gpu, weights)):
            raise UsageError("move the model to the GPU before making a data-parallel step")
        self.size = rank_count(weights[0].device)
        if self.size > 1:
            _broadcast([*weights, *self.buffers().values()])
        self.communicator = None if is_disabled else connect(weights[0].device, self.size)
        for module in self._modules if self.size > 1 and not is_disabled else ():
            guard_saving(module)
        self._buckets: dict[tuple[str, bool], str] = {}  # by reading, and whether it averages

    def check(self) -> None:
        """Raises the cause if a peer is lost. PyTorch would only report a device-side assert."""
        if self.communicator is not None and self.size > 1:
            self.communicator.check()

    def admit(self, step: str, ranks: RankNote, reading: str) -> None:
        """Checks that a newly loaded recording averages what its siblings for other shapes do.
        Ranks compare what they load together, but may later launch two different shapes."""
        if self._buckets.setdefault((reading, self.is_syncing), ranks.buckets) != ranks.buckets:
            raise UsageError(
                f"the step '{step}' makes other gradients, or in another order, for these "
                "arguments than for earlier ones, so two ranks could average unlike things; make "
                "a step of its own for each"
            )
        if ranks.is_hidden:
            warnings.warn(
                f"megaaot: the step '{step}' compiles its model whole, which hides the "
                "gradients until the backward pass ends, so averaging them overlaps nothing; "
                "compile each block instead",
                stacklevel=8,
            )

    def before_launch(
        self, ranks: RankNote, averaged: Ids, unaveraged: Ids, only_applies: bool
    ) -> bool:
        """Brings the ledgers up to date. Returns whether the buffers are to be broadcast first."""
        if averaged or only_applies:
            self._average_rest(averaged | unaveraged)
        self._note_gradients(averaged, unaveraged)
        if not ranks.has_forward:
            return False
        is_due = ranks.has_buffers and self._are_buffers_due()
        self._note_forward(ranks.has_synced)
        return is_due

    def _weights(self) -> dict[str, torch.Tensor]:
        found: list[torch.Tensor] = []
        for one in self._objects.values():
            if isinstance(one, torch.nn.Module):
                found += one.parameters()
            elif isinstance(one, torch.optim.Optimizer):
                found += [p for group in one.param_groups for p in group["params"]]
            elif isinstance(one, torch.Tensor) and one.requires_grad:
                found.append(one)
        return {f"{index:08}": weight for index, weight in enumerate(dict.fromkeys(found))}

    def buffers(self) -> dict[str, torch.Tensor]:
        """The buffers that are broadcast, by their names in their modules."""
        device = next(iter(self._weights().values())).device
        named = {
            buffer: name
            for index, module in enumerate(self._modules)
            for key, whole in module.named_buffers()
            for name, buffer in wrappers.leaves(f"{index}.{key}", whole)
            if buffer.device == device and buffer.numel()
        }
        wrapper = f"{_compat.COMPILED_CHILD}."
        return {name.replace(wrapper, ""): buffer for buffer, name in named.items()}

    @contextlib.contextmanager
    def syncing(self, is_syncing: bool) -> Iterator[None]:
        before, self.is_syncing = self.is_syncing, is_syncing
        try:
            yield
        finally:
            self.is_syncing = before

    def _are_buffers_due(self) -> bool:
        return self.size > 1 and any(ledger.are_buffers_due for ledger in self._ledgers)

    def _note_forward(self, has_synced: bool) -> None:
        for ledger in self._ledgers:
            ledger.are_buffers_due = has_synced

    def _unaveraged(self) -> Ids:
        return frozenset().union(*(ledger.unaveraged for ledger in self._ledgers))

    def _note_gradients(self, averaged: Ids, unaveraged: Ids) -> None:
        for ledger in self._ledgers:
            ledger.unaveraged = ledger.unaveraged - averaged | unaveraged

    def _average_rest(self, own: Ids) -> None:
        """Averages the gradients that no_sync has left, but for those that the coming step will."""
        rest = self._unaveraged() - own
        if rest and self.is_syncing and self.size > 1:
            _average(one for one in self._weights().values() if id(one) in rest)
            self._note_gradients(rest, frozenset())

    def run_plainly(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self.size == 1:
            return function(*args, **kwargs)
        trainable = {name: one for name, one in self._weights().items() if one.requires_grad}
        # A step that takes no inputs and finds gradients is taken to be there to apply them.
        has_forward = bool(args or kwargs) or not gradients.held(trainable)
        if has_forward and self._are_buffers_due():
            _broadcast(list(self.buffers().values()))
        if not has_forward:
            self._average_rest(frozenset())
        averager, before = _Averager(trainable, lambda: self.is_syncing), self._unaveraged()
        averager.waiting = {name for name, one in trainable.items() if id(one) in before}
        with averager.following():
            result = function(*args, **kwargs)
        after = frozenset(id(trainable[name]) for name in averager.waiting)
        self._note_gradients(frozenset(map(id, trainable.values())), after)
        if has_forward or averager.passes:
            self._note_forward(averager.has_synced_last())
        return result
