"""The private names of PyTorch that the integrations use."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode


def argument_names(operator: Any) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


def gradient_hooks(parameter: torch.Tensor) -> Any:
    """The table that `register_hook` adds to, or None."""
    return parameter._backward_hooks


def unscales_itself(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a GradScaler leaves the scale and the skipping to it, as to a fused one."""
    return getattr(optimizer, "_step_supports_amp_scaling", False)


def mark_as_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Keeps a scheduler from warning that it has been called before its optimizer."""
    vars(optimizer)["_opt_called"] = True
