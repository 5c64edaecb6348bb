"""Runs the benchmarks' PyTorch side on the CPU, and their steps' bundles on the fake driver."""

import ctypes
import types

import megaaot.torch
import torch
from megaaot import MissError
from megaaot._native import handles, library
from megaaot.torch._bench import bench, observe
from megaaot.torch._calls.call import Call

GPU = types.SimpleNamespace(name="Fake sm_90", multi_processor_count=132, total_memory=80 << 30)


class Torch:
    """PyTorch, with a GPU that is the CPU."""

    cuda = types.SimpleNamespace(
        is_available=lambda: True,
        current_device=lambda: 0,
        synchronize=lambda *_: None,
        empty_cache=lambda: None,
        get_rng_state=lambda _: None,
        set_rng_state=lambda *_: None,
        mem_get_info=lambda _: (79 << 30, 80 << 30),
        get_device_properties=lambda _: GPU,
    )

    def device(self, *_):
        return torch.device("cpu")

    def __getattr__(self, name):
        return getattr(torch, name)


class CopyingStep(megaaot.torch.Step):
    """It really records and loads, but its graph only copies the weight `w` to the output."""

    dims = None

    def tensors(self):
        return {"w": torch.ones(4)}

    def __call__(self, *args):
        call = Call(self._names, args, {})
        if call.dims() != self.dims:
            self.dims, self.bundle, self.arena = call.dims(), None, None
            self.load(call)
        lib = library.library()
        for name, tensor in self.given.items():
            lib.megaaot_write_tensor(
                self.bundle.pointer, name.encode(), tensor.data_ptr(), tensor.nbytes, None
            )
        lib.megaaot_launch(self.bundle.graph("step"), None)

    def load(self, call):
        self.cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
        self.cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
        self.cuda.cuCtxSetCurrent(context)
        self.arena = handles.Arena([library.Layout("w", "parameter", "f32", (4,), (1,))], None)
        while self.arena.move(1 << 20):
            pass
        self.given = call.tensors | self.tensors()
        request = handles.Request(self._name, b"source", self.arena, call.dims(), {})
        try:
            self.bundle = handles.Bundle(request)
        except MissError:
            self.record(request, call)
            self.bundle = handles.Bundle(request)
        self._key = self.bundle.key

    def record(self, request, call):
        lib, cuda, word = library.library(), self.cuda, ctypes.c_uint64
        recording, graph, stream = (ctypes.c_void_p() for _ in range(3))
        lib.megaaot_record_begin(request.pointer, self.arena.pointer, recording)
        layouts = [library.Layout("output", "output", "f32", (4,), (1,))]
        for name, tensor in call.tensors.items():
            layouts.append(library.Layout(name, "input", "i64", tensor.shape, tensor.stride()))
        tensors = library.c_tensors(layouts)
        for tensor in tensors:
            lib.megaaot_record_tensor(recording, tensor, ctypes.sizeof(tensor))

        def copy(on=None):
            weight = self.arena.layouts[0].address
            return cuda.cuMemcpyAsync(word(tensors[0].data), word(weight), word(16), on)

        cuda.cuGraphCreate(ctypes.byref(graph), 0)
        cuda.cuStreamCreate(ctypes.byref(stream), 0)
        cuda.cuStreamBeginCaptureToGraph(stream, graph, None, None, word(0), 0)
        copy(stream)
        cuda.cuStreamEndCapture(stream, ctypes.byref(graph))
        lib.megaaot_record_graph(recording, b"step", graph)

        def make_inputs(trial, _):
            return cuda.cuMemsetD8Async(word(tensors[1].data), trial[0].round, word(8), None)

        calls = library.CallFunction(make_inputs), library.CallFunction(lambda *_: copy())
        lib.megaaot_record_finish(recording, *calls, None)
        lib.megaaot_record_free(recording)


def step(function, *, name, state):
    return CopyingStep(function, name, state, {}, "record", None, False)


def install():
    bench.torch = observe.torch = Torch()
    megaaot.torch.step = step
