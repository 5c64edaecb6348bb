"""Keeps a recording apart from the autograd graphs that the trainer still holds.

A loss from a plain pass keeps the parameters' accumulators alive, and later passes use them too.
They run on that pass's stream, which a capture on another stream can't wait for. So a recording
gets new ones, and the held graph is left as it was.
"""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from megaaot._errors import UsageError
from megaaot.torch._compat import accumulators


def _refuse_use(name: str, _: Any) -> None:
    raise UsageError(
        f"the step differentiates through a tensor that was computed from {name} before the step, "
        "which a graph can't do; detach it, or work it out at each call"
    )


@contextlib.contextmanager
def apart_from_held_graphs(parameters: Mapping[str, torch.Tensor]) -> Iterator[None]:
    """Gives each of these trainable parameters a new accumulator meanwhile, if it has one now."""
    with contextlib.ExitStack() as undo:
        for name, parameter in parameters.items():
            node = accumulators.live_accumulator(parameter)
            if node is None:
                continue
            if accumulators.has_hooks(node):
                raise UsageError(
                    f"the AccumulateGrad node of {name} has a hook, which a later process couldn't "
                    "find; use the parameter's register_post_accumulate_grad_hook instead"
                )
            undo.enter_context(node.register_prehook(functools.partial(_refuse_use, name)))
            undo.enter_context(accumulators.without_accumulator(parameter))
        yield
