"""What differs between PyTorch's releases in capturing a graph, and in the memory that it uses."""

import inspect
import os
import re
from collections.abc import Sequence
from typing import Any

import torch

from megaaot.torch._compat.release import number

_ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_NO_CACHING = "PYTORCH_NO_CUDA_MEMORY_CACHING"
_SPARE_STATES = 8


def new_graph(generators: Sequence[torch.Generator]) -> Any:
    """A graph whose capture may draw from these generators, and which keeps its nodes."""
    options: dict[str, Any] = {"keep_graph": True}
    # From 2.16 it has room for only so many. With some to spare, a draw from any other generator is
    # captured, and can then be refused in our own words.
    if "num_rng_states" in inspect.signature(torch.cuda.CUDAGraph.__new__).parameters:
        options["num_rng_states"] = len(generators) + _SPARE_STATES
    graph = torch.cuda.CUDAGraph(**options)
    # From 2.14 a generator is registered by its first draw, and this method only warns.
    if number() < (2, 14):
        for generator in generators:
            graph.register_generator_state(generator)
    return graph


def keep_blas_workspaces() -> None:
    """From 2.15, cuBLAS's workspace is allocated for each call unless this variable is set. Every
    block would then have one in its saved area, and an extension that calls cuBLAS itself would
    have none. PyTorch reads the variable once, at its first matmul."""
    if number() >= (2, 15):
        os.environ.setdefault("TORCH_CUBLAS_WORKSPACE_CACHE", "1")


def allocator_settings() -> dict[str, str]:
    """Those variables of PyTorch's allocator that are set."""
    names = (*_ALLOCATOR_VARIABLES, _NO_CACHING)
    return {name: os.environ[name] for name in names if os.environ.get(name)}


def allocator_fault() -> str | None:
    """Why the allocator can't serve a recording, with the cure. That needs pools whose memory comes
    from the arena."""
    settings = allocator_settings()
    name = next((one for one in _ALLOCATOR_VARIABLES if one in settings), _ALLOCATOR_VARIABLES[0])
    backend = torch.cuda.get_allocator_backend() if torch.version.cuda else "native"
    if backend == "cudaMallocAsync":
        return f"PyTorch's allocator is {backend}, which has no pools; take `backend` out of {name}"
    if backend != "native":
        return (
            f"PyTorch's allocator is {backend}, which has no pools; record without "
            "torch.cuda.memory.change_current_allocator"
        )
    if settings.get(_NO_CACHING) == "1":
        return f"PyTorch's allocator has no pools while {_NO_CACHING} is set; unset it"
    if number() < (2, 10) and re.search(r"expandable_segments\s*:\s*True", settings.get(name, "")):
        return (
            f"PyTorch {torch.__version__} has no pools with expandable_segments; take that out of "
            f"{name}, or install 2.10 or later"
        )
    return None
