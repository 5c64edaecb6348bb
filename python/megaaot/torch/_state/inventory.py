"""Finds and names every tensor of the objects that the user gave as `state`."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch.utils.weak import WeakIdKeyDictionary

from megaaot._errors import UsageError
from megaaot._native.handles import address_map
from megaaot._native.library import Layout
from megaaot.torch import _compat, _tensors
from megaaot.torch._calls import wrappers
from megaaot.torch._calls.trees import field_name, name_clash, nested_tensors
from megaaot.torch._optim.optimizers import Home, Optimizers
from megaaot.torch._state.sharded import Managed

# The tensors that launches have assigned to attributes. They are inputs and outputs, and never
# state. Each maps to the state's tensor whose place it has, or None, so the layout stays as it was.
assigned = WeakIdKeyDictionary()


@dataclass
class StateTensor:
    """One tensor of the state. If it is yet to be made, it is a meta tensor and has a `home`."""

    name: str
    role: str
    tensor: torch.Tensor
    home: Home | None = None
    is_inner: bool = False  # whether a wrapper holds it

    def layout(self) -> Layout:
        layout = _tensors.layout_of(self.name, self.role, self.tensor)
        return layout._replace(address=0) if self.home else layout


@dataclass
class Inventory:
    """The state's tensors. One with several names, as tied weights have, is under the first.

    A wrapper has no memory, so it is in `wrappers`, and its inner tensors are in `tensors`.
    """

    tensors: list[StateTensor] = field(default_factory=list)
    wrappers: list[StateTensor] = field(default_factory=list)
    names: dict[int, str] = field(default_factory=dict)
    optimizers: Optimizers = field(default_factory=Optimizers)
    managed: Managed = field(default_factory=Managed)

    def add(self, name: str, role: str, tensor: torch.Tensor, is_inner: bool = False) -> None:
        if assigned:
            tensor = assigned.get(tensor, tensor)
        if tensor is None or id(tensor) in self.names:
            return
        is_wrapper = wrappers.is_wrapper(tensor)
        (wrappers.check if is_wrapper else _tensors.check_plain)(name, tensor)
        _tensors.check_memory(name, tensor)
        if not _tensors.on_gpu(tensor):
            raise UsageError(
                f"{name} is on {tensor.device}; move all of the state to the GPU first"
            )
        self.names[id(tensor)] = name
        member = StateTensor(name, role, tensor, is_inner=is_inner)
        (self.wrappers if is_wrapper else self.tensors).append(member)
        for key, inner in wrappers.inner_tensors(tensor) if is_wrapper else ():
            # One on the host is a value in the key.
            if _tensors.on_gpu(inner):
                self.add(f"{name}.{key}", role, inner, is_inner=True)

    def add_unmade(self, name: str, like: torch.Tensor, home: Home) -> None:
        self.tensors.append(StateTensor(name, "state", like, home))

    def has_same_tensors(self, other: "Inventory") -> bool:
        return self.names == other.names and not any(member.home for member in self.tensors)

    def device(self) -> torch.device:
        return next(member.tensor.device for member in self.tensors if not member.home)

    def arena(self) -> range:
        """The addresses of the state's part of its arena. A block's tensors are in none."""
        address = max(
            (member.tensor.data_ptr() for member in self.tensors if not member.home), default=0
        )
        return address_map().state_at(address)

    def holds(self, tensor: torch.Tensor) -> bool:
        """Whether it is one of the state's tensors, or lies in the arena beside them."""
        if id(tensor) in self.names:
            return True
        is_plain = type(tensor) in _tensors.PLAIN_CLASSES and _compat.has_storage(tensor)
        return is_plain and tensor.data_ptr() in address_map().arenas

    def is_state(self, tensor: torch.Tensor) -> bool:
        """Whether it is one of the state's tensors, or a view of one."""
        return id(tensor) in self.names or id(_compat.base_of(tensor)) in self.names

    def sizes(self) -> dict[str, str]:
        """Fields for the key. The layout is there as a digest, and these let a miss name the object
        whose tensors differ."""
        counts: dict[str, list[int]] = defaultdict(list)
        for member in self.tensors:
            counts[member.name.partition(".")[0]].append(member.tensor.numel())
        return {
            f"state:{n}": f"{len(one)} tensors, {sum(one)} elements" for n, one in counts.items()
        }

    def members(self) -> list[StateTensor]:
        return self.tensors + self.wrappers

    def parameters(self) -> list[StateTensor]:
        """Of a wrapper's inner tensors, only those that may get gradients of their own."""
        found = (one for one in self.members() if one.role == "parameter")
        return [one for one in found if not one.is_inner or one.tensor.requires_grad]

    def trainable(self) -> dict[str, torch.Tensor]:
        return {
            member.name: member.tensor
            for member in self.parameters()
            if member.tensor.requires_grad
        }


def check_module(name: str, module: torch.nn.Module) -> None:
    if isinstance(module, torch.jit.ScriptModule):
        raise UsageError(
            f"{name} is a TorchScript module, whose code and attributes the key can't see; use the "
            "module that it was made from"
        )


def _registered(objects: Iterable[object]) -> set[int]:
    """The ids of the parameters and buffers of these modules and their descendants."""
    inner = (m for one in objects if isinstance(one, torch.nn.Module) for m in one.modules())
    tables = (table(one) for one in inner for table in (_compat.parameters_of, _compat.buffers_of))
    return {id(tensor) for table in tables for tensor in table.values()}


def _add_module(inventory: Inventory, name: str, module: torch.nn.Module, known: set[int]) -> None:
    """A module may list another's parameters, as DDP does. They are left to their owner, through
    `known`, or they would be taken for tensors that aren't trained."""
    check_module(name, module)
    for key, parameter in _compat.parameters_of(module).items():
        if parameter is not None:
            inventory.add(f"{name}.{field_name(key)}", "parameter", parameter)
    buffers = _compat.buffers_of(module)
    others = [item for item in vars(module).items() if item[0] not in _compat.MODULE_INTERNALS]
    for key, value in (*buffers.items(), *others):
        for path, tensor in nested_tensors(f"{name}.{key}", value):
            is_own = id(tensor) not in known or key in buffers
            # One on the host is a value in the key, and one with a history is remade by each call.
            if is_own and _tensors.on_gpu(tensor) and tensor.grad_fn is None:
                inventory.add(path, "state", tensor)
    for key, child in _compat.children_of(module).items():
        if child is not None:
            # torch.compile's wrapper adds nothing to a name.
            inner = name if key == _compat.COMPILED_CHILD else f"{name}.{field_name(key)}"
            _add_module(inventory, inner, child, known)


def take_inventory(objects: Mapping[str, object], managed: Managed | None = None) -> Inventory:
    """A block has no `managed` part: it runs inside FSDP's hooks, on the gathered weights."""
    inventory, known = Inventory(managed=managed or Managed()), _registered(objects.values())
    for name, value in objects.items():
        if isinstance(value, torch.nn.Module):
            _add_module(inventory, name, value, known)
        elif isinstance(value, torch.Tensor):
            if not value.is_leaf:
                raise UsageError(f"{name} is the result of a computation; detach it")
            inventory.add(name, "parameter" if value.requires_grad else "state", value)
        elif not inventory.optimizers.accept(name, value):
            raise UsageError(
                f"{name} in `state` is a {type(value).__name__}; "
                "it takes modules, optimizers, GradScalers and tensors"
            )
    for parameter, padded in inventory.managed.padded:
        if id(parameter) in inventory.names:
            inventory.add(f"{inventory.names[id(parameter)]}:padded", "parameter", padded, True)
    inventory.optimizers.add_optimizers_to(inventory)
    devices = {member.tensor.device for member in inventory.tensors if not member.home}
    if len(devices) != 1:
        raise UsageError(
            f"the state must have tensors on exactly one GPU, and has them on {devices}"
        )
    inventory.optimizers.add_scalers_to(inventory, devices.pop())
    for name, count in Counter(member.name for member in inventory.tensors).items():
        if count > 1:
            raise name_clash(name)
    return inventory
