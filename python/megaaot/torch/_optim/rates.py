"""The settings of Adam and SGD that can be scheduled. A graph reads them from the state."""

from dataclasses import dataclass
from typing import Any

import torch

from megaaot._errors import UsageError
from megaaot.torch import _tensors
from megaaot.torch._optim import entries

# What schedulers keep in a group for their own use.
SCHEDULER_KEYS = frozenset(
    ["initial_lr", "max_lr", "min_lr", "swa_lr", "base_momentum", "max_momentum"]
)
_ADAM = [("lr", None), ("weight_decay", None), ("betas", 0), ("betas", 1), ("eps", None)]
_SGD = [("lr", None), ("weight_decay", None), ("momentum", None)]


@dataclass
class Rate:
    """One setting of a group."""

    optimizer: str
    entry: entries.Entry
    group: dict[str, Any]
    # The optimizer's own, so that all its steps share it: "tensor", and the "value" that it holds.
    store: dict[str, Any]
    # Reading the others from the GPU takes slower kernels, so they are baked until they change.
    is_always_live: bool

    @property
    def name(self) -> str:
        return self.entry._replace(item=self.entry.item or None).name(self.optimizer)

    def assigned(self) -> Any:
        _, _, key, item = self.entry
        return self.group[key] if item is None else self.group[key][item]

    def is_replaced(self) -> bool:
        """Whether a recording has put its tensor in the group, bare or wrapped, for the number."""
        value = self.assigned()
        return value is self.store.get("tensor") or not entries.is_scalar(value)

    def is_off(self) -> bool:
        """Whether it is a momentum or a weight decay of 0, whose work another graph leaves out."""
        return self.entry.key in ("momentum", "weight_decay") and bool(self.assigned() == 0)

    def is_on_host(self) -> bool:
        value = self.assigned()
        return not (isinstance(value, torch.Tensor) and _tensors.on_gpu(value))

    def send(self) -> None:
        try:
            value = float(self.assigned())
        except (TypeError, ValueError):
            raise UsageError(f"{self.name} is {self.assigned()!r}; assign it a number") from None
        if value != self.store.get("value"):
            self.store["tensor"].fill_(value)
            self.store["value"] = value


def _is_always_live(group: dict[str, Any], key: str, item: int | None) -> bool:
    is_momentum = key == "momentum" or item == 0
    # OneCycleLR and CyclicLR leave this mark when they cycle the momentum too.
    if key == "lr" or (is_momentum and "max_momentum" in group):
        return True
    has_own_kernels = group["fused"] or group.get("capturable")
    is_wide = all(parameter.itemsize >= 4 for parameter in group["params"])
    return (is_momentum or key == "weight_decay") and is_wide and not has_own_kernels


def rates_of(name: str, optimizer: torch.optim.Optimizer) -> list[Rate]:
    stores = vars(optimizer).setdefault("_megaaot_rates", {})
    rates = []
    for index, group in enumerate(optimizer.param_groups):
        for key, item in _SGD if isinstance(optimizer, torch.optim.SGD) else _ADAM:
            entry = entries.Entry(entries.GROUP, index, key, item)
            store = stores.setdefault((index, key, item), {})
            rates.append(Rate(name, entry, group, store, _is_always_live(group, key, item)))
    return [rate for rate in rates if rate.is_on_host()]
