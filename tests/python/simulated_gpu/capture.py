"""Watching the operators that a step dispatches: for waits, and to capture them as a graph."""

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _pop_mode,
    _push_mode,
)

from simulated_gpu import draws, memory
from simulated_gpu.graph import Graph, tensors_in
from simulated_gpu.hiding import hidden_from_dynamo

aten = torch.ops.aten
_OWN_NAMESPACES = ("aten", "prims", "profiler")
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


def _waits(func, args):
    if func is aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*func.tags})


def _is_hosts(func, args, given):
    """Whether the host does this: it uses only the host's tensors, or makes one from Python's
    numbers, or draws a single number."""
    if func in (aten.lift_fresh.default, aten.lift_fresh_copy.default):
        return True
    if given:
        return not any(map(memory.is_on_gpu, given))
    sizes = [one for one in args if isinstance(one, list)]
    is_random = torch.Tag.nondeterministic_seeded in func.tags
    return is_random and bool(sizes) and torch.Size(sizes[0]).numel() == 1


class _Sorting(TorchDispatchMode):
    """Does the host's operators, and leaves the GPU's to `on_gpu`."""

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def start(self):
        """Goes beneath the other modes, since a GPU gets only what those make of an operator."""
        with _disable_current_modes():
            return self.__enter__()

    def stop(self):
        modes = [_pop_mode() for _ in range(torch._C._len_torch_dispatch_stack())]
        _push_mode(self)
        self.__exit__(None, None, None)
        for mode in reversed(modes):
            if mode is not self:
                _push_mode(mode)

    @hidden_from_dynamo
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind not in (torch.Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented
        kwargs = kwargs or {}
        if func.namespace not in _OWN_NAMESPACES:
            # A GPU's graph holds the kernels that a custom operator launches, and never calls it.
            with self:
                return func.redispatch(_CPU_KERNEL, *args, **kwargs)
        if _is_hosts(func, args, tensors_in(args, kwargs)):
            return pytree.tree_map_only(torch.Tensor, memory.on_host, func(*args, **kwargs))
        return self.on_gpu(func, args, kwargs)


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
        if kwargs.get("generator") is not None:
            raise RuntimeError(
                "Attempt to increase offset for a CUDA generator not in capture mode"
            )
        with memory.allocating_from(self.pool_id):
            result = func(*args, **kwargs)
        self.graph.add(func, args, kwargs, result)
        return result


class CUDAGraph:
    """Unlike a real capture, this one runs the operators that it notes."""

    capturing = None  # the one that is
    by_handle = {}  # noqa: RUF012

    def __init__(self, keep_graph):
        self.graph = Graph()

    def register_generator_state(self, generator):
        self._counter = [torch.empty((), dtype=torch.int64) for _ in ("seed", "offset")]

    def capture_begin(self, pool, capture_error_mode):
        self._offset = draws.GENERATOR.get_offset()
        self._mode = _Capturing(self.graph, pool).start()
        CUDAGraph.capturing = self

    def capture_end(self):
        if CUDAGraph.capturing is not self:
            raise RuntimeError("the capture has ended")
        CUDAGraph.capturing = None
        self._mode.stop()
        self.graph.increment = draws.GENERATOR.get_offset() - self._offset
        draws.GENERATOR.set_offset(self._offset)
        if self.graph.increment:
            self.graph.counter = [one.data_ptr() for one in self._counter]

    def replay(self):
        generator = draws.GENERATOR
        self._counter[0].fill_(generator.initial_seed())
        self._counter[1].fill_(generator.get_offset())
        generator.set_offset(generator.get_offset() + self.graph.increment)
        self.graph.run()

    def raw_cuda_graph(self):
        self.by_handle[id(self)] = self.graph
        return id(self)

    def reset(self):
        self.by_handle.pop(id(self), None)
        self._counter = []
