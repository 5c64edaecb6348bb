"""Takes apart the tensor subclasses that only wrap other tensors, as torchao's do.

A *wrapper* has no memory of its own. Its `__tensor_flatten__` names the inner tensors, and a graph
knows only those. The rest of it is metadata, which is in the key.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from megaaot._errors import UsageError
from megaaot.torch import _compat, _tensors
from megaaot.torch._calls import objects
from megaaot.torch._calls.members import Members, Part, split
from megaaot.torch._compat import ranks


def is_wrapper_class(kind: type) -> bool:
    """False for those that `check_plain` is to refuse: a subclass of DTensor may mean anything to
    other ranks, and a nested tensor's shape isn't made of numbers."""
    if kind in _tensors.PLAIN_CLASSES or not issubclass(kind, torch.Tensor):
        return False
    if ranks.is_dtensor_class(kind) or ranks.is_awaited_class(kind):
        return True
    if not hasattr(kind, "__tensor_flatten__") or not hasattr(kind, "__tensor_unflatten__"):
        return False
    homes = ("torch.distributed.", "torch.nested.")
    return not any(base.__module__.startswith(homes) for base in kind.__mro__)


def is_wrapper(value: object) -> bool:
    return is_wrapper_class(type(value))


def check(name: str, wrapper: torch.Tensor) -> None:
    """Refuses one that has values of its own besides its inner tensors'."""
    if ranks.is_dtensor_class(type(wrapper)):
        return
    try:
        address = wrapper.untyped_storage().data_ptr()
    except RuntimeError:  # as PyTorch says that there is none
        address = 0
    if address:
        raise UsageError(
            f"{name} is a {type(wrapper).__name__} with memory of its own, which can't be "
            "recorded; use a plain tensor, or a subclass that only wraps others"
        )


def inner_tensors(wrapper: Any) -> list[tuple[str, torch.Tensor]]:
    """By the names of their attributes. Each may be a wrapper too."""
    inner = [(name, getattr(wrapper, name)) for name in wrapper.__tensor_flatten__()[0]]
    return [(name, tensor) for name, tensor in inner if isinstance(tensor, torch.Tensor)]


def leaves(name: str, tensor: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors that hold its values, by name. A plain tensor is its own."""
    if not is_wrapper(tensor):
        yield name, tensor
        return
    for key, inner in inner_tensors(tensor):
        yield from leaves(f"{name}.{key}", inner)


def attributes_of(wrapper: torch.Tensor) -> dict[str, Any]:
    """All but those that Dynamo hangs on it."""
    found = objects.attributes_of(wrapper).items()
    return {name: item for name, item in found if not name.startswith(_compat.DYNAMO_ATTRIBUTES)}


def members_of(wrapper: Any) -> Members:
    """Its attributes are members too, since the context may leave some out."""
    names, context = wrapper.__tensor_flatten__()
    attributes = {name: getattr(wrapper, name) for name in names} | attributes_of(wrapper)
    parts = {
        "inner": tuple(names),
        "context": context,
        "shape": wrapper.shape,
        "strides": wrapper.stride(),
        "dtype": wrapper.dtype,
    }
    return [*attributes.items(), *((Part(name), part) for name, part in parts.items())]


def assemble(kind: Any, members: Members) -> torch.Tensor:
    items, parts = split(members)
    attributes = dict(items)
    inner = {name: attributes.pop(name) for name in parts["inner"]}
    # The inner tensors are copies with no gaps, so it has none either.
    layout = torch.empty_strided(parts["shape"], parts["strides"], device="meta")
    strides = _tensors.dense_like(layout, "meta").stride()
    made: torch.Tensor = kind.__tensor_unflatten__(inner, parts["context"], layout.shape, strides)
    is_alike = (type(made), made.shape, made.dtype) == (kind, layout.shape, parts["dtype"])
    if not is_alike or any(getattr(made, name) is not one for name, one in inner.items()):
        raise UsageError(
            f"{kind.__name__}.__tensor_unflatten__ doesn't give back the tensor that was "
            "flattened; pass and return its inner tensors instead"
        )
    objects.set_attributes(made, attributes)
    return made


def with_leaves(
    name: str, tensor: torch.Tensor, make: Callable[[str, torch.Tensor], torch.Tensor]
) -> torch.Tensor:
    """A tensor like this one, with what `make` gives for each of its `leaves` in their places."""
    if not is_wrapper(tensor):
        return make(name, tensor)
    inner = {key: with_leaves(f"{name}.{key}", one, make) for key, one in inner_tensors(tensor)}
    if ranks.is_dtensor_class(type(tensor)):
        return ranks.with_local(tensor, inner[ranks.LOCAL])
    return assemble(type(tensor), [(key, inner.get(key, one)) for key, one in members_of(tensor)])


def _outline(tensor: torch.Tensor) -> object:
    if not is_wrapper(tensor):
        return tensor.shape, tensor.dtype
    wrapper: Any = tensor
    inner = [(name, _outline(one)) for name, one in inner_tensors(tensor)]
    if ranks.is_dtensor_class(type(tensor)):
        return wrapper.device_mesh, wrapper.placements, tensor.shape, inner
    return type(tensor), tensor.shape, tensor.dtype, wrapper.__tensor_flatten__()[1], inner


def fits(gradient: torch.Tensor, form: torch.Tensor) -> bool:
    """Whether its leaves, put in the places of the form's, would make its equal."""
    return not (is_wrapper(gradient) or is_wrapper(form)) or _outline(gradient) == _outline(form)


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return with_leaves("", tensor, lambda _, leaf: _tensors.dense_like(leaf, "meta"))


def gradient_form(tensor: torch.Tensor) -> torch.Tensor:
    """How its gradient is laid out, on the meta device. A hit runs no backward pass to show that.
    So a wrapper's is taken to be like its own zeros, which may be plain, and is checked later."""
    dtype = (tensor.is_leaf and getattr(tensor, "grad_dtype", None)) or tensor.dtype
    if ranks.is_dtensor_class(type(tensor)):
        return ranks.with_local(tensor, gradient_form(ranks.local_of(tensor)).to(dtype))
    if is_wrapper(tensor):
        # A subclass may raise anything for an operator that it lacks.
        with contextlib.suppress(Exception):
            return _on_meta(torch.zeros_like(_on_meta(tensor), dtype=dtype, device="meta"))
        tensor = torch.empty_strided(tensor.shape, tensor.stride(), device="meta")
    return torch.empty_like(tensor, dtype=dtype, device="meta", requires_grad=False)
