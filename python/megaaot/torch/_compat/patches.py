"""What megaaot replaces in PyTorch. What a context manager replaces is put back on exit, and the
rest lasts. Those of Dynamo are in `dynamo`."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from megaaot.torch import _compat
from megaaot.torch._compat.release import bind, find

Function = Callable[..., Any]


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


def check_sharing(check: Callable[[int], None]) -> None:
    """From now on, calls `check` with a GPU storage's address before another process gets it."""
    share = bind("torch:UntypedStorage._share_cuda_")

    def checked(storage: torch.UntypedStorage, *args: Any, **kwargs: Any) -> Any:
        check(storage.data_ptr())
        return share(storage, *args, **kwargs)

    type.__setattr__(torch.UntypedStorage, "_share_cuda_", checked)


def skip_first_step_checks(optimizer: torch.optim.Optimizer) -> None:
    """Sets the flags that an optimizer's first step would.

    Otherwise it would warn of being capturable when it runs plainly, a scheduler would warn that it
    has never stepped, and fused SGD's steps before and after its check would have two keys."""
    vars(optimizer).update(_warned_capturable_if_run_uncaptured=True, _opt_called=True)
    if "_need_device_dtype_check_for_fused" in vars(optimizer):
        vars(optimizer)["_need_device_dtype_check_for_fused"] = False


def patch_as_compile_does() -> None:
    """Makes the changes to PyTorch's optimizers and distributions that torch.compile makes at once,
    and imports no compiler for it. A process that compiles and one that hits then have one key."""
    find("torch._dynamo.eval_frame:TorchPatcher.patch")()


@contextlib.contextmanager
def replacing(holder: dict[str, Any], key: str, value: Any) -> Iterator[None]:
    """Assigns an entry, and on exit restores or removes it."""
    before = {key: holder[key]} if key in holder else {}
    holder[key] = value
    try:
        yield
    finally:
        if before:
            holder.update(before)
        else:
            del holder[key]


@contextlib.contextmanager
def replacing_updates(adam: Function, sgd: Function) -> Iterator[None]:
    """Has Adam, AdamW and SGD call these for their arithmetic."""
    with (
        replacing(vars(sys.modules["torch.optim.adam"]), "adam", adam),
        replacing(vars(sys.modules["torch.optim.sgd"]), "sgd", sgd),
    ):
        yield


def _step_unless_overflow(optimizer: Any, state: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
    optimizer.found_inf = sum(state["found_inf_per_device"].values())
    try:
        return optimizer.step(*args, **kwargs)
    finally:
        del optimizer.found_inf


@contextlib.contextmanager
def replacing_overflow_check(scaler: Any) -> Iterator[None]:
    """Has a scaler give its flag of overflow to any optimizer as `found_inf`, as it does to a fused
    one, and not read it on the host. What the scaler notes meanwhile is dropped on exit."""
    with (
        replacing(vars(scaler), "_maybe_opt_step", _step_unless_overflow),
        replacing(vars(scaler), "_per_optimizer_states", _compat.scaler_progress(scaler).copy()),
    ):
        yield


@contextlib.contextmanager
def without_scheduler_wrappers(optimizers: Iterable[torch.optim.Optimizer]) -> Iterator[None]:
    """Takes them off meanwhile, so that jobs with any schedule, or none, have one read list."""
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
    return replacing(vars(torch.autograd), "_engine_run_backward", wrapped)


@contextlib.contextmanager
def shadowing_grad(get: Function, put: Function) -> Iterator[None]:
    """Has each read of a tensor's `grad` call `get`, and each assignment or deletion `put`."""
    type.__setattr__(torch.Tensor, "grad", property(*map(torch.compiler.disable, (get, put, put))))
    try:
        yield
    finally:
        del torch.Tensor.grad


def telling_of_capture(answer: Callable[[], bool]) -> contextlib.AbstractContextManager[None]:
    """Has torch.cuda.is_current_stream_capturing call this instead."""
    _compat.leave_alone([answer.__code__])
    return replacing(vars(torch.cuda), "is_current_stream_capturing", answer)
