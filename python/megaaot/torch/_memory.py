"""Counts the GPU memory that PyTorch's own counters leave out."""

import torch

from megaaot._native.library import library
from megaaot.torch._settings import is_disabled


def memory_allocated() -> int:
    """The bytes of PyTorch's tensors on the current GPU, and of megaaot's arenas.

    The arenas hold the state and a step's activations. They stay allocated between calls, so this
    is also what is in use while a recorded step runs.
    """
    arenas: int = 0 if is_disabled() else library().megaaot_arena_bytes()
    return torch.cuda.memory_allocated() + arenas
