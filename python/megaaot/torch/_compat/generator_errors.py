"""Recognises what PyTorch raises when a capture meets a GPU generator that it can't follow. These
errors have no class of their own."""

import traceback


def is_generator_change(error: RuntimeError) -> bool:
    """Whether the code made or copied a generator, or gave one a seed, an offset, or a state that
    wasn't taken during the capture."""
    return "CUDAGeneratorImpl" in str(error)


def is_unregistered_draw(error: RuntimeError) -> bool:
    """Whether it drew from a generator that wasn't registered with the graph."""
    return "CUDA generator not in capture mode" in str(error)


def is_compilers_draw(error: RuntimeError) -> bool:
    """Whether it came from a draw that a compiled checkpoint repeats in the backward pass. The
    compiler keeps generators of its own for those."""
    frames = traceback.extract_tb(error.__traceback__)
    return any(frame.filename.endswith("/_prims/rng_prims.py") for frame in frames)


# The setting that has those draws come from the default generator instead.
NO_COMPILERS_GENERATORS = "torch._functorch.config.graphsafe_rng_functionalization = False"
