"""Lets a gradient pass between a wrapper and a block's graphs.

Autograd follows a wrapper, and not its inner tensors, which are all that a graph is given. So a
wrapper that requires a gradient also comes apart into *carriers*: plain tensors of zeros, one for
each leaf of its gradient. The gradient of each carrier is that leaf.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from megaaot._errors import UsageError
from megaaot.torch._calls import wrappers
from megaaot.torch._calls.members import Form, Members, Part

KEY = Part("gradient")


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, wrapper: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.form = wrappers.gradient_form(wrapper)
        ctx.set_materialize_grads(False)
        leaves = [leaf for _, leaf in wrappers.leaves("", ctx.form)]
        if not all(leaf.is_floating_point() or leaf.is_complex() for leaf in leaves):
            raise UsageError(
                f"the gradient of a {type(wrapper).__name__} holds integers, which can't pass "
                "into or out of a graph; detach it, or make it inside the recorded call"
            )
        return tuple(
            torch.zeros((), dtype=leaf.dtype, device=wrapper.device).expand(leaf.shape)
            for leaf in leaves
        )

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> torch.Tensor | None:
        if any(one is None for one in gradients):
            return None
        remaining = iter(gradients)
        return wrappers.with_leaves("", ctx.form, lambda *_: next(remaining))


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, make: Callable[[], torch.Tensor], *_: torch.Tensor) -> torch.Tensor:
        wrapper = make()
        ctx.kind, ctx.form = type(wrapper), wrappers.gradient_form(wrapper)
        ctx.set_materialize_grads(False)
        return wrapper

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[torch.Tensor | None, ...]:
        if gradient is None:
            return (None,) * len(ctx.needs_input_grad)
        if not wrappers.fits(gradient, ctx.form):
            raise UsageError(
                f"the gradient of a {ctx.kind.__name__} is a {type(gradient).__name__} that is "
                "unlike its zeros_like, so it can't pass into or out of a block; record the whole "
                "step instead"
            )
        return None, *(leaf for _, leaf in wrappers.leaves("", gradient))


def of(wrapper: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Its carriers, whose gradients reach it. One that requires no gradient has none."""
    if not wrapper.requires_grad:
        return ()
    with torch.enable_grad():
        return _Split.apply(wrapper)  # type: ignore[no-untyped-call,no-any-return]


def join(make: Callable[[], torch.Tensor], carriers: Sequence[torch.Tensor]) -> torch.Tensor:
    """Makes a wrapper whose gradient goes to these carriers."""
    if not any(one.requires_grad for one in carriers):
        return make()
    with torch.enable_grad():
        return _Join.apply(make, *carriers)  # type: ignore[no-untyped-call,no-any-return]


def is_carrier(name: str) -> bool:
    return f".{KEY}." in name


def _members_of(wrapper: torch.Tensor) -> Members:
    return [*wrappers.members_of(wrapper), (KEY, of(wrapper))]


def _assemble(kind: type, members: Members) -> torch.Tensor:
    *rest, (_, carriers) = members
    return join(lambda: wrappers.assemble(kind, rest), carriers)


WRAPPER = Form(_members_of, _assemble)
