"""Keeps Dynamo out of the simulation, which runs beneath operators that compiled code calls."""

from torch._C._dynamo import eval_frame


def hidden_from_dynamo(function):
    """As torch.compiler.disable, but without importing the compiler, which a hit has no use for."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function
