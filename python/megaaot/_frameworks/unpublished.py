"""The private names of PyTorch that the integrations use."""

from typing import Any

import torch
from torch.optim.optimizer import _global_optimizer_pre_hooks
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode


def arguments_of(operator: Any) -> dict[str, bool]:
    """Whether it writes to each, by name and in order."""
    listed = operator._schema.arguments
    return {one.name: bool(one.alias_info and one.alias_info.is_write) for one in listed}


def gradient_hooks(parameter: torch.Tensor) -> list[dict[int, Any]]:
    """Its tables of hooks that aren't empty."""
    return list(filter(None, [parameter._backward_hooks, parameter._post_accumulate_grad_hooks]))


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_pre_hooks or module._forward_hooks)


def has_hooks_before_step(optimizer: torch.optim.Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or _global_optimizer_pre_hooks)


def unscales_itself(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a GradScaler leaves the scale and the skipping to it, as to a fused one."""
    return getattr(optimizer, "_step_supports_amp_scaling", False)


def mark_as_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Keeps a scheduler from warning that it has been called before its optimizer."""
    vars(optimizer)["_opt_called"] = True
