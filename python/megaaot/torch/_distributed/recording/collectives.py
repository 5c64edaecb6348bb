"""Puts a mark where a step calls torch.distributed, or refuses the call.

Outside a capture the library runs a local stand-in in the mark's place, so no peer is needed.
"""

import contextlib
import ctypes
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch

from megaaot._errors import UsageError
from megaaot._native import declarations as c
from megaaot._native.library import CCollective, library
from megaaot.torch import _compat, _groups, _tensors
from megaaot.torch._compat import collectives, ranks
from megaaot.torch._compat.collectives import Collective, Work
from megaaot.torch._distributed.peers import Peers
from megaaot.torch._distributed.recording import operations
from megaaot.torch._distributed.recording.operations import Mark, Message

Counts = Callable[[], set[int]]  # gives the numbers that the call has read from the GPU
# What a rank does in one of these depends on its place in the group.
_BY_PLACE = ("reduce", "gather", "scatter", "send", "receive")


class Reads(Protocol):
    """The part of a read list that names groups, by their axes."""

    groups: set[str]
    places: set[str]


@contextlib.contextmanager
def refusing_collectives(cure: str) -> Iterator[None]:
    """Refuses every collective meanwhile. On one rank it would vanish from the graph."""

    def refuse(_: Collective) -> None:
        raise UsageError(cure)

    with collectives.intercepting(refuse) if ranks.world() else contextlib.nullcontext():
        yield


def _refuse_pipelines() -> None:
    modules = (f.f_globals.get("__name__") for f, _ in traceback.walk_stack(sys._getframe()))
    if any(str(name).startswith("torch.distributed.pipelining") for name in modules):
        raise UsageError(
            "the step runs a pipeline schedule, whose stages make different collectives, and that "
            "can't be recorded; run the schedule plainly, and record its layers as blocks"
        )


class _Flight:
    """Collectives that run beside the step. Their tensors are kept until the step has waited."""

    def __init__(self, stream: Any) -> None:
        self.stream, self.event = stream, None
        self.kept: list[Any] = []

    def land(self) -> None:
        if self.event is not None:
            torch.cuda.current_stream().wait_event(self.event)
        self.kept = []


class _Lane:
    """One process group, as the library is told of it."""

    def __init__(self, group: Any, axes: _groups.Axes, number: int) -> None:
        self.size, self.axes = group.size(), _groups.to_text(axes)
        self.stream = torch.cuda.Stream()  # for what runs beside the step
        self.pointer = None
        if number or axes != _groups.whole_job():
            numbers = [(ctypes.c_int * len(axes))(*one) for one in zip(*axes, strict=True)]
            name = f"ranks_{self.axes}_{number}".encode()
            self.pointer = ctypes.pointer(
                c.megaaot_group(name, _groups.job_size(), len(axes), *numbers)
            )


class Collectives:
    """One recording's. `call` goes around each call of the step."""

    def __init__(
        self, recording: ctypes.c_void_p, peers: Peers, reads: Reads, counts_read: Counts
    ) -> None:
        self._recording, self._peers, self._reads = recording, peers, reads
        self._counts_read = counts_read
        self._lanes: dict[Any, _Lane] = {}
        self.has_marks = False  # in the last call
        self.written: set[int | None] = set()  # the storages that its collectives have written
        self._flights: list[_Flight] = []
        self._works: list[Work] = []
        # Sends and receives start together, so they are held until the step does something else.
        self._held: tuple[_Lane, _Flight, list[Message]] | None = None

    @contextlib.contextmanager
    def call(self) -> Iterator[None]:
        if not ranks.world():
            yield
            return
        self.has_marks, self._flights, self._works, self._held = False, [], [], None
        self.written.clear()
        with (
            collectives.intercepting(self.start),
            collectives.replacing_coalescing(lambda: self._work(self._flights[:])),
        ):
            try:
                yield
                self._send_held()
                for flight in self._flights:
                    flight.land()
            finally:
                # A later wait, as for a result, has nothing left to wait for.
                for flight in self._flights:
                    left, flight.event, flight.kept = flight.kept[:1], None, []
                    for tensor in _tensors.operands([one.outputs for one in left]):
                        ranks.forget_work(tensor)

    def _lane(self, group: Any) -> _Lane:
        if group not in self._lanes:
            axes = _groups.axes_of(group)
            if axes is None:
                raise UsageError(
                    "the step has a collective on a group that isn't one row of a mesh of all the "
                    "ranks, so a recording can't name it; take groups from init_device_mesh"
                )
            twins = [one for one in self._lanes.values() if one.axes == _groups.to_text(axes)]
            self._lanes[group] = _Lane(group, axes, len(twins))
        return self._lanes[group]

    def _work(self, flights: list[_Flight], result: Any = None) -> Work:
        def finish() -> None:
            if self._held and self._held[1] in flights:
                self._send_held()
            for flight in flights:
                flight.land()

        self._works.append(Work(finish, result))
        return self._works[-1]

    def _mark(self, lane: _Lane, mark: Mark) -> None:
        described = operations.describe(mark)
        described.group, described.ranks = lane.pointer, 0 if lane.pointer else lane.size
        stream = torch.cuda.current_stream().cuda_stream
        size = ctypes.sizeof(CCollective)
        library().megaaot_mark_collective(self._recording, described, size, stream)
        self.has_marks = True

    def _send_held(self) -> None:
        if self._held:
            (lane, flight, messages), self._held = self._held, None
            with torch.cuda.stream(lane.stream):
                self._mark(lane, Mark("send_receive", messages=messages))
            flight.event = lane.stream.record_event()

    def _hold(self, lane: _Lane, one: Collective) -> _Flight:
        if self._held and self._held[0] is not lane:
            self._send_held()
        if not self._held:
            self._flights.append(_Flight(lane.stream))
            self._held = lane, self._flights[-1], []
        _, flight, messages = self._held
        lane.stream.wait_stream(torch.cuda.current_stream())
        messages += [Message(one.name == "send", one.peer, tensor) for tensor in one.outputs]
        flight.kept.append(one)
        return flight

    def start(self, one: Collective, contents: str = "") -> Work:
        """`contents` names what it holds, on which the ranks must then agree."""
        _refuse_pipelines()
        self._peers.is_joint |= one.group.size() > 1
        axes = _groups.to_text(_groups.axes_of(one.group) or ())
        self._reads.groups.add(axes)
        if one.name in _BY_PLACE:
            self._reads.places.add(axes)
        operations.check(one, self._counts_read())
        outputs = _tensors.operands(one.outputs)
        self.written.update(map(_tensors.storage_of, () if one.name == "send" else outputs))
        references = list(map(weakref.ref, outputs))

        def result() -> list[Any]:
            return list(map(_compat.revived, references))

        if one.group.size() == 1:
            operations.run_alone(one)
            return self._work([], result)
        lane = self._lane(one.group)
        if one.name in ("send", "receive"):
            return self._work([self._hold(lane, one)], result)
        self._send_held()
        with torch.no_grad():
            marks, conclude = operations.plan(one)
            stream = lane.stream if one.is_async else torch.cuda.current_stream()
            if one.is_async:
                stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                for mark in marks:
                    self._mark(lane, mark._replace(contents=contents))
                conclude()
        if not one.is_async:
            return self._work([], result)
        flight = _Flight(stream)
        flight.event, flight.kept = stream.record_event(), [one, marks]
        self._flights.append(flight)
        return self._work([flight], result)
