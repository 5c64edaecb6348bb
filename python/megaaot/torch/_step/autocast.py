"""Steps that are called inside the caller's `torch.autocast`.

Autocast keeps each weight's cast until the outermost `with` ends, even if the weight changes. So
with a whole loop inside one, plain PyTorch computes every step from the first step's weights. A
graph makes its casts anew at each launch. To match that, every call of a step, recorded or plain,
begins with no cast kept and leaves none.
"""

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def own_casts() -> Iterator[None]:
    """Goes around a call of the step's function."""
    torch.clear_autocast_cache()
    try:
        yield
    finally:
        torch.clear_autocast_cache()


def is_inside() -> bool:
    """Whether any autocast is open, even one that is disabled. That is in the key, since the end of
    the step's own autocast then drops no casts, and a pass after an update uses the old ones."""
    depth = torch.autocast_increment_nesting()
    torch.autocast_decrement_nesting()
    return depth > 1
