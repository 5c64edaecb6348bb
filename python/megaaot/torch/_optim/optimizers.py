"""The optimizers and GradScalers of a state: the way that each is run, and its tensors."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from megaaot._errors import UsageError
from megaaot.torch import _compat, _tensors
from megaaot.torch._calls.trees import nested_tensors
from megaaot.torch._compat import optim, patches, ranks
from megaaot.torch._optim import entries, initial_state, wrappers
from megaaot.torch._optim.entries import ATTRIBUTE, GROUP, Entry
from megaaot.torch._optim.held import Held, State
from megaaot.torch._optim.held import Home as Home
from megaaot.torch._optim.rates import Rate, rates_of

_SKIPPED_ON_HOST = "only the host can skip its step when a GradScaler finds an overflow"

# For each optimizer, the values that its settings had when a step first saw them.
_first_settings = WeakIdKeyDictionary()


def _scalar_settings(optimizer: Any) -> dict[Entry, Any]:
    """Those of its groups, and the numbers among its attributes and its defaults."""
    others = getattr(optimizer, "defaults", {}) | vars(optimizer)
    return {
        Entry(ATTRIBUTE, 0, key): one for key, one in others.items() if entries.is_number(one)
    } | {
        entry._replace(item=item): entries.value_of(one)
        for entry, value in entries.entries_of(optimizer, (GROUP,)).items()
        for item, one in entries.items_of(value)
        if entries.is_scalar(one)
    }


@dataclass
class Optimizers:
    """Each of `by_name` is in one of `stock`, `held` and `plain`, or else only wraps others."""

    by_name: dict[str, Any] = field(default_factory=dict)
    rates: list[Rate] = field(default_factory=list)  # of the stock ones
    scalers: dict[str, Any] = field(default_factory=dict)
    stock: set[str] = field(default_factory=set)  # Adam, AdamW and SGD
    held: dict[str, Held] = field(default_factory=dict)
    plain: dict[str, str] = field(default_factory=dict)  # each with the reason
    inner: dict[str, list[str]] = field(default_factory=dict)  # of each wrapper
    # While a step is recorded: what its read list is to say of them, as `plan` describes, and the
    # ids of the dicts whose entries the recording itself follows.
    choices: list[list[Any]] = field(default_factory=list)
    followed: set[int] = field(default_factory=set)
    # And by the id of each group of a paused one, the ids of the lists that hold it.
    paused_groups: dict[int, set[int]] = field(default_factory=dict)

    def accept(self, name: str, value: Any) -> bool:
        """Takes an object of the user's `state` if it belongs here, and returns whether it does."""
        if isinstance(value, torch.optim.lr_scheduler.LRScheduler):
            raise UsageError(
                f"{name} is a scheduler; leave it out of `state`, and call it between steps"
            )
        if isinstance(value, torch.GradScaler):
            self.scalers |= {name: value} if value.is_enabled() else {}
        elif wrappers.is_optimizer(value):
            self.by_name[name] = value
        return isinstance(value, torch.GradScaler) or name in self.by_name

    def name_of(self, optimizer: object) -> str | None:
        return next((name for name, one in self.by_name.items() if one is optimizer), None)

    def within(self, name: str) -> list[str]:
        """It, and all that it wraps."""
        return [name, *(one for inner in self.inner.get(name, ()) for one in self.within(inner))]

    def with_inner(self, names: list[str]) -> set[str]:
        return {one for name in names for one in self.within(name)}

    def has_groups(self, name: str) -> bool:
        """False for a wrapper that only shows those of the optimizers inside."""
        is_own = name in self.plain and "param_groups" in vars(self.by_name[name])
        return is_own or name not in self.inner

    def parameters(self, name: str) -> list[torch.Tensor]:
        owners = [self.by_name[one] for one in self.within(name) if self.has_groups(one)]
        found = [parameter for one in owners for parameter in entries.parameters_of(one)]
        return list({id(one): one for one in found}.values()) if name in self.inner else found

    def changed_settings(self, name: str) -> set[Entry]:
        """Those that have had more than one value in this process."""
        first, changed = _first_settings.setdefault(self.by_name[name], ({}, set()))
        for entry, value in _scalar_settings(self.by_name[name]).items():
            changed |= {entry} if first.setdefault(entry, value) != value else set()
        return set(changed)

    def live_rates(self, scheduled: Collection[str], paused: Collection[str]) -> list[Rate]:
        """Those that a graph reads from the GPU, given the names of the ones that were seen to
        change, and of the optimizers that it leaves out."""
        rates = (rate for rate in self.rates if rate.optimizer not in paused)
        return [rate for rate in rates if rate.is_always_live or rate.name in scheduled]

    def send_rates(self) -> None:
        for rate in self.rates:
            rate.send()

    def _unwrap(self, name: str) -> None:
        for attribute, inner in wrappers.inside(self.by_name[name]).items():
            known = self.name_of(inner)
            # An optimizer may refer back to its wrapper.
            if known is None or name not in self.within(known):
                self.inner.setdefault(name, []).append(known or f"{name}.{attribute}")
            if known is None:
                self.by_name[f"{name}.{attribute}"] = inner
                self._unwrap(f"{name}.{attribute}")

    def _choose_way(self, name: str, optimizer: Any) -> None:
        if any(group.get("differentiable") for group in optimizer.param_groups):
            raise UsageError(
                f"{name} is differentiable, and a graph keeps no history; turn that off"
            )
        is_replaced = "step" in vars(optimizer) and not _compat.has_scheduler_wrapper(optimizer)
        is_stock = initial_state.is_stock(optimizer)
        if name in self.plain:
            return
        # Adam and SGD treat every element alike, so they can update a DTensor's own part.
        subclassed = [
            one
            for one in self.parameters(name)
            if type(ranks.local_of(one) if is_stock else one) not in _tensors.PLAIN_CLASSES
        ]
        # A subclass may lack, or round otherwise, the operators that megaaot's updates use.
        if any(one.requires_grad or not is_stock for one in subclassed):
            self.plain[name] = "it has parameters of a tensor subclass"
        elif self.scalers and not is_stock:
            self.plain[name] = _SKIPPED_ON_HOST
        elif self.scalers and optim.has_step_hooks(optimizer) and not optimizer.defaults["fused"]:
            self.plain[name] = (
                "only the host can skip its hooks when a GradScaler finds an overflow"
            )
        elif is_stock:
            self.stock.add(name)
        elif is_replaced:
            self.plain[name] = "its `step` has been replaced"
        elif not {"param_groups", "state"} <= vars(optimizer).keys():
            self.plain[name] = "it keeps its groups or its state elsewhere"
        elif (held := Held(name, optimizer)).why_not:
            self.plain[name] = held.why_not
        else:
            self.held[name] = held

    def _add_stock(self, name: str, optimizer: Any, state: State) -> None:
        initial_state.prepare(optimizer)
        for index, group in enumerate(optimizer.param_groups):
            for key, value in group.items():
                for path, tensor in nested_tensors(f"{name}.{index}.{key}", value):
                    if _tensors.on_gpu(tensor):
                        state.add(path, "state", tensor)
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

    def _add_state(self, name: str, optimizer: Any, state: State) -> None:
        if any(p.grad is not None and not p.requires_grad for p in self.parameters(name)):
            raise UsageError(
                f"{name} has a frozen parameter that still holds a gradient; call zero_grad() first"
            )
        patches.skip_first_step_checks(optimizer)
        if name in self.stock:
            self._add_stock(name, optimizer, state)
        else:
            self.held[name].add_to(state)

    def add_optimizers_to(self, state: State) -> None:
        for name in list(self.by_name):
            self._unwrap(name)
        for name in self.inner:
            if why := wrappers.why_opaque(self.by_name[name]) or (
                self.scalers and _SKIPPED_ON_HOST
            ):
                self.plain |= dict.fromkeys(self.within(name), why)
            else:
                patches.skip_first_step_checks(self.by_name[name])
        for name, optimizer in self.by_name.items():
            if not self.has_groups(name):
                continue
            for index, group in enumerate(optimizer.param_groups):
                for path, tensor in nested_tensors(f"{name}.{index}.params", group["params"]):
                    state.add(path, "parameter", tensor)
            self._choose_way(name, optimizer)
            self.changed_settings(name)
            if name not in self.plain:
                self._add_state(name, optimizer, state)

    def add_scalers_to(self, state: State, device: torch.device) -> None:
        for name, scaler in self.scalers.items():
            if type(scaler) not in (torch.GradScaler, torch.cuda.amp.GradScaler):
                raise UsageError(
                    f"{name} is a {type(scaler).__name__}; use torch.amp.GradScaler itself"
                )
            scale, tracker = _compat.scaler_tensors(scaler, device)
            state.add(f"{name}.scale", "state", scale)
            state.add(f"{name}.growth_tracker", "state", tracker)
