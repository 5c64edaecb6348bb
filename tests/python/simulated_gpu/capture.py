"""Watching the operators that a step dispatches: for waits, and to capture them as a graph."""

import sys
import traceback

import torch
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _pop_mode,
    _push_mode,
)

from simulated_gpu import draws, memory
from simulated_gpu.graph import Graph, map_tensors, tensors_in
from simulated_gpu.hiding import hidden_from_dynamo

aten = torch.ops.aten
_OWN_NAMESPACES = ("aten", "prims", "profiler")
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


def _waits(func, args):
    if func is aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*func.tags})


def _is_for_a_guard():
    """Dynamo reads a CPU's single numbers in its guards, and would never read a GPU's."""
    frames = traceback.walk_stack(sys._getframe())
    return any(one.f_code.co_varnames[:1] == ("L",) for one, _ in frames)


def _is_hosts(func, args, given):
    """Whether the host does this: it uses only the host's tensors, or makes one from Python's
    numbers, or draws a single number."""
    if func in (aten.lift_fresh.default, aten.lift_fresh_copy.default):
        return True
    if func is aten._local_scalar_dense.default and _is_for_a_guard():
        return True
    if given:
        return not any(map(memory.is_on_gpu, given))
    sizes = [one for one in args if isinstance(one, list)]
    is_random = torch.Tag.nondeterministic_seeded in func.tags
    return is_random and bool(sizes) and torch.Size(sizes[0]).numel() == 1


def _kernel_keys(func):
    """Those that lead to its CPU kernel, by way of what the adapter puts before a collective's."""
    before = torch._C.DispatchKey.BackendSelect
    return _CPU_KERNEL.add(before) if func.has_kernel_for_dispatch_key(before) else _CPU_KERNEL


class _Sorting(TorchDispatchMode):
    """Does the host's operators, and leaves the GPU's to `on_gpu`."""

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def start(self):
        """Goes beneath the other modes, since a GPU gets only what those make of an operator.

        It isn't entered: that saves flags of PyTorch's, which would be stale when it stops."""
        with _disable_current_modes():
            _push_mode(self)
        return self

    def stop(self):
        modes = [_pop_mode() for _ in range(torch._C._len_torch_dispatch_stack())]
        for mode in reversed(modes):
            if mode is not self:
                _push_mode(mode)

    @hidden_from_dynamo
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return func(*args, **(kwargs or {}))
        if any(kind not in (torch.Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented
        kwargs = kwargs or {}
        if func.namespace not in _OWN_NAMESPACES:
            # A GPU's graph holds the kernels that a custom operator launches, and never calls it.
            with self:
                return func.redispatch(_kernel_keys(func), *args, **kwargs)
        if _is_hosts(func, args, tensors_in(args, kwargs)):
            return map_tensors(memory.on_host, func(*args, **kwargs))
        if func.__name__.startswith("_foreach") and func._schema.is_mutable:
            # A GPU's kernels count these writes, and beneath a mode the CPU's don't.
            torch.autograd.graph.increment_version([t for t in args[0] if not t.is_inference()])
        return self.on_gpu(func, args, kwargs)


class Crossing(_Sorting):
    """Stands for the adapter's kernels for reads and copies, which a real GPU has under CUDA's key.

    Here `.to(device)` does nothing, so a host's tensor is uploaded when the GPU first uses it.
    """

    def __init__(self, divert, read, copy):
        super().__init__()
        self._divert, self._read, self._copy = divert, read, copy

    def on_gpu(self, func, args, kwargs):
        if func is aten._local_scalar_dense.default:
            return self._call(self._read, func, *args)
        if func is aten.copy_.default:
            return self._call(self._copy, func, *args)
        if func is aten.equal.default:
            with self:
                return args[0].shape == args[1].shape and bool((args[0] == args[1]).all())
        args, kwargs = map_tensors(self._uploaded, (args, kwargs))
        return func(*args, **kwargs)

    def _call(self, handler, func, *args):
        return self._divert(handler, func, *args)

    def _uploaded(self, tensor):
        if memory.is_on_gpu(tensor) or not tensor.is_cpu or not tensor.dim():
            return tensor
        target = torch.empty_strided(tensor.shape, tensor.contiguous().stride(), dtype=tensor.dtype)
        return self._call(self._copy, aten.copy_.default, target, tensor)


class RefusingWaits(_Sorting):
    """What torch.cuda.set_sync_debug_mode("error") does."""

    def on_gpu(self, func, args, kwargs):
        if _waits(func, args):
            raise RuntimeError("called a synchronizing CUDA operation")
        return func(*args, **kwargs)


class _Capturing(_Sorting):
    def __init__(self, graph, pool_id):
        super().__init__()
        self.graph, self.pool_id = graph, pool_id

    def on_gpu(self, func, args, kwargs):
        if _waits(func, args):
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        noted = draws.Counters.capturing.note(self.graph, func, kwargs)
        with memory.allocating_from(self.pool_id):
            result = func(*args, **kwargs)
        self.graph.add(func, args, noted, result)
        return result


class CUDAGraph:
    """Unlike a real capture, this one runs the operators that it notes."""

    capturing = None  # the one that is
    by_handle = {}  # noqa: RUF012

    def __init__(self, keep_graph):
        self.graph, self._counters = Graph(), draws.Counters()

    def register_generator_state(self, generator):
        self._counters.register(generator)

    def capture_begin(self, pool, capture_error_mode):
        self._counters.begin()
        self._mode = _Capturing(self.graph, pool).start()
        # FSDP resizes storages, which takes memory with no operator.
        resize = torch.UntypedStorage.resize_
        torch.UntypedStorage.resize_ = memory.allocating_from(pool)(lambda *args: resize(*args))
        CUDAGraph.capturing = self

    def capture_end(self):
        if CUDAGraph.capturing is not self:
            raise RuntimeError("the capture has ended")
        CUDAGraph.capturing = None
        self._mode.stop()
        del torch.UntypedStorage.resize_
        self._counters.end(self.graph)

    def replay(self):
        self._counters.replay()
        self.graph.run()

    def remove_nodes(self):
        self.graph = Graph()

    def raw_cuda_graph(self):
        self.by_handle[id(self)] = self.graph
        return id(self)

    def reset(self):
        self.by_handle.pop(id(self), None)
        self._counters.release()
