"""The settings that schedulers assign. A graph reads them from tensors in the state."""

from dataclasses import dataclass
from typing import Any

import torch

from megaaot._errors import UsageError
from megaaot.torch import _tensors

# What schedulers keep in a group for their own use.
SCHEDULER_KEYS = frozenset(
    ["initial_lr", "max_lr", "min_lr", "swa_lr", "base_momentum", "max_momentum"]
)


@dataclass
class Rate:
    """A group's "lr", its "momentum", or the first of its "betas"."""

    name: str
    group: dict[str, Any]
    key: str
    # The optimizer's own, so that all its steps share it: "tensor", and the "value" that it holds.
    store: dict[str, Any]

    def assigned(self) -> Any:
        return self.group[self.key][0] if self.key == "betas" else self.group[self.key]

    def with_value(self, value: Any) -> Any:
        return (value, self.group[self.key][1]) if self.key == "betas" else value

    def is_off(self) -> bool:
        """Whether it is a momentum of 0. SGD then leaves its buffers alone, in another graph."""
        return self.key == "momentum" and bool(self.assigned() == 0)

    def is_on_host(self) -> bool:
        value = self.assigned()
        return not (isinstance(value, torch.Tensor) and _tensors.on_gpu(value))

    def baked(self) -> object:
        """The part of the setting that still shapes the graph."""
        return self.group[self.key][1] if self.key == "betas" else self.is_off()

    def send(self) -> None:
        try:
            value = float(self.assigned())
        except (TypeError, ValueError):
            raise UsageError(f"{self.name} is {self.assigned()!r}; assign it a number") from None
        if value != self.store.get("value"):
            self.store["tensor"].fill_(value)
            self.store["value"] = value


def rates_of(name: str, optimizer: torch.optim.Optimizer) -> list[Rate]:
    stores = vars(optimizer).setdefault("_megaaot_rates", {})
    rates = []
    for index, group in enumerate(optimizer.param_groups):
        # OneCycleLR and CyclicLR leave this mark when they cycle the momentum too.
        cycled = ["betas" if "betas" in group else "momentum"] if "max_momentum" in group else []
        for key in ["lr", *cycled]:
            store = stores.setdefault((index, key), {})
            rates.append(Rate(f"{name}.{index}.{key}", group, key, store))
    return [rate for rate in rates if rate.is_on_host()]
