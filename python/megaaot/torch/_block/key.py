"""A block's key, and the tensors that it holds, as things stand."""

import functools
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from megaaot._errors import UsageError
from megaaot.torch import _key, _state, _tensors
from megaaot.torch._reach import MODULE_HOOKS, Reach

ROOT = "block"
# FSDP's notes. The first ends in a word that differs in every process.
_FSDP_ATTRIBUTES = ("__composable_api_", "_is_fsdp_managed_module", "_fsdp_use_orig_params")


@dataclass(eq=False)
class Contents:
    survey: _key.Survey
    device: torch.device
    parameters: dict[str, torch.Tensor]
    others: dict[str, torch.Tensor]  # buffers, and whatever else it reaches on the GPU
    overlapping: set[str]  # among the others
    names_data: bool  # whether its code may write through `.data`


class _BlockReach(Reach):
    """The block's own hooks, and its parameters', stay with PyTorch, so they are not in the key."""

    def names(self, word: str) -> bool:
        return word in self._words

    def _hooks(self, holder: Any, names: Iterable[str]) -> list[tuple[str, Any]]:
        return []

    def _is_internal(self, attribute: str) -> bool:
        return super()._is_internal(attribute) or attribute.startswith(_FSDP_ATTRIBUTES)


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


def _kinds(tensors: list[torch.Tensor]) -> list[object]:
    return [(t.dtype, t.shape, t.stride(), t.device, t.requires_grad) for t in tensors]


def _layouts_of(tensors: dict[str, torch.Tensor]) -> list[Any]:
    return [
        _tensors.layout_of(name, "input", tensor)._replace(bytes=_tensors.span(tensor))
        for name, tensor in tensors.items()
        if tensor.numel()
    ]


def take(
    module: torch.nn.Module, forward: Callable[..., Any] | None, config: dict[str, Any]
) -> Contents:
    """`forward` is the module's own, if it had one besides its class's."""
    hooks = _inner_hooks(module)
    if not any(map(_tensors.on_gpu, (*module.parameters(), *module.buffers()))):
        raise UsageError(
            f"the {type(module).__name__} has no parameter or buffer on the GPU; move it there, or "
            "wrap a module that has one"
        )
    inventory = _state.take_inventory({ROOT: module})
    reach = _BlockReach(inventory)
    reach.add(ROOT, module)
    reach.add("config", config)
    # That of torch.compile's wrapper only calls the module inside.
    if "_orig_mod" not in module._modules:
        reach.add("forward", forward)
    reach.watch.dicts += hooks
    # They are copied in at each call, and FSDP gives them another address each time.
    reach.watch.probes.append(functools.partial(_kinds, reach.watch.tensors))
    reach.watch.follows_addresses = False
    survey = _key.conclude(reach)
    parameters = {slot.name: slot.tensor for slot in inventory.parameters()}
    others = {s.name: s.tensor for s in inventory.slots if s.name not in parameters} | survey.extras
    for name, tensor in others.items():
        if tensor.requires_grad:
            raise UsageError(
                f"the block reaches {name}, which requires a gradient and is not one of its "
                "parameters; pass it as an argument"
            )
    runs = _tensors.overlapping(_layouts_of(others))
    overlapping = {layout.name for run in runs if len(run) > 1 for layout in run}
    device = inventory.slots[0].tensor.device
    return Contents(survey, device, parameters, others, overlapping, reach.names("data"))
