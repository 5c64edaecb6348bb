"""PyTorch's registry of the classes that hold tensors, which has no public name."""

from collections.abc import Callable
from typing import Any

from megaaot.torch._compat.release import bind

_nodes: dict[type, Any] = bind("torch.utils._pytree:SUPPORTED_NODES")
_is_constant: Callable[[type], bool] = bind("torch.utils._pytree:is_constant_class")


def is_registered(kind: type) -> bool:
    return kind in _nodes


def has_children(kind: type) -> bool:
    """Whether it is registered, and not as a constant, whose context is the value itself."""
    return kind in _nodes and not _is_constant(kind)


def flatten(value: Any) -> tuple[list[Any], Any]:
    """A registered value's own children, and its context."""
    children, context = _nodes[type(value)].flatten_fn(value)
    return list(children), context


def unflatten(kind: type, children: list[Any], context: Any) -> Any:
    return _nodes[kind].unflatten_fn(children, context)
