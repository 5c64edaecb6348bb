"""Gathers a recording's gradients into buckets, and marks where each is ready to be averaged."""

import collections
import ctypes
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from megaaot._errors import UsageError
from megaaot._native.library import CCollective, CGradient, library
from megaaot.torch import _compat, _tensors
from megaaot.torch._distributed.backward import Follower
from megaaot.torch._state import gradients

# So that kernels treat a gradient in a bucket as they would one in memory of its own.
_ALIGNMENT = 256


@dataclass
class Bucket:
    dtype: torch.dtype
    size: int = 0  # in elements, as the offsets are
    offsets: dict[str, int] = field(default_factory=dict)


def pack(parameters: gradients.Parameters, order: list[str]) -> list[Bucket]:
    """Packs gradients in the order in which they are ready. One that is ready twice, as under
    reentrant checkpointing, counts the last time."""
    names = list(dict.fromkeys(reversed(order)))[::-1]
    likes = [gradients.like(parameters[name]) for name in names]
    for name, like in zip(names, likes, strict=True):
        _tensors.check_plain(f"the gradient of {name}", like)
    packed = (CGradient * len(names))()
    for one, like in zip(packed, likes, strict=True):
        one.type, one.bytes = _tensors.type_name(like.dtype).encode(), like.nbytes
    library().megaaot_pack_buckets(packed, len(names), ctypes.sizeof(CGradient), 0, _ALIGNMENT, 0)
    buckets: dict[int, Bucket] = {}
    for name, one, like in zip(names, packed, likes, strict=True):
        bucket = buckets.setdefault(one.bucket, Bucket(like.dtype))
        bucket.offsets[name] = one.offset // like.itemsize
        bucket.size = bucket.offsets[name] + like.numel()
    return [buckets[index] for index in sorted(buckets)]


class Marker(Protocol):
    def ready(self, operation: str, memory: torch.Tensor, contents: str) -> None:
        """Starts a collective in place, beside the stream's later work."""

    def join(self) -> None:
        """Has the stream wait for all that were started."""


class Marks:
    """Says where a capture's collectives belong. Outside a capture it does nothing."""

    def __init__(self, recording: ctypes.c_void_p) -> None:
        self._recording = recording

    def ready(self, operation: str, memory: torch.Tensor, contents: str) -> None:
        kind = _tensors.type_name(memory.dtype.to_real()).encode()
        text = contents.encode()
        mark = CCollective(operation.encode(), kind, memory.data_ptr(), memory.nbytes, None, text)
        stream = torch.cuda.current_stream().cuda_stream
        library().megaaot_mark_ready(self._recording, mark, ctypes.sizeof(mark), stream)

    def join(self) -> None:
        library().megaaot_mark_join(self._recording, torch.cuda.current_stream().cuda_stream)


class _Filling:
    """One bucket in one pass."""

    def __init__(self, bucket: Bucket) -> None:
        self.bucket, self.missing = bucket, set(bucket.offsets)
        self.memory: torch.Tensor | None = None
        self.streams: set[torch.cuda.Stream] = set()

    def take(self, name: str, gradient: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        _tensors.check_plain(f"the gradient of {name}", gradient)
        if self.memory is None:
            self.memory = gradient.new_empty(self.bucket.size)
        place = self.memory.narrow(0, self.bucket.offsets[name], like.numel())
        self.missing.remove(name)
        self.streams.add(torch.cuda.current_stream())
        return _tensors.apart(place, like).copy_(gradient)

    def launch(self, marks: Marker) -> None:
        assert self.memory is not None
        for stream in self.streams - {torch.cuda.current_stream()}:
            torch.cuda.current_stream().wait_stream(stream)
        marks.ready("average", self.memory, " ".join(self.bucket.offsets))


class Reducer(Follower):
    """Fills the buckets of the passes that another Follower has seen, and marks them in order."""

    def __init__(self, seen: Follower, marks: Marker) -> None:
        super().__init__(seen.parameters, seen.is_syncing)
        self._expected, self._marks = seen.passes, marks
        self._remaining: collections.Counter[str] = collections.Counter()
        self._fillings: list[_Filling] = []
        self._launched = 0
        self._found: gradients.Names = frozenset()
        self._averages: dict[str, torch.Tensor] = {}

    def begin(self, roots: Any) -> None:
        super().begin(roots)
        index = len(self.passes)
        carried, order = (self._expected[index:] or [None])[0] or ([], [])
        self._remaining = collections.Counter(carried + order)
        self._fillings = list(map(_Filling, pack(self.parameters, carried + order)))
        self._launched, self._found = 0, gradients.held(self.parameters)
        for name in carried:
            self._arrive(name)

    def ready(self, name: str) -> None:
        super().ready(name)
        self._arrive(name)

    @torch.no_grad()
    def _arrive(self, name: str) -> None:
        self._remaining[name] -= 1
        parameter = self.parameters[name]
        if self._remaining[name] or parameter.grad is None:
            return
        filling = next(one for one in self._fillings if name in one.missing)
        average = filling.take(name, parameter.grad, gradients.like(parameter))
        # A gradient that was there before keeps its memory, which others may refer to.
        if name in self._found:
            self._averages[name] = average
        else:
            parameter.grad = average
        while self._launched < len(self._fillings) and not self._fillings[self._launched].missing:
            self._fillings[self._launched].launch(self._marks)
            self._launched += 1

    @torch.no_grad()
    def end(self) -> None:
        super().end()
        if self.passes != self._expected[: len(self.passes)]:
            raise UsageError(
                "the step's backward passes differ from one call to the next, and its buckets "
                "can't; make it use the same parameters every time"
            )
        if self._launched < len(self._fillings):
            raise UsageError(
                "a hook takes a gradient away during the backward pass, before the ranks can "
                "average it; apply gradients after the pass"
            )
        if self._fillings:
            self._marks.join()
        if self._averages:
            kept: list[Any] = [self.parameters[name].grad for name in self._averages]
            _compat.foreach_copy_(kept, list(self._averages.values()))
        self._fillings, self._averages = [], {}


@torch.no_grad()
def broadcast(buffers: dict[str, torch.Tensor], marks: Marks) -> None:
    """In a capture, gives every rank the values that rank 0 has."""
    flats = []
    for dtype in dict.fromkeys(buffer.dtype for buffer in buffers.values()):
        alike = {name: buffer for name, buffer in buffers.items() if buffer.dtype == dtype}
        flat = torch.cat([buffer.flatten() for buffer in alike.values()])
        marks.ready("broadcast", flat.view(torch.uint8), " ".join(alike))
        flats.append((list(alike.values()), flat))
    marks.join()
    for kept, flat in flats:
        parts = flat.split([buffer.numel() for buffer in kept])
        _compat.foreach_copy_(kept, [p.view(b.shape) for p, b in zip(parts, kept, strict=True)])
