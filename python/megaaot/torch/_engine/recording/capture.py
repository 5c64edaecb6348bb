"""Running and capturing a step so that all its memory lies in the arena."""

import contextlib
import ctypes
import gc
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from megaaot._errors import MachineError, UsageError
from megaaot._native.library import library_path
from megaaot.torch import _compat
from megaaot.torch._compat import generator_errors
from megaaot.torch._engine.recording.counters import UNREACHABLE_GENERATOR, Counters
from megaaot.torch._engine.recording.waits import not_capturable


def keep_forever(thing: object) -> None:
    """Leaks an object on purpose. PyTorch aborts if a pool goes before a failed capture's hold on
    it, or an allocator before the last of its memory."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


def new_pool(function: str) -> Any:
    allocator = torch.cuda.memory.CUDAPluggableAllocator(
        library_path(), function, "megaaot_alloc_free"
    )
    keep_forever(allocator)
    return torch.cuda.MemPool(allocator.allocator())


@contextlib.contextmanager
def allocating_from(pool: Any, device: torch.device) -> Iterator[None]:
    """Allocates from the pool on every thread. torch.cuda.use_mem_pool would miss autograd's."""
    _compat.begin_allocating(device.index, pool.id)
    try:
        yield
    finally:
        _compat.end_allocating(device.index, pool.id)
        _compat.release_pool(device.index, pool.id)


def _segments(pool: Any) -> list[dict[str, Any]]:
    """Not pool.snapshot(), in which PyTorch drops a reference to the pool's id that it doesn't own.
    That spoils the heap once a process has made 256 pools, as a deep model's blocks do."""
    segments = torch.cuda.memory_snapshot()
    return [one for one in segments if pool is None or one["segment_pool_id"] == pool.id]


def live_allocations(pool: Any = None) -> list[tuple[int, int]]:
    return [
        (block["address"], block["requested_size"])
        for segment in _segments(pool)
        for block in segment["blocks"]
        if block["state"] == "active_allocated"
    ]


def addresses_of(pool: Any) -> list[range]:
    return [range(one["address"], one["address"] + one["total_size"]) for one in _segments(pool)]


def drop_caches() -> None:
    """Frees all that PyTorch has cached, so that it is made anew in the pool that is then in use.
    That includes the workspace that cuBLAS keeps for each stream."""
    torch.cuda.synchronize()
    _compat.clear_cublas_workspaces()
    torch.clear_autocast_cache()
    gc.collect()
    torch.cuda.empty_cache()


@contextlib.contextmanager
def own_generators(generators: Sequence[torch.Generator]) -> Iterator[None]:
    """Gives each a copy of its state meanwhile. That leaves the process's random numbers, and the
    graphs that it may already have, untouched."""
    with contextlib.ExitStack() as undo:
        for generator in generators:
            undo.callback(generator.graphsafe_set_state, generator.graphsafe_get_state())
            generator.graphsafe_set_state(generator.clone_state())
        yield


def make_workspaces(pool: Any, device: torch.device) -> None:
    """Has cuBLAS take this stream's workspace from `pool`, and not from a capture's own."""
    with allocating_from(pool, device):
        torch.cuda.current_blas_handle()


def remove_nodes(graph: Any) -> None:
    """Leaves a captured graph with nothing to do at a replay but set its generators' counters."""
    driver, handle = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(graph.raw_cuda_graph())
    count = ctypes.c_size_t()
    failure = driver.cuGraphGetNodes(handle, None, ctypes.byref(count))
    nodes = (ctypes.c_void_p * count.value)()
    failure = failure or driver.cuGraphGetNodes(handle, nodes, ctypes.byref(count))
    for node in nodes:
        failure = failure or driver.cuGraphDestroyNode(ctypes.c_void_p(node))
    if failure:
        raise MachineError(f"cannot take a captured graph apart: the driver gives error {failure}")


def _cause_of(error: RuntimeError) -> str:
    """Why a capture failed, with the cure if that is known."""
    if generator_errors.is_compilers_draw(error):
        return (
            "a compiled checkpoint repeats a random draw, such as attention's dropout, from "
            "generators that only the compiler holds. Have the checkpoint's policy save that "
            f"operator, or set {generator_errors.NO_COMPILERS_GENERATORS}"
        )
    if generator_errors.is_generator_change(error):
        return (
            "it makes or seeds a generator on the GPU, or uses an offset or a state that a graph "
            "can't follow; do that between steps"
        )
    if generator_errors.is_unregistered_draw(error):
        return UNREACHABLE_GENERATOR
    return str(error).partition("\n")[0]


def capture(run: Callable[[], Any], pool: Any, scratch: Any, counters: Counters) -> Any:
    """Captures on the current stream."""
    # Up to PyTorch 2.11, this allocates each generator's seed and offset.
    with allocating_from(scratch, counters.device):
        graph = counters.new_graph()
    with counters.at_begin:
        graph.capture_begin(pool=pool.id, capture_error_mode="thread_local")
    try:
        with counters.noting_restores():
            run()
        graph.capture_end()
    except BaseException as error:
        keep_forever((graph, pool, scratch))
        with contextlib.suppress(RuntimeError):
            graph.capture_end()
        with contextlib.suppress(RuntimeError):
            _compat.end_allocating(counters.device.index, pool.id)
        if not isinstance(error, RuntimeError) or isinstance(
            error, UsageError | torch.OutOfMemoryError
        ):
            raise
        raise not_capturable(error, _cause_of(error)) from error
    return graph
