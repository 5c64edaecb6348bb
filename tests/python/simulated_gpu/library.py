"""Stands between the adapter and the C library, for the few calls that would need a GPU.

A simulated graph is stored as a note of a real bundle. The bundle's own graph is a placeholder,
which only touches the constants that the simulated one uses, so that the library stores those.
Every call that isn't named here goes straight to the library.
"""

import contextlib
import ctypes
import functools
from collections.abc import Callable
from typing import NamedTuple

from simulated_gpu import joint, memory
from simulated_gpu.capture import CUDAGraph
from simulated_gpu.graph import Graph
from simulated_gpu.stops import Parts
from simulated_gpu.verification import Recording

_GRAPH_NOTE = b"simulated graph "


@contextlib.contextmanager
def _placeholder(spare, constants, simulated):
    """A graph of the fake driver's, which writes a byte to `spare` from each constant."""
    driver, pointer = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p
    graph, stream, one = pointer(), pointer(), ctypes.c_size_t(1)
    driver.cuGraphCreate(ctypes.byref(graph), 0)
    driver.cuStreamCreate(ctypes.byref(stream), 0)
    driver.cuStreamBeginCaptureToGraph(stream, graph, None, None, None, 0)

    def signal(value):
        driver.cuMemsetD32Async(pointer(spare), value, one, stream)

    def copy(target, source, size):
        driver.cuMemcpyAsync(pointer(target), pointer(source), ctypes.c_size_t(size), stream)

    if simulated.is_joint:
        joint.capture(simulated, signal, copy, stream)
    signal(0)
    for address in constants:
        copy(spare, address, 1)
    driver.cuStreamEndCapture(stream, ctypes.byref(graph))
    try:
        yield graph
    finally:
        driver.cuStreamDestroy_v2(stream)
        driver.cuGraphDestroy(graph)


class _Mark(NamedTuple):
    make: Callable  # calls the library, given a stream
    is_collective: bool


def _mark(make, assumed=None, is_collective=False):
    if CUDAGraph.capturing:
        graph = CUDAGraph.capturing.graph
        graph.cuts.append(len(graph.nodes))
        graph.marks.append(_Mark(make, is_collective))
        graph.is_joint |= is_collective
        graph.stops += [] if is_collective else [(len(graph.nodes), assumed)]


class _Calls:
    """Each public method takes the place of the library's call of that name."""

    def __init__(self, real):
        self._real = real
        self._layouts = {}  # of each arena's state, by handle
        self._found = {}  # each graph that was looked up, by handle
        self._recording = None

    def arena_reserve(self, slot, tensors, count, size, arena):
        self._real["arena_reserve"](slot, tensors, count, size, arena)
        self._layouts[arena.value] = [tensor.layout() for tensor in tensors]

    def record_begin(self, request, arena, recording):
        self._real["record_begin"](request, arena, recording)
        if recording:
            self._recording = Recording(self._layouts[arena.value])

    def record_gradients(self, recording):
        self._real["record_gradients"](recording)
        self._recording.save(gradients=True)

    def record_tensor(self, recording, tensors, size):
        self._real["record_tensor"](recording, tensors, size)
        self._recording.tensors.append(tensors[0].layout())

    def record_constant(self, recording, address, size):
        self._real["record_constant"](recording, address, size)
        self._recording.constants[address] = ctypes.string_at(address, size)

    def record_graph(self, recording, name, handle):
        graph = CUDAGraph.by_handle[handle]
        self._recording.add_graph(name, graph)
        constants = {place.address for place in graph.used if place.address in memory.CONSTANTS}
        with _placeholder(
            self._real["scratch_alloc"](4, 0, None), sorted(constants), graph
        ) as stand_in:
            self._real["record_graph"](recording, name, stand_in)

    def mark_assumption(self, recording, output, expected, size, what, _stream):
        (tensor,) = [one for one in self._recording.tensors if one.name == output.decode()]
        make = functools.partial(
            self._real["mark_assumption"], recording, output, expected, size, what
        )
        _mark(make, (tensor.address, ctypes.string_at(expected, size)))

    def mark_pause(self, recording, what, _stream):
        _mark(functools.partial(self._real["mark_pause"], recording, what))

    def mark_collective(self, recording, collective, size, _stream):
        def make(stream):
            driver = ctypes.CDLL("libcuda.so.1")
            driver.fake_reach_heap(True)
            try:
                self._real["mark_collective"](recording, collective, size, stream)
            finally:
                driver.fake_reach_heap(False)

        make(None)
        _mark(make, is_collective=True)

    def record_redirect(self, recording, old, new):
        self._real["record_redirect"](recording, old, new)
        [*self._recording.graphs.values()][-1].redirect(old, new)

    def record_undo(self, recording, state, copy, size):
        graph = [*self._recording.graphs.values()][-1]
        graph.undo.append((state, copy, size))
        if graph.is_joint:
            self._real["record_undo"](recording, state, copy, size)

    def record_finish(self, recording, make_inputs, run_plain, user):
        """The library verifies too, with a plain step that does as little as the placeholder."""
        simulated, self._recording = self._recording, None
        for name, graph in simulated.graphs.items():
            self._real["record_note"](recording, _GRAPH_NOTE + name, graph.to_text().encode())
        simulated.verify(make_inputs, run_plain, user)
        self._real["record_finish"](recording, make_inputs, type(run_plain)(lambda *_: 0), user)

    def find_graph(self, bundle, name, handle):
        self._real["find_graph"](bundle, name, handle)
        note = self._real["bundle_note"](bundle, _GRAPH_NOTE + name)
        graph = Graph.from_text(note)
        is_joint = graph.is_joint
        self._found[handle.value] = (
            joint.Launches(graph, handle, self._real) if is_joint else Parts(graph)
        )

    def write_tensor(self, bundle, name, source, size, stream):
        """An input that is given its own address is about to be filled in place. Until then it
        holds whatever another bundle has left there."""
        self._real["write_tensor"](bundle, name, source, size, stream)
        if memory.is_scratch(source):
            memory.poison(source, size)

    def launch_part(self, handle, index, stream):
        if index == 0 and type(self._found[handle.value]) is Parts:
            self._real["launch"](handle, stream)
        self._found[handle.value].run(index)

    def pause_name(self, handle, index):
        return b"a pause" if index < len(self._found[handle.value].pauses) else None

    def check_assumptions(self, handle, stream):
        if type(self._found[handle.value]) is Parts:
            self._real["launch"](handle, stream)
        self._found[handle.value].check()

    def failed_assumption(self, handle):
        return self._found[handle.value].failed


def intercept(library):
    names = [name for name in vars(_Calls) if not name.startswith("_")]
    real = {name.removeprefix("megaaot_"): one for name, one in vars(library).items()}
    real["scratch_alloc"] = library["megaaot_scratch_alloc"]
    real["scratch_alloc"].restype = ctypes.c_void_p
    calls = _Calls(real)
    for name in names:
        setattr(library, f"megaaot_{name}", getattr(calls, name))
