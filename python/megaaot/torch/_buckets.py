"""Follows a step's backward passes, and gathers their gradients into buckets to be averaged."""

import collections
import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from megaaot._errors import UsageError
from megaaot._library import CCollective, CGradient, library
from megaaot.torch import _gradients, _tensors

# So that kernels treat a gradient in a bucket as they would one in memory of its own.
_ALIGNMENT = 256


@dataclass
class Bucket:
    dtype: torch.dtype
    size: int = 0  # in elements, as the offsets are
    offsets: dict[str, int] = field(default_factory=dict)


def pack(parameters: _gradients.Parameters, order: list[str]) -> list[Bucket]:
    """A gradient that is ready twice, as under reentrant checkpointing, counts the last time."""
    names = list(dict.fromkeys(reversed(order)))[::-1]
    likes = [_gradients.like(parameters[name]) for name in names]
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


class Pass(NamedTuple):
    """What one backward pass averages: what earlier ones under no_sync left, and then its own."""

    carried: list[str]
    order: list[str]


class Follower:
    """Notes the order in which gradients become ready. `passes` has None for one under no_sync."""

    def __init__(self, parameters: _gradients.Parameters, is_syncing: Callable[[], bool]) -> None:
        self.parameters, self._is_syncing = parameters, is_syncing
        self.passes: list[Pass | None] = []
        self._order: list[str] = []
        self.waiting: set[str] = set()  # made under no_sync, and not averaged since
        self._depth = 0

    def begin(self, roots: Any) -> None:
        self._order = []

    def ready(self, name: str) -> None:
        self._order.append(name)

    def end(self) -> None:
        if not self._order or not self._is_syncing():
            self.waiting.update(self._order)
            self.passes.append(None)
            return
        waiting = (self.waiting & _gradients.held(self.parameters)).difference(self._order)
        self.passes.append(Pass(sorted(waiting), self._order))
        self.waiting.clear()

    def has_synced_last(self) -> bool:
        return bool(self.passes and self.passes[-1])

    def _run_backward(self, run: Callable[..., Any], roots: Any, *args: Any, **kwargs: Any) -> Any:
        self._depth += 1
        try:
            if self._depth == 1:
                self.begin(roots)
            result = run(roots, *args, **kwargs)
            if self._depth == 1:
                self.end()
            return result
        finally:
            self._depth -= 1

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """An engine callback would end a pass too early where one is nested in another."""
        engine = vars(torch.autograd)
        run = engine["_engine_run_backward"]
        with contextlib.ExitStack() as undo:
            for name, parameter in self.parameters.items():
                hook = functools.partial(lambda name, _: self.ready(name), name)
                undo.callback(parameter.register_post_accumulate_grad_hook(hook).remove)
            undo.callback(engine.update, _engine_run_backward=run)
            engine["_engine_run_backward"] = torch.compiler.disable(
                lambda *args, **kwargs: self._run_backward(run, *args, **kwargs)
            )
            yield


class Surveyor(Follower):
    """Also finds out whether one compiled function gives nearly all the gradients at once."""

    is_hidden = False

    def begin(self, roots: Any) -> None:
        super().begin(roots)
        waiting = [root.grad_fn for root in roots if isinstance(root, torch.Tensor)]
        seen = set()
        while waiting:
            node = waiting.pop()
            if node is None or node in seen:
                continue
            seen.add(node)
            inputs = [one for one, _ in node.next_functions]
            waiting += inputs
            if node.name() == "CompiledFunctionBackward":
                count = sum(hasattr(one, "variable") for one in inputs)
                self.is_hidden |= count > 0.9 * len(self.parameters)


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
        if self.memory is None:
            self.memory = gradient.new_empty(self.bucket.size)
        place = self.memory.narrow(0, self.bucket.offsets[name], like.numel())
        self.missing.remove(name)
        self.streams.add(torch.cuda.current_stream())
        return _tensors.apart(place, like).copy_(gradient)

    def launch(self, marks: Marks) -> None:
        assert self.memory is not None
        for stream in self.streams - {torch.cuda.current_stream()}:
            torch.cuda.current_stream().wait_stream(stream)
        marks.ready("average", self.memory, " ".join(self.bucket.offsets))


class Reducer(Follower):
    """Does to each pass what a Follower has seen that it needs. Buckets launch in their order."""

    def __init__(self, seen: Follower, marks: Marks) -> None:
        super().__init__(seen.parameters, seen._is_syncing)
        self._expected, self._marks = seen.passes, marks
        self._remaining: collections.Counter[str] = collections.Counter()
        self._fillings: list[_Filling] = []
        self._launched = 0
        self._found: _gradients.Names = frozenset()
        self._averages: dict[str, torch.Tensor] = {}

    def begin(self, roots: Any) -> None:
        super().begin(roots)
        index = len(self.passes)
        carried, order = (self._expected[index:] or [None])[0] or ([], [])
        self._remaining = collections.Counter(carried + order)
        self._fillings = list(map(_Filling, pack(self.parameters, carried + order)))
        self._launched, self._found = 0, _gradients.held(self.parameters)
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
        average = filling.take(name, parameter.grad, _gradients.like(parameter))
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
            torch._foreach_copy_(kept, list(self._averages.values()))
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
        torch._foreach_copy_(kept, [p.view(b.shape) for p, b in zip(parts, kept, strict=True)])
