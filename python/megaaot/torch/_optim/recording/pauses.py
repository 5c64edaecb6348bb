"""Describes a call of an optimizer's step, so that a launch can make it between two graphs."""

import dis
import inspect
import sys
import traceback
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch

from megaaot._errors import UsageError
from megaaot._native.library import Layout
from megaaot.torch import _compat, _tensors
from megaaot.torch._calls import wrappers
from megaaot.torch._optim import plan

_PLAIN = (type(None), bool, int, float, str)
# A launch sets these again for the step. Any other switch must be as the call found it.
_REPEATED = ("grad", "autocast", "autocast_dtype", "host_autocast", "host_autocast_dtype")
_SCALERS_ATTRIBUTES = ("grad_scale", "found_inf")


def refusal(name: str, why: str, problem: str, cure: str) -> UsageError:
    return UsageError(f"{name} must run between two graphs, since {why}, but {problem}; {cure}")


OUTSIDE = "record only the backward pass, and call the optimizer between steps"


def switches() -> dict[str, object]:
    return {name: read() for name, read in _compat.SWITCHES.items() if name not in _REPEATED}


def _layout(name: str, tensor: torch.Tensor) -> Layout:
    is_dense = type(tensor) in _tensors.PLAIN_CLASSES and tensor.layout == torch.strided
    if not is_dense or not _tensors.is_as_stored(tensor):
        raise UsageError(
            f"the gradient of {name} isn't a plain, dense tensor, so it can't be given to an "
            f"optimizer between two graphs; {OUTSIDE}"
        )
    size = _tensors.span(tensor) if tensor.numel() else 0
    return _tensors.layout_of(name, "state", tensor)._replace(bytes=size)


def _gradient_layouts(name: str, parameter: torch.Tensor, gradient: torch.Tensor) -> list[Layout]:
    """One for each of its leaves, from which a launch makes it again."""
    if not wrappers.fits(gradient, wrappers.gradient_form(parameter)):
        raise UsageError(
            f"the gradient of {name} is a {type(gradient).__name__} that is unlike "
            f"zeros_like({name}), so it can't be given to an optimizer between two graphs; "
            "use a plain parameter"
        )
    return [_layout(*leaf) for leaf in wrappers.leaves(name, gradient)]


def _argument(value: Any) -> plan.Argument | None:
    if isinstance(value, torch.Tensor) and _tensors.on_gpu(value):
        return [plan.TENSOR, _layout("argument", value)]
    return [plan.VALUE, value] if type(value) in _PLAIN else None


def _is_result_used() -> bool:
    """False if the caller of `step` drops what it returns. PyTorch's own frames only pass it on."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in ("megaaot", "torch"):
            later = (
                one for one in dis.get_instructions(frame.f_code) if one.offset > frame.f_lasti
            )
            return next(later).opname != "POP_TOP"
    return True


def closure_among(args: Any, kwargs: dict[str, Any]) -> Callable[[], Any] | None:
    closure = kwargs.get("closure", args[0] if args else None)
    return closure if callable(closure) else None


def check_closure(name: str, why: str, optimizer: Any) -> None:
    """One that can't do without its closure, as LBFGS can't, calls it again and again."""
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise refusal(name, why, "it calls its closure as often as it needs", OUTSIDE)


def check_place(
    name: str, why: str, optimizer: Any, before: dict[str, object], attributes: dict[str, Any]
) -> None:
    """Refuses what the step has set for the optimizer and a launch wouldn't. `before` are the
    switches at the start of the call, and `attributes` the optimizer's."""
    for switch in (one for one, value in switches().items() if value != before[one]):
        problem = f"the step has changed PyTorch's setting '{switch}' by then"
        raise refusal(name, why, problem, "set that outside the step")
    for key, value in vars(optimizer).items():
        if value is not attributes.get(key, attributes) and key not in _SCALERS_ATTRIBUTES:
            raise refusal(name, why, f"the step assigns its {key} first", "do that between steps")
        is_scaler = issubclass(type(value), torch.GradScaler) and value.is_enabled()
        if is_scaler and _compat.scaler_progress(value):
            raise refusal(name, why, "the step has already unscaled its gradients", OUTSIDE)


def reached_from(optimizer: Any, held_by: Callable[[list[Any]], Any]) -> Any:
    """By id: what it holds, and the globals that its hooks and its methods name."""
    members = [one for kind in type(optimizer).__mro__ for one in vars(kind).values()]
    found = held_by([optimizer, *members]).values()
    functions = [one for one in found if type(one) is types.FunctionType]
    named = [one.__globals__.get(name) for one in functions for name in one.__code__.co_names]
    return held_by([optimizer, *named])


def describe(
    name: str,
    why: str,
    optimizer: Any,
    call: tuple[Any, dict[str, Any]],
    loss: Any,
    parameters: Mapping[str, torch.Tensor],
    is_skippable: bool,
) -> plan.Pause:
    """`loss` is what the call's closure has returned. A step `is_skippable` by a GradScaler."""
    closure = closure_among(*call)

    def argument(value: Any) -> plan.Argument:
        if closure is not None and value is closure:
            return [plan.CLOSURE, _argument(loss) or [plan.VALUE, None]]
        if (encoded := _argument(value)) is None:
            raise refusal(name, why, f"its step is given a {type(value).__name__}", OUTSIDE)
        return encoded

    # Not through the attribute, which would count as a read of every parameter's gradient.
    gradients = {key: _compat.TENSOR_FIELDS["grad"].__get__(p) for key, p in parameters.items()}
    given = {key: vars(optimizer)[key] for key in _SCALERS_ATTRIBUTES if key in vars(optimizer)}
    kind = next(iter(parameters.values())).device.type if parameters else "cuda"
    return plan.Pause(
        optimizer=name,
        why=why,
        gradients=[
            layout
            for key, one in gradients.items()
            if one is not None
            for layout in _gradient_layouts(key, parameters[key], one)
        ],
        arguments=list(map(argument, call[0])),
        keywords={key: argument(one) for key, one in call[1].items()},
        attributes={} if is_skippable else {key: argument(one) for key, one in given.items()},
        overflow=_layout("overflow", given["found_inf"]) if is_skippable else None,
        has_grad=torch.is_grad_enabled(),
        autocast=(
            str(torch.get_autocast_dtype(kind)).removeprefix("torch.")
            if torch.is_autocast_enabled(kind)
            else None
        ),
        is_result_used=_is_result_used(),
    )


class HiddenState:
    """Takes the place of a paused optimizer's state, which the rest of the step can't follow."""

    def __init__(self, name: str, why: str) -> None:
        self._name, self._why = name, why

    def _refuse(self, *_: Any) -> Any:
        cure = "read that between steps"
        raise refusal(self._name, self._why, "the step reads its state", cure)

    __getattr__ = __getitem__ = __iter__ = __len__ = __contains__ = _refuse
