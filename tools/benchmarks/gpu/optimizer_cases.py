"""The optimizers that the survey tries, each with the settings that it schedules.

A case gives a model's optimizers, and a schedule to call with the step's number before each step.
"""

import functools
import importlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

Case = Callable[[nn.Module], tuple[list[Optimizer], Callable[[int], None]]]

_SCHEDULED = ("lr", "weight_decay", "momentum")


def _scheduled(*optimizers: Optimizer) -> tuple[list[Optimizer], Callable[[int], None]]:
    """Gives the rate, the weight decay and the momentum a new value at every step."""
    groups = [(group, dict(group)) for one in optimizers for group in one.param_groups]

    def schedule(step: int) -> None:
        for group, first in groups:
            share = 1 - 0.03 * step
            group.update({key: first[key] * share for key in _SCHEDULED if key in first})
            if "betas" in first:
                group["betas"] = (first["betas"][0] * share, *first["betas"][1:])

    return list(optimizers), schedule


def _split(model: nn.Module) -> tuple[list[Tensor], list[Tensor]]:
    """The matrices, and the rest."""
    parameters = list(model.parameters())
    return [p for p in parameters if p.dim() == 2], [p for p in parameters if p.dim() != 2]


def _alone(kind: Callable[..., Optimizer], **settings: Any) -> Case:
    return lambda model: _scheduled(kind(model.parameters(), **{"lr": 0.01} | settings))


def _beside_adamw(kind: Callable[..., Optimizer]) -> Case:
    def case(model: nn.Module) -> tuple[list[Optimizer], Callable[[int], None]]:
        matrices, rest = _split(model)
        return _scheduled(kind(matrices, lr=0.02), torch.optim.AdamW(rest, lr=0.01))

    return case


def _from_timm(name: str, *args: Any, **settings: Any) -> Any:
    return getattr(importlib.import_module("timm.optim"), name)(*args, **settings)


def _lookahead(parameters: Iterable[Tensor], lr: float) -> Any:
    return _from_timm("Lookahead", torch.optim.AdamW(parameters, lr=lr), k=3)


@torch.compile(dynamic=False, fullgraph=True)
def _muon_update(
    weights: Tensor, gradients: Tensor, mean: Tensor, momentum: Tensor, rate: Tensor, decay: Tensor
) -> None:
    mean.lerp_(gradients, 1 - momentum)
    x = gradients.lerp(mean, momentum).bfloat16()
    x = x / (x.norm(dim=(-2, -1), keepdim=True) + 1e-7)
    for _ in range(3):
        square = x @ x.mT
        x = 3.4445 * x + (2.0315 * square @ square - 4.775 * square) @ x
    weights.mul_(1 - rate * decay).sub_(rate * x.to(weights.dtype))


class CompiledMuon(Optimizer):
    """It stacks the matrices of each shape, and gives its settings to one compiled function as
    scalar CPU tensors, so that a new value needs no new code."""

    def __init__(self, parameters: Iterable[Tensor], lr: float) -> None:
        by_shape: dict[torch.Size, list[Tensor]] = {}
        for parameter in parameters:
            by_shape.setdefault(parameter.shape, []).append(parameter)
        groups = [{"params": alike} for alike in by_shape.values()]
        super().__init__(groups, {"lr": lr, "momentum": 0.95, "weight_decay": 0.1})
        self.momentum, self.rate, self.decay = (torch.tensor(0.0, device="cpu") for _ in range(3))

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights = torch.stack(group["params"])
            state = self.state[group["params"][0]]
            if not state:
                state["mean"] = torch.zeros_like(weights)
            self.momentum.fill_(group["momentum"])
            self.rate.fill_(group["lr"] * max(1, weights.shape[-2] / weights.shape[-1]) ** 0.5)
            self.decay.fill_(group["weight_decay"])
            gradients = torch.stack([parameter.grad for parameter in group["params"]])
            _muon_update(weights, gradients, state["mean"], self.momentum, self.rate, self.decay)
            for parameter, new in zip(group["params"], weights, strict=True):
                parameter.copy_(new)


CASES: dict[str, Case] = {
    "Adadelta": _alone(torch.optim.Adadelta, lr=1.0, weight_decay=0.01),
    "Adafactor": _alone(torch.optim.Adafactor, weight_decay=0.01),
    "Adagrad": _alone(torch.optim.Adagrad, weight_decay=0.01, lr_decay=0.01),
    "Adam": _alone(torch.optim.Adam, weight_decay=0.01),
    "AdamW": _alone(torch.optim.AdamW),
    "Adamax": _alone(torch.optim.Adamax, weight_decay=0.01),
    "ASGD": _alone(torch.optim.ASGD, weight_decay=0.01),
    "NAdam": _alone(torch.optim.NAdam, weight_decay=0.01),
    "RAdam": _alone(torch.optim.RAdam, weight_decay=0.01),
    "RMSprop": _alone(torch.optim.RMSprop, lr=0.001, weight_decay=0.01, momentum=0.9),
    "Rprop": _alone(torch.optim.Rprop),
    "SGD": _alone(torch.optim.SGD, lr=0.1, weight_decay=0.01, momentum=0.9),
    "SGD-dampened": _alone(torch.optim.SGD, lr=0.1, momentum=0.9, dampening=0.5),
    "Muon+AdamW": _beside_adamw(torch.optim.Muon),
    "compiled-Muon+AdamW": _beside_adamw(CompiledMuon),
    "timm-Lion": _alone(functools.partial(_from_timm, "Lion"), lr=0.001, weight_decay=0.1),
    "timm-Lamb": _alone(functools.partial(_from_timm, "Lamb")),
    "timm-Lookahead": _alone(_lookahead),
}
