"""Adds to the simulated GPU what a data-parallel step needs to lose a peer.

Each graph gets one real collective on the fake NCCL, so the library watches and confirms its
launches. Gradients are not averaged. PyTorch's reads wait for the fake driver, and fail as it does.
"""

import contextlib
import ctypes
import functools

import simulated_gpu
import torch


def _after_waiting(driver, read):
    @functools.wraps(read)
    def waiting(*args, **kwargs):
        if error := driver.cuCtxSynchronize():
            raise RuntimeError(f"CUDA error {error}")
        return read(*args, **kwargs)

    return waiting


def install():
    simulated_gpu.install()
    from megaaot._native.library import CCollective, library

    driver, lib, pointer = ctypes.CDLL("libcuda.so.1"), library(), ctypes.c_void_p
    mark_ready, mark_join = lib.megaaot_mark_ready, lib.megaaot_mark_join
    record_graph, recordings = lib.megaaot_record_graph, []

    def note_recording(recording, *rest):
        recordings.append(recording)
        record_graph(recording, *rest)

    @contextlib.contextmanager
    def placeholder(spare, *_):
        graph, stream = pointer(), pointer()
        average = CCollective(b"average", b"f32", spare, 4, None, b"nothing")
        driver.cuGraphCreate(ctypes.byref(graph), 0)
        driver.cuStreamCreate(ctypes.byref(stream), 0)
        driver.cuStreamBeginCaptureToGraph(stream, graph, None, None, None, 0)
        driver.cuMemsetD32Async(pointer(spare), 0, ctypes.c_size_t(1), stream)
        mark_ready(recordings[-1], average, ctypes.sizeof(average), stream)
        mark_join(recordings[-1], stream)
        driver.cuStreamEndCapture(stream, ctypes.byref(graph))
        yield graph

    simulated_gpu.library._placeholder = placeholder
    lib.megaaot_record_graph = note_recording
    lib.megaaot_mark_ready = lib.megaaot_mark_join = lambda *_: 0
    for owner, name in [(torch.Tensor, "item"), (torch, "save"), (torch.cuda, "synchronize")]:
        setattr(owner, name, _after_waiting(driver, getattr(owner, name)))
