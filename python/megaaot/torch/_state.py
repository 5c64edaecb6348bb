"""The state: every tensor that outlives a step, moved into an arena and adopted as a view."""

import gc
import itertools
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from megaaot._errors import UsageError
from megaaot._handles import Arena
from megaaot._library import Layout
from megaaot.torch import _optimizers, _tensors
from megaaot.torch._trees import field_name


@dataclass
class Slot:
    """One tensor of the state. Optimizer state that is yet to be made has a `home` to go to."""

    name: str
    role: str
    tensor: torch.Tensor
    home: tuple[torch.optim.Optimizer, torch.Tensor, str] | None = None

    def layout(self) -> Layout:
        layout = _tensors.layout_of(self.name, self.role, self.tensor)
        return layout._replace(address=0) if self.home else layout


@dataclass
class Inventory:
    """A tensor that has several names, as tied weights do, is here once, under the first."""

    slots: list[Slot] = field(default_factory=list)
    names: dict[int, str] = field(default_factory=dict)
    optimizers: dict[str, torch.optim.Optimizer] = field(default_factory=dict)

    def add(self, name: str, role: str, tensor: torch.Tensor) -> None:
        if id(tensor) in self.names:
            return
        _tensors.check_plain(name, tensor)
        if not _tensors.on_gpu(tensor):
            raise UsageError(
                f"{name} is on {tensor.device}; move all of the state to the GPU first"
            )
        self.names[id(tensor)] = name
        self.slots.append(Slot(name, role, tensor))

    def parameters(self) -> list[Slot]:
        return [slot for slot in self.slots if slot.role == "parameter"]


def _nested_tensors(name: str, value: Any) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, list | tuple | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _nested_tensors(f"{name}.{field_name(key)}", item)


MODULE_INTERNALS = frozenset(vars(torch.nn.Module()))


def _add_module(inventory: Inventory, name: str, module: torch.nn.Module) -> None:
    for key, parameter in module._parameters.items():
        if parameter is not None:
            inventory.add(f"{name}.{field_name(key)}", "parameter", parameter)
    others = [*module._buffers.items()]
    others += [(key, value) for key, value in vars(module).items() if key not in MODULE_INTERNALS]
    for key, value in others:
        for path, tensor in _nested_tensors(f"{name}.{key}", value):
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
            for path, tensor in _nested_tensors(f"{name}.{index}.{key}", value):
                if key == "params" or _tensors.on_gpu(tensor):
                    inventory.add(path, "parameter" if key == "params" else "state", tensor)
        for parameter in group["params"]:
            prefix = f"{name}.{inventory.names[id(parameter)]}"
            for key, like in _optimizers.missing_state(optimizer, group, parameter).items():
                home = (optimizer, parameter, key)
                inventory.slots.append(Slot(f"{prefix}.{key}", "state", like, home))
            for path, tensor in _nested_tensors(prefix, optimizer.state.get(parameter)):
                inventory.add(path, "state", tensor)


def take_inventory(state: Mapping[str, object]) -> Inventory:
    inventory = Inventory()
    for key, value in sorted(state.items()):
        name = field_name(key)
        if isinstance(value, torch.nn.Module):
            _add_module(inventory, name, value)
        elif isinstance(value, torch.Tensor):
            inventory.add(name, "parameter" if value.requires_grad else "state", value)
        elif isinstance(value, torch.optim.Optimizer):
            inventory.optimizers[name] = value
        else:
            raise UsageError(
                f"state[{key!r}] is a {type(value).__name__}; "
                "it takes modules, optimizers and tensors"
            )
    for name, optimizer in inventory.optimizers.items():
        _add_optimizer(inventory, name, optimizer)
    devices = {slot.tensor.device for slot in inventory.slots if not slot.home}
    if len(devices) != 1:
        raise UsageError(
            f"the state must have tensors on exactly one GPU, and has them on {devices}"
        )
    return inventory


class Residence:
    """An arena, and what lives in it. It lasts as long as any tensor or step uses it."""

    def __init__(self, layouts: list[Layout], device: torch.device, slot: int | None) -> None:
        self.arena = Arena(layouts, slot)
        self.device = device
        self.layouts = {layout.name: layout for layout in self.arena.layouts}
        self.addresses = {layout.address for layout in self.arena.layouts if layout.bytes}
        self.stream: torch.cuda.Stream | None = None  # of the last launch

    def fits(self, layouts: list[Layout]) -> bool:
        """Whether these are the tensors that it was made for, wherever some of them now are."""
        return len(layouts) == len(self.layouts) and all(
            layout[:5] == self.layouts.get(layout.name, ())[:5] for layout in layouts
        )


_residences: "weakref.WeakSet[Residence]" = weakref.WeakSet()


def _move_in(slot: Slot, residence: Residence, copy: bool) -> None:
    view = _tensors.view_of(residence.layouts[slot.name], residence.device, residence)
    if slot.home:
        optimizer, parameter, key = slot.home
        slot.tensor = optimizer.state[parameter][key] = view.zero_() if copy else view
        slot.home = None
    else:
        slot.tensor.data = view.copy_(slot.tensor) if copy else view


def _overlap(layouts: list[Layout]) -> bool:
    spans = sorted((layout.address, layout.bytes) for layout in layouts if layout.bytes)
    return any(a + size > b for (a, size), (b, _) in itertools.pairwise(spans))


def _return_strays(residence: Residence, slots: list[Slot], layouts: list[Layout]) -> bool:
    """Takes back the tensors that have been replaced, as by an optimizer's load_state_dict."""
    strays = [
        (slot, layout._replace(bytes=residence.layouts[slot.name].bytes))
        for slot, layout in zip(slots, layouts, strict=True)
        if layout.address != residence.layouts[slot.name].address and slot.tensor.numel()
    ]
    moved = [layout for _, layout in strays if layout.address]
    # Copying could undo a swap, or lose a new overlap. A new arena gets both right.
    if any(layout.address in residence.addresses for layout in moved) or _overlap(moved):
        return False
    if strays and _overlap(residence.arena.layouts):
        return False
    for slot, _ in strays:
        _move_in(slot, residence, copy=True)
    return True


def house(inventory: Inventory, slot: int | None) -> Residence:
    """Steps over the same tensors get the same residence."""
    layouts = [held.layout() for held in inventory.slots]
    addresses = {layout.address for layout in layouts}
    device = next(held.tensor.device for held in inventory.slots if not held.home)
    with torch.no_grad(), torch.inference_mode(False), torch.cuda.device(device):
        for residence in list(_residences):
            is_ours = not addresses.isdisjoint(residence.addresses) and residence.fits(layouts)
            if is_ours and _return_strays(residence, inventory.slots, layouts):
                return residence
        # A state that is only garbage would hold its slot, and so change this one's key.
        if _residences:
            residence = None  # type: ignore[assignment]
            gc.collect()
        # This makes the context current on this thread.
        torch.cuda.synchronize(device)
        residence = Residence(layouts, device, slot)
        for held in inventory.slots:
            _move_in(held, residence, copy=False)
        torch.cuda.empty_cache()
    _residences.add(residence)
    return residence
