"""Optimizers make their state at their first step, and on a hit there is none.

So it is made here, for the optimizers whose first step is known to equal a step from zeros.
"""

from typing import Any

import torch

from megaaot._errors import UsageError

# For each state's name: the tensor whose layout it has, which starts as zeros.
Missing = dict[str, torch.Tensor]


def _stock_class(optimizer: torch.optim.Optimizer) -> type | None:
    """A subclass counts, as long as it doesn't step in its own way."""
    stepper = next(kind for kind in type(optimizer).__mro__ if "step" in vars(kind))
    return stepper if stepper in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD) else None


def prepare(name: str, optimizer: torch.optim.Optimizer) -> None:
    """Refuses what isn't supported, and makes the rest capturable."""
    stock = _stock_class(optimizer)
    if stock is None:
        raise UsageError(
            f"{name} is a {type(optimizer).__name__}, whose initial state megaaot doesn't know; "
            "use torch.optim's AdamW, Adam or SGD"
        )
    for group in optimizer.param_groups:
        if stock is torch.optim.SGD and group["momentum"] and group["dampening"]:
            raise UsageError(
                f"{name} has dampening, which SGD skips in its first step; set it to 0"
            )
        if stock is not torch.optim.SGD and not group["capturable"]:
            group["capturable"] = True
        for parameter in group["params"]:
            state = optimizer.state.get(parameter, {})
            if "step" in state and state["step"].device != parameter.device:
                state["step"] = state["step"].to(parameter.device, torch.float32)
    # It would otherwise warn of being capturable when it runs plainly, as it does to be verified.
    optimizer._warned_capturable_if_run_uncaptured = True


def missing_state(
    optimizer: torch.optim.Optimizer, group: dict[str, Any], parameter: torch.Tensor
) -> Missing:
    state = optimizer.state.get(parameter, {})
    if not parameter.requires_grad or any(value is not None for value in state.values()):
        return {}
    like = torch.empty_like(parameter, device="meta", requires_grad=False)
    if isinstance(optimizer, torch.optim.SGD):
        return {"momentum_buffer": like} if group["momentum"] else {}
    is_double = torch.get_default_dtype() == torch.float64 and not group["fused"]
    count = torch.empty((), dtype=torch.float64 if is_double else torch.float32, device="meta")
    moments = ["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if group["amsgrad"] else [])]
    return {"step": count} | dict.fromkeys(moments, like)
