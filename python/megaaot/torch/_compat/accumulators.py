"""Reaches the autograd node that adds to a parameter's gradient: its *accumulator*.

A parameter has one at a time, which lives as long as any autograd graph refers to it, and always
runs on the stream that was current when it was made.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from megaaot.torch import _compat
from megaaot.torch._compat.release import bind

_swap_implementations = bind("torch._C:_swap_tensor_impl")


def live_accumulator(parameter: torch.Tensor) -> Any:
    """Its accumulator if something keeps that alive, or None. Asking for one makes one, so this
    marks it, lets go, and sees whether the mark is still there."""

    def ask() -> Any:
        with torch.inference_mode(False):
            return torch.autograd.graph.get_gradient_edge(parameter).node

    mark = object()
    ask().metadata[mark] = True
    node = ask()
    return node if node.metadata.pop(mark, False) else None


def has_hooks(node: Any) -> bool:
    """Whether Python has put a hook on the node. Its hooks of each kind share a table."""
    with node.register_prehook(print) as before, node.register_hook(print) as after:
        return any(len(handle.hooks_dict_ref()) > 1 for handle in (before, after))


def _exchange(parameter: torch.Tensor, other: torch.Tensor) -> None:
    _swap_implementations(parameter, other)
    # The tables stay with the Python object, and assigning one connects it to autograd.
    for name in _compat.TENSOR_HOOKS:
        if (hooks := getattr(parameter, name)) is not None:
            setattr(parameter, name, hooks)


@contextlib.contextmanager
def without_accumulator(parameter: torch.Tensor) -> Iterator[None]:
    """Meanwhile the parameter is a new leaf to autograd, with the same memory, gradient and hooks.
    Earlier graphs keep the old leaf, which it becomes again on exit."""
    with torch.inference_mode(False):
        other = parameter.data.requires_grad_()
    if hasattr(parameter, "grad_dtype"):
        other.grad_dtype = parameter.grad_dtype
    other.grad = parameter.grad
    # The cache has weak references to parameters, and those would forbid the exchange.
    torch.clear_autocast_cache()
    _exchange(parameter, other)
    try:
        yield
    finally:
        torch.clear_autocast_cache()
        _exchange(parameter, other)
