"""What megaaot replaces in PyTorch. Only `follow_registrations` and `skip_first_step_checks` last;
the others are undone on exit. Those of Dynamo are in `dynamo`."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from megaaot.torch import _compat
from megaaot.torch._compat.release import find

Function = Callable[..., Any]

# How the names of a process group's methods begin, for those that communicate.
_COLLECTIVES = ("all", "_all", "reduce", "_reduce", "broadcast", "gather", "scatter", "barrier")


def follow_registrations(kernels: dict[str, dict[str, Any]]) -> None:
    """From now on, puts each Python kernel that is given to torch.library in `kernels`, as in
    kernels["aten::add"]["Tensor/CUDA"]. The dispatcher never gives one back."""
    register: Any = torch.library.Library.impl

    @functools.wraps(register)
    def impl(self: Any, op_name: Any, fn: Any, dispatch_key: str = "", **options: Any) -> None:
        register(self, op_name, fn, dispatch_key, **options)
        full_name = op_name if isinstance(op_name, str) else op_name.name()
        name, _, overload = full_name.rpartition("::")[2].partition(".")
        kernels[f"{self.ns}::{name}"][f"{overload}/{dispatch_key or self.dispatch_key}"] = fn

    torch.library.Library.impl = impl  # type: ignore[method-assign]


def skip_first_step_checks(optimizer: torch.optim.Optimizer) -> None:
    """Sets the flags that an optimizer's first step would.

    Otherwise it would warn of being capturable when it runs plainly, a scheduler would warn that it
    has never stepped, and fused SGD's steps before and after its check would have two keys."""
    vars(optimizer).update(_warned_capturable_if_run_uncaptured=True, _opt_called=True)
    if "_need_device_dtype_check_for_fused" in vars(optimizer):
        vars(optimizer)["_need_device_dtype_check_for_fused"] = False


@contextlib.contextmanager
def replacing(holder: dict[str, Any], **entries: Any) -> Iterator[None]:
    """Assigns the entries, and on exit puts those keys back as they were."""
    before = {key: holder[key] for key in entries if key in holder}
    holder.update(entries)
    try:
        yield
    finally:
        for key in entries.keys() - before.keys():
            del holder[key]
        holder.update(before)


@contextlib.contextmanager
def replacing_updates(adam: Function, sgd: Function) -> Iterator[None]:
    """Has Adam, AdamW and SGD call these for their arithmetic."""
    with (
        replacing(vars(sys.modules["torch.optim.adam"]), adam=adam),
        replacing(vars(sys.modules["torch.optim.sgd"]), sgd=sgd),
    ):
        yield


def replacing_overflow_check(
    scaler: Any, step: Function
) -> contextlib.AbstractContextManager[None]:
    """Has `scaler.step` call `step(optimizer, flags, ...)`, where it would wait to read its flags
    of overflow. What the scaler notes meanwhile is dropped on exit."""

    def maybe_step(optimizer: Any, state: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        return step(optimizer, state["found_inf_per_device"].values(), *args, **kwargs)

    progress = _compat.scaler_progress(scaler).copy()
    return replacing(vars(scaler), _maybe_opt_step=maybe_step, _per_optimizer_states=progress)


@contextlib.contextmanager
def without_scheduler_wrappers(optimizers: Iterable[torch.optim.Optimizer]) -> Iterator[None]:
    wrapped = map(vars, filter(_compat.has_scheduler_wrapper, optimizers))
    hidden = [(own, own.pop("step")) for own in wrapped]
    try:
        yield
    finally:
        for own, wrapper in hidden:
            own["step"] = wrapper


def wrapping_backward(wrapper: Function) -> contextlib.AbstractContextManager[None]:
    """Has each backward pass call `wrapper(run, roots, ...)`, which is to call `run`."""
    run = find("torch.autograd:_engine_run_backward")
    wrapped = torch.compiler.disable(lambda *args, **kwargs: wrapper(run, *args, **kwargs))
    return replacing(vars(torch.autograd), _engine_run_backward=wrapped)


@contextlib.contextmanager
def shadowing_grad(get: Function, put: Function) -> Iterator[None]:
    """Has each read of a tensor's `grad` call `get`, and each assignment or deletion `put`."""
    type.__setattr__(torch.Tensor, "grad", property(*map(torch.compiler.disable, (get, put, put))))
    try:
        yield
    finally:
        del torch.Tensor.grad


@contextlib.contextmanager
def replacing_collectives(replacement: Function) -> Iterator[None]:
    """Has each collective that is made from Python call this instead."""
    kind = torch.distributed.ProcessGroup
    with contextlib.ExitStack() as undo:
        for name, method in list(vars(kind).items()):
            if name.startswith((*_COLLECTIVES, "send", "recv")):
                undo.callback(setattr, kind, name, method)
                setattr(kind, name, replacement)
        yield
