"""Has the framework's own DDP average the gradients that a recording has made.

The recording is of the model inside, and has no collectives. So each rank loads its own, and ranks
may run different shapes and paths. DDP is then taken through a pass that computes nothing. It keeps
its buckets, its hooks and its rules for unused parameters, but overlaps no backward pass.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from megaaot import UsageError
from megaaot._frameworks.patching import replacing
from megaaot._frameworks.unpublished import gradient_hooks


class _Idle(torch.autograd.Function):
    """Its backward pass reaches each parameter, and adds nothing to its gradient."""

    @staticmethod
    def forward(context: Any, *parameters: torch.Tensor) -> torch.Tensor:
        context.count = len(parameters)
        return parameters[0].new_zeros(())

    @staticmethod
    def backward(context: Any, *_: torch.Tensor) -> Any:
        return (None,) * context.count


def _behind_launch(result: torch.Tensor, undo: contextlib.ExitStack) -> torch.Tensor:
    """Has each parameter's part of the idle pass wait for the work that is queued now.

    DDP reads the gradients on the stream that was current when DDP was constructed, and Lightning
    constructs it on a side stream. Autograd makes one stream wait for another only when a gradient
    passes between them, and the idle pass has no gradients.
    """
    if result.is_cuda and result.grad_fn is not None:
        launched = torch.cuda.current_stream(result.device).record_event()
        for accumulator, _ in result.grad_fn.next_functions:
            if accumulator is not None:
                undo.enter_context(accumulator.register_prehook(lambda _: launched.wait()))
    return result


class _StandIn:
    """Is the module in all but its call."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def __call__(self, forward: Callable[[], Any]) -> Any:
        return forward()


class Ranks:
    """`model` is the one to record. Without DDP, the methods do nothing."""

    def __init__(self, wrapped: torch.nn.Module) -> None:
        self._wrapper = wrapped if isinstance(wrapped, DistributedDataParallel) else None
        self.model: torch.nn.Module = wrapped if self._wrapper is None else self._wrapper.module
        if self._wrapper is not None and any(
            isinstance(one, torch.nn.SyncBatchNorm) for one in self.model.modules()
        ):
            raise UsageError(
                "a recording can't hold SyncBatchNorm's collectives; use a plain batch norm"
            )

    def _call(self, wrapper: DistributedDataParallel, forward: Callable[[], Any]) -> Any:
        with replacing(wrapper, module=_StandIn(self.model)):
            return wrapper(forward)

    def share_buffers(self) -> None:
        """Before a forward pass. DDP broadcasts them if the last pass was averaged."""
        if self._wrapper is not None:
            with self._wrapper.no_sync():
                self._call(self._wrapper, lambda: None)

    def average(self) -> None:
        """After a backward pass. It does nothing under DDP's `no_sync`."""
        if self._wrapper is None or not self._wrapper.require_backward_grad_sync:
            return
        used = [one for one in self.model.parameters() if one.grad is not None]
        idle: Callable[..., torch.Tensor] = _Idle.apply
        with torch.enable_grad(), contextlib.ExitStack() as undo:
            # The recording has run the parameters' own hooks, and this pass would again.
            for hooks in (table for one in used for table in gradient_hooks(one)):
                undo.callback(hooks.update, dict(hooks))
                hooks.clear()
            self._call(self._wrapper, lambda: _behind_launch(idle(*used), undo)).backward()
