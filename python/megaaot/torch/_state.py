"""The state: every tensor that outlives a step, by name."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from megaaot._errors import UsageError
from megaaot._library import Layout
from megaaot.torch import _attributes, _optimizers, _rates, _tensors
from megaaot.torch._trees import field_name, name_clash

_ARENAS, _STATE_BYTES = range(0x4000_0000_0000, 0x4800_0000_0000), 1 << 39

# The tensors that launches have assigned to attributes. They are inputs and outputs, and never
# state. Each maps to the state's tensor whose place it has, or None, so the layout stays as it was.
assigned = WeakIdKeyDictionary()


@dataclass
class Slot:
    """One tensor of the state. If it is yet to be made, it has a `home`: a dict and a key."""

    name: str
    role: str
    tensor: torch.Tensor
    home: tuple[dict[str, Any], str] | None = None

    def layout(self) -> Layout:
        layout = _tensors.layout_of(self.name, self.role, self.tensor)
        return layout._replace(address=0) if self.home else layout


@dataclass
class Inventory:
    """A tensor that has several names, as tied weights do, is here once, under the first."""

    slots: list[Slot] = field(default_factory=list)
    names: dict[int, str] = field(default_factory=dict)
    optimizers: dict[str, torch.optim.Optimizer] = field(default_factory=dict)
    rates: list[_rates.Rate] = field(default_factory=list)
    scalers: dict[str, Any] = field(default_factory=dict)

    def add(self, name: str, role: str, tensor: torch.Tensor) -> None:
        tensor = assigned.get(tensor, tensor)
        if tensor is None or id(tensor) in self.names:
            return
        _tensors.check_plain(name, tensor)
        _tensors.check_memory(name, tensor)
        if not _tensors.on_gpu(tensor):
            raise UsageError(
                f"{name} is on {tensor.device}; move all of the state to the GPU first"
            )
        self.names[id(tensor)] = name
        self.slots.append(Slot(name, role, tensor))

    def has_same_tensors(self, other: "Inventory") -> bool:
        return self.names == other.names and not any(slot.home for slot in self.slots)

    def device(self) -> torch.device:
        return next(slot.tensor.device for slot in self.slots if not slot.home)

    def arena(self) -> range:
        """The addresses of the state's part of its arena. A block's tensors are in none."""
        address = max((slot.tensor.data_ptr() for slot in self.slots if not slot.home), default=0)
        start = address - address % _STATE_BYTES
        return range(start, start + _STATE_BYTES) if start in _ARENAS else range(0)

    def holds(self, tensor: torch.Tensor) -> bool:
        """Whether it is one of the state's tensors, or lies in the arena beside them."""
        if id(tensor) in self.names:
            return True
        is_plain = type(tensor) in _tensors.PLAIN_CLASSES and torch._C._has_storage(tensor)
        return is_plain and tensor.data_ptr() in _ARENAS

    def is_state(self, tensor: torch.Tensor) -> bool:
        """Whether it is one of the state's tensors, or a view of one."""
        return id(tensor) in self.names or id(tensor._base) in self.names

    def sizes(self) -> dict[str, str]:
        """Fields for the key. The layout is there as a digest, and these let a miss name the object
        whose tensors differ."""
        counts: dict[str, list[int]] = defaultdict(list)
        for slot in self.slots:
            counts[slot.name.partition(".")[0]].append(slot.tensor.numel())
        return {
            f"state:{n}": f"{len(one)} tensors, {sum(one)} elements" for n, one in counts.items()
        }

    def parameters(self) -> list[Slot]:
        return [slot for slot in self.slots if slot.role == "parameter"]

    def trainable(self) -> dict[str, torch.Tensor]:
        return {slot.name: slot.tensor for slot in self.parameters() if slot.tensor.requires_grad}


def _is_nameable(key: Any) -> bool:
    """Whether a dict's key reads the same in every process. A parameter and its `id` don't."""
    is_address = type(key) is int and key >= 1 << 32
    return _attributes.is_constant(key) and not is_address


def nested_tensors(name: str, value: Any) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, list | tuple | dict):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for place, (key, item) in enumerate(items):
            shown = field_name(key) if _is_nameable(key) else f"#{place}"
            yield from nested_tensors(f"{name}.{shown}", item)


MODULE_INTERNALS = frozenset(vars(torch.nn.Module()))


def check_module(name: str, module: torch.nn.Module) -> None:
    if isinstance(module, torch.nn.parallel.DistributedDataParallel):
        raise UsageError(
            f"{name} is wrapped in DDP, which can't be recorded; use the model itself, and make "
            "the step with data_parallel=True"
        )
    if isinstance(module, torch.jit.ScriptModule):
        raise UsageError(
            f"{name} is a TorchScript module, whose code and attributes the key can't see; use the "
            "module that it was made from"
        )


def _add_module(inventory: Inventory, name: str, module: torch.nn.Module) -> None:
    check_module(name, module)
    for key, parameter in module._parameters.items():
        if parameter is not None:
            inventory.add(f"{name}.{field_name(key)}", "parameter", parameter)
    others = [*module._buffers.items()]
    others += [(key, value) for key, value in vars(module).items() if key not in MODULE_INTERNALS]
    for key, value in others:
        for path, tensor in nested_tensors(f"{name}.{key}", value):
            # One on the host is a value in the key, and one with a history is remade by each call.
            if _tensors.on_gpu(tensor) and tensor.grad_fn is None:
                inventory.add(path, "state", tensor)
    for key, child in module._modules.items():
        if child is not None:
            # torch.compile's wrapper adds nothing to a name.
            _add_module(
                inventory, name if key == "_orig_mod" else f"{name}.{field_name(key)}", child
            )


def _add_optimizer(inventory: Inventory, name: str, optimizer: torch.optim.Optimizer) -> None:
    _optimizers.prepare(name, optimizer)
    for index, group in enumerate(optimizer.param_groups):
        for key, value in group.items():
            for path, tensor in nested_tensors(f"{name}.{index}.{key}", value):
                if key == "params" or _tensors.on_gpu(tensor):
                    inventory.add(path, "parameter" if key == "params" else "state", tensor)
        for parameter in group["params"]:
            prefix = f"{name}.{inventory.names[id(parameter)]}"
            for key, like in _optimizers.missing_state(optimizer, group, parameter).items():
                home = (optimizer.state[parameter], key)
                inventory.slots.append(Slot(f"{prefix}.{key}", "state", like, home))
            for path, tensor in nested_tensors(prefix, optimizer.state.get(parameter)):
                inventory.add(path, "state", tensor)
    for rate in _rates.rates_of(name, optimizer):
        inventory.rates.append(rate)
        if "tensor" in rate.store:
            inventory.add(rate.name, "state", rate.store["tensor"])
        else:
            like = torch.empty((), dtype=torch.float64, device="meta")
            inventory.slots.append(Slot(rate.name, "state", like, (rate.store, "tensor")))


def _add_scaler(inventory: Inventory, name: str, scaler: Any, device: torch.device) -> None:
    if type(scaler) not in (torch.GradScaler, torch.cuda.amp.GradScaler):
        raise UsageError(f"{name} is a {type(scaler).__name__}; use torch.amp.GradScaler itself")
    for other, optimizer in inventory.optimizers.items():
        hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
        if hooks and not optimizer.defaults["fused"]:
            raise UsageError(
                f"{other} has step hooks, which a graph can't skip when {name} skips a step; "
                "remove them, or use fused=True, whose hooks always run"
            )
    if scaler._scale is None:
        with torch.inference_mode(False):
            scaler._lazy_init_scale_growth_tracker(device)
    inventory.add(f"{name}.scale", "state", scaler._scale)
    inventory.add(f"{name}.growth_tracker", "state", scaler._growth_tracker)


def take_inventory(objects: Mapping[str, object]) -> Inventory:
    inventory = Inventory()
    for name, value in objects.items():
        if isinstance(value, torch.nn.Module):
            _add_module(inventory, name, value)
        elif isinstance(value, torch.Tensor):
            if not value.is_leaf:
                raise UsageError(f"{name} is the result of a computation; detach it")
            inventory.add(name, "parameter" if value.requires_grad else "state", value)
        elif isinstance(value, torch.optim.Optimizer):
            inventory.optimizers[name] = value
        elif isinstance(value, torch.GradScaler):
            if value.is_enabled():
                inventory.scalers[name] = value
        elif isinstance(value, torch.optim.lr_scheduler.LRScheduler):
            raise UsageError(
                f"{name} is a scheduler; leave it out of `state`, and call it between steps"
            )
        else:
            raise UsageError(
                f"{name} in `state` is a {type(value).__name__}; "
                "it takes modules, optimizers, GradScalers and tensors"
            )
    for name, optimizer in inventory.optimizers.items():
        _add_optimizer(inventory, name, optimizer)
    devices = {slot.tensor.device for slot in inventory.slots if not slot.home}
    if len(devices) != 1:
        raise UsageError(
            f"the state must have tensors on exactly one GPU, and has them on {devices}"
        )
    for name, scaler in inventory.scalers.items():
        _add_scaler(inventory, name, scaler, next(iter(devices)))
    for name, count in Counter(slot.name for slot in inventory.slots).items():
        if count > 1:
            raise name_clash(name)
    return inventory
