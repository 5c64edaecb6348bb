"""Finds the optimizers inside a wrapper, such as accelerate's, Lightning's or a Lookahead."""

from collections.abc import Iterator
from typing import Any

import torch

from megaaot.torch._calls.trees import field_name


def _held(value: object) -> Iterator[tuple[str, Any]]:
    for name, item in getattr(value, "__dict__", {}).items():
        if isinstance(item, list | tuple | dict):
            pairs = item.items() if isinstance(item, dict) else enumerate(item)
            yield from ((f"{name}.{field_name(k)}", one) for k, one in pairs if _can_step(one))
        else:
            yield name, item


def _can_step(value: object) -> bool:
    is_scheduler = isinstance(value, torch.optim.lr_scheduler.LRScheduler)
    return not is_scheduler and callable(getattr(type(value), "step", None))


def inside(value: object, above: tuple[int, ...] = ()) -> dict[str, Any]:
    """The optimizers and the wrappers that it holds, by their attributes."""
    above = (*above, id(value))
    return {
        name: one
        for name, one in _held(value)
        if id(one) not in above and _can_step(one) and is_optimizer(one, above)
    }


def is_optimizer(value: object, above: tuple[int, ...] = ()) -> bool:
    """Whether it is one, or has a `step` and holds one."""
    return isinstance(value, torch.optim.Optimizer) or (
        _can_step(value) and bool(inside(value, above))
    )


def why_opaque(wrapper: Any) -> str | None:
    """Why its step must run as a whole. With no reason, it may only be handing the call on."""
    inner = inside(wrapper).values()
    if any(isinstance(one, torch.GradScaler) and one.is_enabled() for _, one in _held(wrapper)):
        return "it asks its GradScaler on the host whether a step was skipped"
    state = vars(wrapper).get("state")
    if state is not None and not any(state is getattr(one, "state", None) for one in inner):
        return "it wraps another optimizer, and has a state of its own"
    shared = {id(group) for one in inner for group in getattr(one, "param_groups", ())}
    if not shared >= set(map(id, vars(wrapper).get("param_groups", ()))):
        return "it wraps another optimizer, and has groups of its own"
    return None
