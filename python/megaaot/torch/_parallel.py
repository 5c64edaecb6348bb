"""What a data-parallel step does besides its graphs: all that DDP does on the host."""

import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from megaaot._errors import UsageError
from megaaot._handles import Communicator
from megaaot.torch import _buckets, _gradients, _sharing, _tensors

_BROADCAST_BYTES = 250 << 20


@dataclass
class _Ledger:
    """What the steps of one model have to know of each other's calls."""

    # DDP broadcasts buffers before a forward pass only if the last one had its gradients averaged.
    are_buffers_due: bool = True
    unaveraged: frozenset[int] = frozenset()  # the ids of parameters


_ledgers: "weakref.WeakKeyDictionary[Any, _Ledger]" = weakref.WeakKeyDictionary()
_communicator: Communicator | None = None


def _rank_count(device: torch.device) -> int:
    if not dist.is_initialized() and os.environ.get("WORLD_SIZE", "1") != "1":
        with torch.cuda.device(device):
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    return dist.get_world_size() if dist.is_initialized() else 1


def _connect(device: torch.device, size: int) -> Communicator:
    """The graphs get a communicator of their own, which can be aborted with no harm to others."""
    global _communicator
    if _communicator is not None and _communicator.size == size:
        return _communicator
    rank = dist.get_rank() if size > 1 else 0
    with torch.cuda.device(device):
        torch.cuda.synchronize()
        identity = (
            Communicator.make_id() if rank == 0 and size > 1 else bytes(Communicator.ID_BYTES)
        )
        if size > 1:
            sent = torch.tensor(list(identity), dtype=torch.uint8, device=device)
            dist.broadcast(sent, 0)
            identity = bytes(sent.tolist())
        _communicator = Communicator(identity, rank, size)
    return _communicator


class _Guard:
    """Fails a model's `state_dict` once a peer is lost. Reading its tensors would fail too, but
    only after `torch.save` had emptied the last checkpoint's file, and without the cause."""

    def __call__(self, *_: Any) -> None:
        if _communicator is not None:
            try:
                torch.cuda.synchronize()
            finally:
                _communicator.check()

    def __reduce__(self) -> Any:
        """A model that is saved whole must load without megaaot, so this becomes an idle call."""
        return functools.partial, (slice,)


_GUARD = _Guard()


def _broadcast(tensors: list[torch.Tensor]) -> None:
    if tensors:
        detached = [tensor.detach() for tensor in tensors]
        dist._broadcast_coalesced(dist.group.WORLD, detached, _BROADCAST_BYTES, 0)  # type: ignore[attr-defined,arg-type]


@torch.no_grad()
def _average(parameters: Iterable[torch.Tensor]) -> None:
    gradients = [one.grad for one in parameters if one.grad is not None]
    for gradient in gradients:
        gradient /= dist.get_world_size()
    for work in [dist.all_reduce(gradient, async_op=True) for gradient in gradients]:
        work.wait()


class _Averager(_buckets.Follower):
    """For a step that isn't a graph. Nothing overlaps."""

    def end(self) -> None:
        super().end()
        carried, order = self.passes[-1] or ([], [])
        _average(self.parameters[name] for name in sorted({*carried, *order}))


class Parallel:
    """Making one is collective, and gives every rank the weights and buffers of rank 0."""

    def __init__(self, objects: _sharing.Objects, is_disabled: bool) -> None:
        self.is_syncing = True
        self._objects = objects
        self._modules = [one for one in objects.values() if isinstance(one, torch.nn.Module)]
        owners = [one for one in objects.values() if not isinstance(one, torch.Tensor)]
        self._ledgers = [_ledgers.setdefault(one, _Ledger()) for one in owners] or [_Ledger()]
        weights = list(self._weights().values())
        if not weights:
            raise UsageError("a data-parallel step needs the model in its `state`")
        if not is_disabled and not all(map(_tensors.on_gpu, weights)):
            raise UsageError("move the model to the GPU before making a data-parallel step")
        self.size = _rank_count(weights[0].device)
        if self.size > 1:
            _broadcast([*weights, *self.buffers().values()])
        self.communicator = None if is_disabled else _connect(weights[0].device, self.size)
        for one in objects.values() if self.size > 1 and not is_disabled else ():
            if (
                isinstance(one, torch.nn.Module)
                and _GUARD not in one._state_dict_pre_hooks.values()
            ):
                one._state_dict_pre_hooks[id(_GUARD)] = _GUARD

    def check(self) -> None:
        """Raises the cause if a peer is lost. PyTorch would only report a device-side assert."""
        if self.communicator is not None and self.size > 1:
            self.communicator.check()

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
        """By their names in their modules."""
        device = next(iter(self._weights().values())).device
        named = {
            buffer: f"{index}.{name}"
            for index, module in enumerate(self._modules)
            for name, buffer in module.named_buffers()
            if buffer.device == device and buffer.numel()
        }
        return {name.replace("_orig_mod.", ""): buffer for buffer, name in named.items()}

    @contextlib.contextmanager
    def syncing(self, is_syncing: bool) -> Iterator[None]:
        before, self.is_syncing = self.is_syncing, is_syncing
        try:
            yield
        finally:
            self.is_syncing = before

    def are_buffers_due(self) -> bool:
        return self.size > 1 and any(ledger.are_buffers_due for ledger in self._ledgers)

    def note_forward(self, has_synced: bool) -> None:
        for ledger in self._ledgers:
            ledger.are_buffers_due = has_synced

    def _unaveraged(self) -> frozenset[int]:
        return frozenset().union(*(ledger.unaveraged for ledger in self._ledgers))

    def note_gradients(self, averaged: frozenset[int], unaveraged: frozenset[int]) -> None:
        for ledger in self._ledgers:
            ledger.unaveraged = ledger.unaveraged - averaged | unaveraged

    def average_rest(self, own: frozenset[int]) -> None:
        """Before a step that averages its `own` gradients: those that no_sync left of others."""
        rest = self._unaveraged() - own
        if rest and self.is_syncing and self.size > 1:
            _average(one for one in self._weights().values() if id(one) in rest)
            self.note_gradients(rest, frozenset())

    def run_plainly(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self.size == 1:
            return function(*args, **kwargs)
        trainable = {name: one for name, one in self._weights().items() if one.requires_grad}
        # A step that takes no inputs and finds gradients is taken to be there to apply them.
        has_forward = bool(args or kwargs) or not _gradients.held(trainable)
        if has_forward and self.are_buffers_due():
            _broadcast(list(self.buffers().values()))
        if not has_forward:
            self.average_rest(frozenset())
        averager, before = _Averager(trainable, lambda: self.is_syncing), self._unaveraged()
        averager.waiting = {name for name, one in trainable.items() if id(one) in before}
        with averager.following():
            result = function(*args, **kwargs)
        after = frozenset(id(trainable[name]) for name in averager.waiting)
        self.note_gradients(frozenset(map(id, trainable.values())), after)
        if has_forward or averager.passes:
            self.note_forward(averager.has_synced_last())
        return result


_COLLECTIVE_CURE = (
    "a recording can't hold PyTorch's collectives, which belong to one live job; make the step "
    "with data_parallel=True in place of DDP, and make other collectives between steps"
)
_COLLECTIVES = (
    "all",
    "_all",
    "reduce",
    "_reduce",
    "broadcast",
    "gather",
    "scatter",
    "send",
    "recv",
)


def _sequence_numbers() -> list[int]:
    numbers = []
    for group in dist.distributed_c10d._world.pg_map:
        with contextlib.suppress(RuntimeError):
            numbers.append(group._get_sequence_number_for_group())  # type: ignore[attr-defined]
    return numbers


@contextlib.contextmanager
def refusing_collectives(cure: str = _COLLECTIVE_CURE) -> Iterator[None]:
    """On one rank they would vanish from the graph, and on several the others may not be there.

    Those made from Python are stopped before they start, and the rest are noticed afterwards.
    """
    if not dist.is_available() or not dist.is_initialized():
        yield
        return

    def refuse(*_: Any, **__: Any) -> None:
        raise UsageError(cure)

    before = _sequence_numbers()
    with contextlib.ExitStack() as undo:
        for name, method in list(vars(dist.ProcessGroup).items()):
            if name.startswith((*_COLLECTIVES, "barrier")):
                undo.callback(setattr, dist.ProcessGroup, name, method)
                setattr(dist.ProcessGroup, name, refuse)
        yield
    if _sequence_numbers() != before:
        refuse()
