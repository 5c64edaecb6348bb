"""A GPU made of the CPU, so that `megaaot.torch` records and launches with no GPU.

The adapter and the C library are the real ones, over the fake driver of tests/fake. What is
simulated is the part of torch.cuda that the adapter uses, and the running of a graph. That tests
megaaot's side, and says nothing of CUDA's. docs/development.md lists the differences.

Call `install()` before importing megaaot.torch, or put the folder `site` on PYTHONPATH.
"""

import ctypes
import functools
import gc
import importlib.machinery
import os
import sys
import types
from pathlib import Path

from simulated_gpu.driver import BUILT, TOP, open_fakes

# isort: split
from simulated_gpu import capture, cuda, draws, library, memory, rnn
from simulated_gpu.memory import on_host

__all__ = ["COMMAND", "environment", "install", "on_host"]

_FOLDER = Path(__file__).absolute().parent
COMMAND = str(BUILT / "tools/command/megaaot")


def environment():
    """What to add to the environment of a script, so that it runs on the simulated GPU."""
    return {"PYTHONPATH": str(_FOLDER / "site")}


def _move_bytes(copies, _stream):
    for copy in copies:
        ctypes.memmove(*copy[:3])


_PATCHES = {
    "megaaot.torch._engine.recording.capture": lambda _: {
        "gc": types.SimpleNamespace(**vars(gc) | {"collect": memory.collect_later}),
        "remove_nodes": capture.CUDAGraph.remove_nodes,
    },
    "megaaot.torch._engine.recording.crossings": lambda _: {
        "copy_on_host": lambda tensor: on_host(tensor.detach().clone())
    },
    "megaaot.torch._compat.crossings": lambda module: {
        "intercepting": functools.partial(capture.Crossing, module.divert)
    },
}


class _Patcher(importlib.machinery.SourceFileLoader):
    """Patches a module that records as it is imported, so that a hit still doesn't import it."""

    @classmethod
    def find_spec(cls, name, path, _target=None):
        if name not in _PATCHES:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        spec.loader = cls(name, spec.origin)
        return spec

    def exec_module(self, module):
        super().exec_module(module)
        vars(module).update(_PATCHES[self.name](module))


def _patch_adapter():
    """These are all the adapter's private names that the simulation replaces."""
    tensors = importlib.import_module("megaaot.torch._tensors")
    tensors.on_gpu, tensors._Memory = memory.is_on_gpu, memory.bytes_at
    importlib.import_module("megaaot.torch._block.copy_kernel").load = lambda device: _move_bytes
    importlib.import_module("megaaot.torch._key.generators").is_on_gpu = draws.is_on_gpu
    rnn.install(importlib.import_module("megaaot.torch._compat.rnn"))
    sys.meta_path.insert(0, _Patcher)
    library.intercept(importlib.import_module("megaaot._native.library").library())
    importlib.import_module("megaaot.torch._key.authors").MACHINERY += (f"{_FOLDER}/",)


@functools.cache
def install():
    """Lasts for the rest of the process. Returns the GPU's generator."""
    assert "megaaot.torch" not in sys.modules, "it looks for the driver as it is imported"
    sys.path.append(str(TOP / "python"))
    os.environ.setdefault("MEGAAOT_LIBRARY", str(BUILT / "aot/record/libmegaaot_aot.so"))
    os.environ.setdefault("MEGAAOT_COMMAND", COMMAND)
    driver = open_fakes()
    allocator = os.environ.get("SIMULATED_GPU_ALLOCATOR", "simulated_allocator.so")
    memory.install(BUILT / "tests/python" / allocator)
    draws.install()
    cuda.install(driver)
    _patch_adapter()
    return draws.GENERATOR
