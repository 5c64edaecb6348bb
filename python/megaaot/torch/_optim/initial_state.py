"""Makes the state of PyTorch's own Adam, AdamW and SGD ahead, with their counts on the GPU.

Under a GradScaler only the GPU knows whether a step was taken, so it must do the counting. A hook
hides both from checkpoints.
"""

import sys
import traceback
from typing import Any

import torch

from megaaot.torch import _compat
from megaaot.torch._calls import dtensors, wrappers
from megaaot.torch._compat import ranks
from megaaot.torch._tensors import Tensors


def is_stock(optimizer: torch.optim.Optimizer) -> bool:
    """Whether it has the `step` of one of those, and its first step is a step from zeros."""
    # Through `type` itself, since a metaclass can show other bases and members.
    bases_of, members_of = (vars(type)[name].__get__ for name in ("__mro__", "__dict__"))
    stepper = next(kind for kind in bases_of(type(optimizer)) if "step" in members_of(kind))
    if stepper is torch.optim.SGD:
        return not any(group["dampening"] and group["momentum"] for group in optimizer.param_groups)
    return stepper in (torch.optim.Adam, torch.optim.AdamW)


def has_stepped(state: dict[str, Any]) -> bool:
    """SGD has no count. Its momentum starts as -0.0, which even a gradient of 0 makes +0.0."""
    count, momentum = state.get("step"), state.get("momentum_buffer")
    if isinstance(momentum, torch.Tensor):
        momentum = ranks.local_of(momentum)
        return bool(momentum.any() or not momentum.real.signbit().all())
    return bool(count.any()) if isinstance(count, torch.Tensor) else bool(state)


def _is_for_template() -> bool:
    """Whether torch.distributed.checkpoint is the caller. It loads only the entries that a
    state_dict already has, so it must be shown them all."""
    modules = (
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe())
    )
    return any(name.startswith("torch.distributed.checkpoint") for name in modules)


def _as_if_plain(_: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """Leaves out the state that was made ahead, and puts counts where PyTorch keeps them."""
    is_template = _is_for_template()
    for group in saved["param_groups"]:
        # To maximize, SGD makes a gradient of 0 into -0.0, which looks like no step. A fused one
        # can't resume a group that is only partly started, so it keeps the whole group.
        states = (saved["state"].get(index, {}) for index in group["params"])
        is_hidden = "momentum" in group and group.get("fused") and group["maximize"]
        keeps_all = is_template or (is_hidden and any(map(has_stepped, states)))
        for index in group["params"]:
            state = saved["state"].get(index, {})
            if not (state if keeps_all else has_stepped(state)):
                saved["state"].pop(index, None)
            elif "step" in state and not (group.get("capturable") or group.get("fused")):
                saved["state"][index] = state | {"step": state["step"].cpu()}


@torch.inference_mode(False)
def _filled(parameter: torch.Tensor, value: float) -> torch.Tensor:
    return wrappers.with_leaves("", parameter, lambda _, leaf: torch.full_like(leaf, value))


@torch.inference_mode(False)
def _make_missing(optimizer: Any, group: dict[str, Any], parameter: torch.Tensor) -> None:
    """The arena can start only plain tensors, so a DTensor's moments are made now, and moved."""
    for key, like in missing(optimizer, group, parameter).items():
        is_count = key == "step"
        made = (
            torch.zeros_like(like, device=parameter.device) if is_count else _filled(parameter, 0)
        )
        optimizer.state[parameter][key] = made


def prepare(optimizer: torch.optim.Optimizer) -> None:
    """Moves its counts to the GPU, and makes SGD's momentum."""
    is_sgd = isinstance(optimizer, torch.optim.SGD)
    for group in optimizer.param_groups:
        has_momentum = is_sgd and ("max_momentum" in group or group["momentum"])
        for parameter in group["params"]:
            state = optimizer.state.get(parameter, {})
            if has_momentum and parameter.requires_grad and state.get("momentum_buffer") is None:
                optimizer.state[parameter]["momentum_buffer"] = _filled(parameter, -0.0)
            if dtensors.is_dtensor(parameter):
                _make_missing(optimizer, group, parameter)
            if "step" in state and state["step"].device != parameter.device:
                state["step"] = state["step"].to(parameter.device, torch.float32)
    if _as_if_plain not in _compat.state_dict_post_hooks(optimizer).values():
        optimizer.register_state_dict_post_hook(_as_if_plain, prepend=True)


def missing(
    optimizer: torch.optim.Optimizer, group: dict[str, Any], parameter: torch.Tensor
) -> Tensors:
    """The entries that Adam's state lacks for a parameter, as meta tensors. They start as 0."""
    state = optimizer.state.get(parameter, {})
    if not parameter.requires_grad or isinstance(optimizer, torch.optim.SGD):
        return {}
    like = torch.empty_like(ranks.local_of(parameter), device="meta", requires_grad=False)
    is_double = torch.get_default_dtype() == torch.float64 and not group["fused"]
    count = torch.empty((), dtype=torch.float64 if is_double else torch.float32, device="meta")
    moments = ["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if group["amsgrad"] else [])]
    whole = {"step": count} | dict.fromkeys(moments, like)
    return {key: tensor for key, tensor in whole.items() if state.get(key) is None}
