"""The optimizers and GradScalers of a state, and the tensors that they add to it."""

from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from megaaot._errors import UsageError
from megaaot.torch import _compat, _tensors
from megaaot.torch._calls.trees import nested_tensors
from megaaot.torch._optim import initial_state
from megaaot.torch._optim.rates import Rate, rates_of

# Where a tensor that is yet to be made will be put: a dict and a key.
Home = tuple[dict[str, Any], str]


class State(Protocol):
    names: dict[int, str]  # of its tensors, by id

    def add(self, name: str, role: str, tensor: torch.Tensor) -> None: ...

    def add_unmade(self, name: str, like: torch.Tensor, home: Home) -> None: ...


@dataclass
class Optimizers:
    by_name: dict[str, torch.optim.Optimizer] = field(default_factory=dict)
    rates: list[Rate] = field(default_factory=list)
    scalers: dict[str, Any] = field(default_factory=dict)

    def accept(self, name: str, value: object) -> bool:
        """Takes an object of the user's `state` if it belongs here, and returns whether it does."""
        if isinstance(value, torch.optim.lr_scheduler.LRScheduler):
            raise UsageError(
                f"{name} is a scheduler; leave it out of `state`, and call it between steps"
            )
        if isinstance(value, torch.optim.Optimizer):
            self.by_name[name] = value
        elif isinstance(value, torch.GradScaler) and value.is_enabled():
            self.scalers[name] = value
        return isinstance(value, torch.optim.Optimizer | torch.GradScaler)

    def send_rates(self) -> None:
        for rate in self.rates:
            rate.send()

    def add_optimizers_to(self, state: State) -> None:
        for name, optimizer in self.by_name.items():
            initial_state.prepare(name, optimizer)
            for index, group in enumerate(optimizer.param_groups):
                for key, value in group.items():
                    for path, tensor in nested_tensors(f"{name}.{index}.{key}", value):
                        if key == "params" or _tensors.on_gpu(tensor):
                            state.add(path, "parameter" if key == "params" else "state", tensor)
                for parameter in group["params"]:
                    prefix = f"{name}.{state.names[id(parameter)]}"
                    for key, like in initial_state.missing(optimizer, group, parameter).items():
                        state.add_unmade(f"{prefix}.{key}", like, (optimizer.state[parameter], key))
                    for path, tensor in nested_tensors(prefix, optimizer.state.get(parameter)):
                        state.add(path, "state", tensor)
            for rate in rates_of(name, optimizer):
                self.rates.append(rate)
                if "tensor" in rate.store:
                    state.add(rate.name, "state", rate.store["tensor"])
                else:
                    like = torch.empty((), dtype=torch.float64, device="meta")
                    state.add_unmade(rate.name, like, (rate.store, "tensor"))

    def add_scalers_to(self, state: State, device: torch.device) -> None:
        for name, scaler in self.scalers.items():
            self._check_scaler(name, scaler)
            scale, tracker = _compat.scaler_tensors(scaler, device)
            state.add(f"{name}.scale", "state", scale)
            state.add(f"{name}.growth_tracker", "state", tracker)

    def _check_scaler(self, name: str, scaler: Any) -> None:
        if type(scaler) not in (torch.GradScaler, torch.cuda.amp.GradScaler):
            raise UsageError(
                f"{name} is a {type(scaler).__name__}; use torch.amp.GradScaler itself"
            )
        for other, optimizer in self.by_name.items():
            has_hooks = any(getattr(optimizer, table) for table in _compat.STEP_HOOKS)
            if has_hooks and not optimizer.defaults["fused"]:
                raise UsageError(
                    f"{other} has step hooks, which a graph can't skip when {name} skips a step; "
                    "remove them, or use fused=True, whose hooks always run"
                )
