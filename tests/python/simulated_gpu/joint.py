"""Launches a simulated graph that has collectives through the library itself, and the fake NCCL.

Its placeholder has the graph's real marks and stops. Between them are memsets, at each of which the
fake driver calls back to have that stretch of the graph's operators run.
"""

import ctypes
import itertools

from simulated_gpu import memory

_SIGNAL = 0x51A7_0000  # with a stretch's number, the value of its memset
_Watcher = ctypes.CFUNCTYPE(None, ctypes.c_uint)


def stretches(graph):
    """The counts of nodes at which each begins and ends."""
    return list(itertools.pairwise([0, *graph.cuts, len(graph.nodes)]))


def _first_clones(graph):
    """The copies from which a launch is undone. The library's verification must see them made."""
    for name, _, args, _, made in graph.nodes:
        if name != "aten.clone.default" or memory.is_scratch(args[0].address):
            return
        yield made[0].address, args[0].address, args[0].bytes


def capture(graph, signal, copy, stream):
    """Makes the graph's marks on the stream. `signal` queues a memset of a value, and `copy` a copy
    to an address, from an address, of a size."""
    for number, (start, end) in enumerate(stretches(graph)):
        for clone in _first_clones(graph) if start == 0 < end else ():
            copy(*clone)
        if start < end:
            signal(_SIGNAL + number)
        if number < len(graph.marks):
            graph.marks[number].make(stream)


def replay(graph):
    """With a stand-in for each collective."""
    for (start, end), mark in itertools.zip_longest(stretches(graph), graph.marks):
        if start < end:
            graph.run(start, end)
        if mark and mark.is_collective:
            mark.make(None)


class Launches:
    """It has the members of `stops.Parts`."""

    def __init__(self, graph, handle, real):
        self._graph, self._handle, self._real = graph, handle, real
        self.pauses = [number for number, (_, assumed) in enumerate(graph.stops) if not assumed]
        self._driver = ctypes.CDLL("libcuda.so.1")
        self._errors = []

    @property
    def failed(self):
        return self._real["failed_assumption"](self._handle)

    def _on_memset(self, value):
        if value & ~0xFFFF == _SIGNAL:
            start, end = stretches(self._graph)[value - _SIGNAL]
            try:
                self._graph.run(start, end)
            except Exception as error:
                self._errors.append(error)

    def _call(self, name, *arguments):
        watcher = _Watcher(self._on_memset)
        self._driver.fake_watch_memsets(watcher)
        try:
            self._real[name](self._handle, *arguments, None)
        finally:
            has_failed = self._driver.cuCtxSynchronize()
            self._driver.fake_watch_memsets(None)
        assert not self._errors, self._errors
        if has_failed:
            raise RuntimeError("CUDA error: device-side assert triggered")

    def run(self, index):
        self._call("launch_part", index)

    def check(self):
        self._call("check_assumptions")
