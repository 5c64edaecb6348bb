"""Where a block's key starts from, and the tensors that it holds, as things stand."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from megaaot._errors import UsageError
from megaaot.torch import _state, _tensors
from megaaot.torch._call import Call
from megaaot.torch._key.reading import Roots
from megaaot.torch._key.training import MODULE_HOOKS

ROOT = "block"
Tensors = dict[str, torch.Tensor]


@dataclass(eq=False)
class Contents:
    roots: Roots
    device: torch.device
    parameters: Tensors
    others: Tensors  # buffers, and whatever else it is known to read on the GPU

    def with_extras(self, extras: Tensors) -> "Contents":
        """A buffer that the block replaces is among the extras, under another name."""
        ids = set(map(id, extras.values()))
        others = {name: one for name, one in self.others.items() if id(one) not in ids} | extras
        for name in (name for name, tensor in others.items() if tensor.requires_grad):
            raise UsageError(
                f"the block reaches {name}, which requires a gradient and is not one of its "
                "parameters; pass it as an argument"
            )
        return Contents(self.roots, self.device, self.parameters, others)


def check_tensors(call: Call, contents: Contents) -> None:
    call.check_names(contents.parameters | contents.others)
    for name, tensor in (contents.parameters | contents.others | call.tensors).items():
        _tensors.check_plain(name, tensor)
        _tensors.check_memory(name, tensor)
        if tensor.device != contents.device:
            raise UsageError(
                f"{name} is on {tensor.device}; move it to {contents.device} before the block"
            )


def _inner_hooks(module: torch.nn.Module) -> list[dict[Any, Any]]:
    """The tables of the hooks that would run inside the graph, which must be empty."""
    home = sys.modules["torch.nn.modules.module"]
    tables = [("every module", getattr(home, f"_global{kind}")) for kind in MODULE_HOOKS]
    for name, child in list(module.named_modules(prefix=ROOT))[1:]:
        tables += [(name, getattr(child, kind)) for kind in MODULE_HOOKS]
        if type(vars(child).get("forward")).__module__.startswith("megaaot."):
            raise UsageError(f"{name} is a block inside a block; wrap only one of them")
    for name, table in tables:
        if table:
            raise UsageError(
                f"{name} has hooks, and inside a graph they would never run; put them, and "
                "fully_shard, on the module that megaaot.torch.block wraps, or wrap smaller modules"
            )
    return [table for _, table in tables]


def take(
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
    inventory = _state.take_inventory({ROOT: module})
    roots = Roots({ROOT: module}, forward, config, vouched, inventory, empty_hooks=hooks)
    parameters = {slot.name: slot.tensor for slot in inventory.parameters()}
    others = {slot.name: slot.tensor for slot in inventory.slots if slot.name not in parameters}
    return Contents(roots, inventory.device(), parameters, others).with_extras({})
