"""Running and capturing a step so that all its memory lies in the arena."""

import contextlib
import ctypes
import gc
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from megaaot._errors import UsageError
from megaaot._native.library import library_path
from megaaot.torch import _compat
from megaaot.torch._key import authors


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


class WaitError(UsageError):
    """The step waits for the GPU."""


def not_capturable(
    error: BaseException, cause: str, kind: type[UsageError] = UsageError
) -> UsageError:
    """Points at the last line of the user's that the error passed through."""
    frames = traceback.extract_tb(error.__traceback__)
    foreign = [f for f in frames if authors.of_file(f.filename) is authors.Author.USER]
    users = [
        f for f in foreign if "-packages/" not in f.filename and "torchinductor" not in f.filename
    ]
    place = f"{users[-1].filename}:{users[-1].lineno}: `{users[-1].line}`" if users else "the step"
    return kind(f"{place} can't be captured: {cause}")


@contextlib.contextmanager
def refusing_waits() -> Iterator[None]:
    """Refuses a wait for the GPU, which is the usual cause of a failed capture. It is looked for
    beforehand, since a failed capture can leave CUDA unusable."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        before = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    except RuntimeError as error:
        if not _compat.is_refused_wait(error):
            raise
        raise not_capturable(
            error,
            "it waits for the GPU, as .item(), printing a tensor, `if` on a tensor, a shape that "
            "depends on data and a copy from the host all do. Return the tensor and use it outside "
            "the step, or make it before the step",
            WaitError,
        ) from error
    finally:
        torch.cuda.set_sync_debug_mode(before)


@contextlib.contextmanager
def own_generator(generator: torch.Generator) -> Iterator[None]:
    """Leaves the process's random numbers, and the graphs that it may already have, untouched."""
    before = generator.graphsafe_get_state()
    generator.graphsafe_set_state(generator.clone_state())
    try:
        yield
    finally:
        generator.graphsafe_set_state(before)


def make_workspaces(pool: Any, device: torch.device) -> None:
    """Has cuBLAS take this stream's workspace from `pool`, and not from a capture's own."""
    with allocating_from(pool, device):
        torch.cuda.current_blas_handle()


def capture(run: Callable[[], Any], pool: Any, scratch: Any, generator: torch.Generator) -> Any:
    """Captures on the current stream."""
    graph = torch.cuda.CUDAGraph(keep_graph=True)
    with allocating_from(scratch, generator.device):
        graph.register_generator_state(generator)
    graph.capture_begin(pool=pool.id, capture_error_mode="thread_local")
    try:
        run()
        graph.capture_end()
    except BaseException as error:
        keep_forever((graph, pool, scratch))
        with contextlib.suppress(RuntimeError):
            graph.capture_end()
        with contextlib.suppress(RuntimeError):
            _compat.end_allocating(generator.device.index, pool.id)
        if not isinstance(error, RuntimeError) or isinstance(
            error, UsageError | torch.OutOfMemoryError
        ):
            raise
        raise not_capturable(error, str(error).partition("\n")[0]) from error
    return graph


class _Fills(_compat.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.addresses: dict[int, int] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.fill_.Scalar:
            self.addresses[args[1]] = args[0].data_ptr()
        return func(*args, **(kwargs or {}))


def find_random(graph: Any, generator: torch.Generator) -> tuple[int, int, int] | None:
    """Where the graph reads its seed and its offset, and how far it advances.

    PyTorch fills both in before each replay, and has no interface that says where.
    """
    seed, offset = 0x5EED5EED, 0x0FF5E700
    generator.manual_seed(seed)
    generator.set_offset(offset)
    with _Fills() as fills:
        graph.replay()
    increment = generator.get_offset() - offset
    if increment == 0:
        return None
    if seed not in fills.addresses or offset not in fills.addresses:
        raise UsageError(
            f"the step draws random numbers, and PyTorch {torch.__version__} seeds a graph "
            "in a way that this megaaot doesn't know; upgrade megaaot"
        )
    return fills.addresses[seed], fills.addresses[offset], increment
