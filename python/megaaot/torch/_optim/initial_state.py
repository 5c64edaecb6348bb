"""Makes the state that an optimizer would make at its first step, since a hit never runs that step.

That is done for the optimizers whose first step is known to equal a step from zeros. The others
are refused. A hook hides the state that was made ahead from checkpoints.
"""

import sys
import traceback
from typing import Any

import torch

from megaaot._errors import UsageError
from megaaot.torch import _compat
from megaaot.torch._compat import patches
from megaaot.torch._tensors import Tensors


def _stock_class(optimizer: torch.optim.Optimizer) -> type | None:
    """The supported class whose `step` the optimizer uses, or None."""
    # Through `type` itself, since a metaclass can show other bases and members.
    bases_of, members_of = (vars(type)[name].__get__ for name in ("__mro__", "__dict__"))
    stepper = next(kind for kind in bases_of(type(optimizer)) if "step" in members_of(kind))
    return stepper if stepper in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD) else None


def has_stepped(state: dict[str, Any]) -> bool:
    witness = state.get("step", state.get("momentum_buffer"))
    return bool(witness.any()) if isinstance(witness, torch.Tensor) else bool(state)


def _is_for_template() -> bool:
    """Whether torch.distributed.checkpoint is the caller. It loads only the entries that a
    state_dict already has, so it must be shown them all."""
    modules = (
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe())
    )
    return any(name.startswith("torch.distributed.checkpoint") for name in modules)


def _as_if_plain(_: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """Leaves out the state that was made ahead, and puts counts where PyTorch keeps them."""
    keeps_all = _is_for_template()
    for group in saved["param_groups"]:
        for index in group["params"]:
            state = saved["state"].get(index, {})
            if not (state if keeps_all else has_stepped(state)):
                saved["state"].pop(index, None)
            elif "step" in state and not (group.get("capturable") or group.get("fused")):
                saved["state"][index] = state | {"step": state["step"].cpu()}


def _check_group(name: str, stock: type, group: dict[str, Any]) -> None:
    if stock is torch.optim.SGD and group["dampening"] and group["momentum"]:
        raise UsageError(f"{name} has dampening, which SGD skips in its first step; set it to 0")
    if group["differentiable"]:
        raise UsageError(f"{name} is differentiable, and a graph keeps no history; turn that off")
    if any(p.grad is not None and not p.requires_grad for p in group["params"]):
        raise UsageError(
            f"{name} has a frozen parameter that still holds a gradient; call zero_grad() first"
        )


def prepare(name: str, optimizer: torch.optim.Optimizer) -> None:
    """Refuses what isn't supported, and moves the rest's counts to the GPU."""
    stock = _stock_class(optimizer)
    if stock is None:
        raise UsageError(
            f"{name} is a {type(optimizer).__name__}, whose initial state megaaot doesn't know; "
            "use torch.optim's AdamW, Adam or SGD, or leave it out of `state` and call it between "
            "steps"
        )
    for group in optimizer.param_groups:
        _check_group(name, stock, group)
        for parameter in group["params"]:
            state = optimizer.state.get(parameter, {})
            if "step" in state and state["step"].device != parameter.device:
                state["step"] = state["step"].to(parameter.device, torch.float32)
    if _as_if_plain not in _compat.state_dict_post_hooks(optimizer).values():
        optimizer.register_state_dict_post_hook(_as_if_plain, prepend=True)
    patches.skip_first_step_checks(optimizer)


def missing(
    optimizer: torch.optim.Optimizer, group: dict[str, Any], parameter: torch.Tensor
) -> Tensors:
    """The entries that a parameter's state lacks, as meta tensors. Each starts as zeros."""
    state = optimizer.state.get(parameter, {})
    if not parameter.requires_grad:
        return {}
    like = torch.empty_like(parameter, device="meta", requires_grad=False)
    if isinstance(optimizer, torch.optim.SGD):
        whole = {"momentum_buffer": like} if "max_momentum" in group or group["momentum"] else {}
    else:
        is_double = torch.get_default_dtype() == torch.float64 and not group["fused"]
        count = torch.empty((), dtype=torch.float64 if is_double else torch.float32, device="meta")
        moments = ["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if group["amsgrad"] else [])]
        whole = {"step": count} | dict.fromkeys(moments, like)
    return {key: tensor for key, tensor in whole.items() if state.get(key) is None}
