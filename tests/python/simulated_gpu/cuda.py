"""Puts the simulation in the place of those parts of torch.cuda that the adapter uses."""

import contextlib
import ctypes

import torch

from simulated_gpu import capture, draws, memory

_driver = None
_refusing_waits = []  # the mode, while it is on


def _enter_context(*_):
    """Any call of CUDA's runtime makes the GPU's context current on its thread."""
    context = ctypes.c_void_p()
    _driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    _driver.cuCtxSetCurrent(context)


class Stream(torch.Stream):
    """All work is done at once, so every stream is the same one."""

    cuda_stream = 0
    query = synchronize = _enter_context

    def __new__(cls, *_):
        return super().__new__(cls, device="cpu")

    def wait_stream(self, other):
        pass

    wait_event = wait_stream

    def record_event(self):
        return None


def _set_sync_debug_mode(mode):
    if _refusing_waits:
        _refusing_waits.pop().stop()
    if mode in ("error", 2):
        _refusing_waits.append(capture.RefusingWaits().start())


def _is_capturing():
    return capture.CUDAGraph.capturing is not None


def _nothing(*_):
    pass


def install(driver):
    global _driver
    _driver = driver
    generator = draws.GENERATOR
    vars(torch.cuda).update(
        CUDAGraph=capture.CUDAGraph,
        MemPool=memory.Pool,
        Stream=Stream,
        current_blas_handle=_nothing,
        current_stream=lambda device=None: Stream(),
        default_generators={None: generator},
        device=contextlib.nullcontext,
        empty_cache=memory.empty_cache,
        get_rng_state=lambda device=None: generator.get_state(),
        get_sync_debug_mode=lambda: 2 if _refusing_waits else 0,
        manual_seed=generator.manual_seed,
        manual_seed_all=generator.manual_seed,
        mem_get_info=lambda device=None: (1 << 40, 1 << 40),
        memory_snapshot=memory.snapshot,
        set_rng_state=lambda state, device=None: generator.set_state(state),
        set_sync_debug_mode=_set_sync_debug_mode,
        stream=contextlib.nullcontext,
        synchronize=_enter_context,
    )
    torch.cuda.graphs._cuda_isCurrentStreamCapturing = _is_capturing
    torch.cuda.memory.CUDAPluggableAllocator = memory.PluggableAllocator
    vars(torch._C).update(
        _cuda_beginAllocateToPool=lambda device, pool_id: memory.activate(pool_id),
        _cuda_endAllocateToPool=lambda device, pool_id: memory.activate(None),
        _set_storage_access_error_msg=memory.forbid_tensor,
        _set_storage_data_ptr_access_error_msg=memory.forbid_storage,
        _cuda_isCurrentStreamCapturing=_is_capturing,
        _cuda_releasePool=_nothing,
        _cuda_clearCublasWorkspaces=_nothing,
        _cuda_getCurrentRawStream=lambda device: Stream.cuda_stream,
    )
