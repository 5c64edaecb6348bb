"""A step's effects on the host: the assignments that a launch makes again after its graph.

An effect names its place by the path of what holds it, so it is bound to a reading's objects. A GPU
tensor among its values is an output of the graph.
"""

import types
from collections.abc import Callable, Mapping
from typing import Any

import torch

from megaaot.torch import _compat, _tensors
from megaaot.torch._calls import attributes
from megaaot.torch._calls.trees import nested_tensors
from megaaot.torch._key import values
from megaaot.torch._key.places import Place, Write
from megaaot.torch._key.reading import Reading, paths_of
from megaaot.torch._state.inventory import assigned
from megaaot.torch._tensors import Tensors

Effect = list[Any]  # JSON: the holder's path, how it holds, and the trees of the key and the value
# By id, each with the object itself, so that no other is given that id.
Numbers = dict[int, tuple[int, Any]]


def name_of(path: str, key: object) -> str:
    holder = path.removesuffix(":cell").removesuffix(":class").removesuffix(":tensor")
    holder = holder.removesuffix(f".{_compat.BUFFERS}")
    if key is None:
        return holder
    return f"{holder}.{type(key).__name__ if isinstance(key, torch.Tensor) else key}"


def _view_tree(tensor: torch.Tensor, bases: Tensors) -> Any:
    """The tree for a view of one of `bases`, or None. It is made again as a view, since a copy
    wouldn't go on showing the base's values."""
    for path, base in bases.items() if tensor.numel() else ():
        offset = tensor.data_ptr() - base.data_ptr()
        if 0 <= offset < _tensors.span(base):
            if tensor.requires_grad or tensor.dtype != base.dtype:
                raise values.UnstorableError(f"view of {name_of(path, None)}")
            layout = [list(tensor.shape), list(tensor.stride()), offset // tensor.itemsize]
            return ["view", path, *layout]
    return None


def encode(
    path: str, place: Place, value: Any, now: Reading, made: Numbers
) -> tuple[Effect, Tensors]:
    """Encodes an assignment, and gives the GPU tensors in it. Raises values.UnstorableError.

    `made` numbers the new objects of one call's effects, so that one in two places stays one.
    """
    tensors: Tensors = {}
    replaced = now.replaced()
    # What a replaced place holds is another tensor at each call, so it is copied.
    lasting = {name: one for name, one in now.objects.items() if id(one) not in replaced}
    paths = paths_of(lasting)
    bases = {
        name: one
        for name, one in lasting.items()
        if type(one) in _tensors.PLAIN_CLASSES and _tensors.on_gpu(one) and one.grad_fn is None
    }

    def known(one: Any) -> Any:
        if type(one) is int:
            return ["id", paths[one]] if one in paths else None
        if id(one) in paths:
            return ["object", paths[id(one)]]
        if id(one) in made:
            return ["again", made[id(one)][0]]
        if not isinstance(one, torch.Tensor) or not _tensors.on_gpu(one):
            if isinstance(one, tuple | types.MethodType):
                return None
            tree = values.encode_new(one, known)
            return ["first", made.setdefault(id(one), (len(made), one))[0], tree]
        if type(one) is not torch.Tensor:
            raise values.UnstorableError(type(one).__name__)
        if hung := attributes.of(one):
            raise values.UnstorableError(f"tensor with the attribute {min(hung)}")
        if one.retains_grad or (one.is_leaf and one.grad is not None):
            raise values.UnstorableError("tensor that gets a gradient")
        if view := _view_tree(one, bases):
            return view
        number = made.setdefault(id(one), (len(made), one))[0]
        # Two other keys can read alike, as two parameters do, or 1 and "1".
        is_plain_key = place.key is None or type(place.key) is str
        suffix = (len(tensors) or "") if is_plain_key else f"#{number}"
        name = f"{name_of(path, place.key)}:after{suffix}".replace(" ", "_")
        tensors[name] = one
        return ["first", number, ["tensor", name]]

    def known_key(one: Any) -> Any:
        # A new object that is hashed by its identity would be another key in every process.
        kind: Any = type(one)
        if kind is int:
            return known(one)
        if id(one) not in paths and kind.__hash__ is object.__hash__:
            raise values.UnstorableError(f"key of class {kind.__name__}")
        return ["object", paths[id(one)]] if id(one) in paths else None

    key = values.encode(place.key, known_key)
    return [path, place.how, key, values.encode(value, known)], tensors


def _view(base: torch.Tensor, shape: list[int], strides: list[int], offset: int) -> torch.Tensor:
    view = base.detach().as_strided(shape, strides, int(base.storage_offset()) + offset)
    assigned[view] = None
    return view


def _note_successors(old: Any, new: Any) -> None:
    """Keeps the new tensors out of the state, and any of the state's that they replace in it."""
    before = dict(nested_tensors("", old))
    for name, tensor in nested_tensors("", new):
        former = before.get(name)
        if former is not None and tensor in assigned:
            is_state = _tensors.on_gpu(former) and former.grad_fn is None
            assigned[tensor] = assigned.get(former, former if is_state else None)


def apply(
    effects: list[Effect], objects: Mapping[str, Any], tensor: Callable[[str], torch.Tensor]
) -> list[Write]:
    """Makes the assignments, and returns what would undo them. `tensor` gives each output."""

    def keep(name: str) -> torch.Tensor:
        result = tensor(name)
        assigned[result] = None
        return result

    made: dict[int, Any] = {}
    known: dict[str, Callable[..., Any]] = {
        "first": lambda number, tree: made.setdefault(number, values.decode(tree, known)),
        "again": made.__getitem__,
        "object": objects.__getitem__,
        "id": lambda path: id(objects[path]),
        "tensor": keep,
        "view": lambda path, *layout: _view(objects[path], *layout),
    }
    writes = []
    for path, how, key, tree in effects:
        place = Place(objects[path], how, values.decode(key, known))
        value = values.decode(tree, known)
        writes.append(Write(place, place.get(), value, ""))
        _note_successors(writes[-1].old, value)
        place.set(value)
    return writes
