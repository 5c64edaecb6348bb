"""Finds a block's tensors as they now are, and refuses a module that can't be a block."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from megaaot._errors import UsageError
from megaaot.torch import _compat, _tensors
from megaaot.torch._calls import carriers, dtensors, trees, wrappers
from megaaot.torch._calls.call import Call
from megaaot.torch._key.reading import Roots
from megaaot.torch._state.inventory import take_inventory
from megaaot.torch._tensors import Tensors

ROOT = "block"


@dataclass(eq=False)
class Contents:
    roots: Roots
    device: torch.device
    parameters: Tensors
    others: Tensors  # buffers, and whatever else it is known to read on the GPU
    # The parameters that are wrappers. Their inner tensors and their carriers are among the above.
    wrapped: Tensors

    def with_extras(self, extras: Tensors) -> "Contents":
        """Adds a reading's extras. A buffer that the block replaces is one, under another name."""
        ids = set(map(id, extras.values()))
        others = {name: one for name, one in self.others.items() if id(one) not in ids} | extras
        for name in (name for name, tensor in others.items() if tensor.requires_grad):
            raise UsageError(
                f"the block reaches {name}, which requires a gradient and is not one of its "
                "parameters; pass it as an argument"
            )
        return Contents(self.roots, self.device, self.parameters, others, self.wrapped)


def carriers_of(wrapped: Tensors) -> Tensors:
    """New carriers for these parameters, by name. Each call needs its own."""
    return {
        f"{name}.{carriers.KEY}.{index}": carrier
        for name, wrapper in wrapped.items()
        for index, carrier in enumerate(carriers.of(wrapper))
    }


def check_tensors(call: Call, contents: Contents) -> None:
    call.check_names(contents.parameters | contents.others)
    members = [(one.name, one.tensor) for one in contents.roots.inventory.wrappers]
    for name, value, *_ in (*members, *trees.nodes(call.arguments)):
        if dtensors.is_dtensor(value):
            raise UsageError(
                f"{name} is a DTensor, which a block can't hold; record the whole step instead"
            )
    for name, tensor in (contents.parameters | contents.others | call.tensors).items():
        _tensors.check_plain(name, tensor)
        _tensors.check_memory(name, tensor)
        if tensor.device != contents.device:
            raise UsageError(
                f"{name} is on {tensor.device}; move it to {contents.device} before the block"
            )


def _inner_hooks(module: torch.nn.Module) -> list[dict[Any, Any]]:
    """The tables of the hooks that would run inside the graph, which must be empty."""
    tables = [("every module", table) for table in _compat.global_module_hooks()]
    for name, child in list(module.named_modules(prefix=ROOT))[1:]:
        tables += [(name, getattr(child, kind)) for kind in _compat.MODULE_HOOKS]
        if type(vars(child).get("forward")).__module__.startswith("megaaot."):
            raise UsageError(f"{name} is a block inside a block; wrap only one of them")
    for name, table in tables:
        if table:
            raise UsageError(
                f"{name} has hooks, and inside a graph they would never run; put them, and "
                "fully_shard, on the module that megaaot.torch.block wraps, or wrap smaller modules"
            )
    return [table for _, table in tables]


def find_contents(
    module: torch.nn.Module,
    forward: Callable[..., Any] | None,
    config: dict[str, Any],
    vouched: tuple[str, ...],
) -> Contents:
    """`forward` is the module's own, if it had one besides its class's."""
    hooks = _inner_hooks(module)
    if not any(map(_tensors.on_gpu, (*module.parameters(), *module.buffers()))):
        raise UsageError(
            f"the {type(module).__name__} has no parameter or buffer on the GPU; move it there, or "
            "wrap a module that has one"
        )
    inventory = take_inventory({ROOT: module})
    roots = Roots({ROOT: module}, forward, config, vouched, inventory, empty_hooks=hooks)
    weights = {one.name: one.tensor for one in inventory.parameters()}
    wrapped = {name: one for name, one in weights.items() if wrappers.is_wrapper(one)}
    parameters = {name: one for name, one in weights.items() if name not in wrapped}
    for name, carrier in carriers_of(wrapped).items():
        parameters[name] = carrier.detach().requires_grad_()
    others = {one.name: one.tensor for one in inventory.tensors if one.name not in parameters}
    return Contents(roots, inventory.device(), parameters, others, wrapped).with_extras({})
