"""The simulated GPU's memory: which tensors are on it, and pools such as torch.cuda.MemPool."""

import contextlib
import ctypes
import gc
import weakref

import torch

# The map of bundle/plan.h.
ARENAS = range(0x4000_0000_0000, 0x4800_0000_0000)
AREA_BYTES = 1 << 39  # of a state, and of the scratch that follows it
CONSTANTS = range(ARENAS.stop, 0x4C00_0000_0000)
SAVED = range(CONSTANTS.stop, 0x5000_0000_0000)

_allocator = None
_is_collection_due = False


def install(path):
    global _allocator
    _allocator = ctypes.CDLL(str(path))
    _allocator.simulated_snapshot.restype = ctypes.c_char_p
    _allocator.simulated_install()


def is_scratch(address):
    return address in ARENAS and address // AREA_BYTES % 2 == 1


def on_host(tensor):
    """Makes the tensor and its views count as on the host. Other CPU tensors are on the GPU."""
    tensor.untyped_storage().is_on_host = True
    return tensor


def is_on_gpu(tensor):
    if torch.compiler.is_compiling() or not torch._C._has_storage(tensor):
        return tensor.is_cpu
    return tensor.is_cpu and not hasattr(tensor.untyped_storage(), "is_on_host")


def bytes_at(address, size, owner=None):
    """A tensor on that memory, which keeps `owner` alive."""
    array = (ctypes.c_char * size).from_address(address)
    array.owner = owner
    return torch.frombuffer(array, dtype=torch.uint8)


def forbid_storage(handle, message):
    _allocator.simulated_forbid_storage(ctypes.c_void_p(handle), message.encode())


def forbid_tensor(tensor, message):
    _allocator.simulated_forbid_tensor(ctypes.c_void_p(tensor._cdata), message.encode())


def poison(address, size):
    ctypes.memset(address, 0xFF, size)


class PluggableAllocator:
    def __init__(self, path, take, give):
        self._functions = [getattr(ctypes.CDLL(path), name) for name in (take, give)]

    def allocator(self):
        return self._functions


class Pool:
    """It has no snapshot of its own, since PyTorch's is unsafe."""

    def __init__(self, functions):
        self.id = (0, _allocator.simulated_new_pool(*functions))
        weakref.finalize(self, _allocator.simulated_drop_pool, self.id[1])


def activate(pool_id):
    """New tensors come from that pool, or with None from the heap. Returns the pool before."""
    before = _allocator.simulated_activate(pool_id[1] if pool_id else 0)
    return (0, before) if before else None


@contextlib.contextmanager
def allocating_from(pool_id):
    before = activate(pool_id)
    try:
        yield
    finally:
        activate(before)


def empty_cache():
    _allocator.simulated_empty_cache()


def collect_later():
    """In place of gc.collect(), which is most of a small recording's time. Garbage shows only in a
    snapshot, so it is collected before one that has any block."""
    global _is_collection_due
    _is_collection_due = True


def snapshot():
    """As torch.cuda.memory_snapshot, of the pools alone."""
    global _is_collection_due
    if _is_collection_due and b"block" in _allocator.simulated_snapshot():
        _is_collection_due = False
        gc.collect()
    segments = []
    for line in _allocator.simulated_snapshot().decode().splitlines():
        kind, *numbers = line.split()
        pool, address, size = map(int, numbers)
        if kind == "segment":
            segments.append(
                {"segment_pool_id": (0, pool), "address": address, "total_size": size, "blocks": []}
            )
            continue
        home = next(
            one
            for one in segments
            if one["segment_pool_id"][1] == pool
            and 0 <= address - one["address"] < one["total_size"]
        )
        home["blocks"].append(
            {"address": address, "requested_size": size, "state": "active_allocated"}
        )
    return segments
