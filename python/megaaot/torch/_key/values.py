"""Python's values as JSON, for a later process that has to make them again."""

import collections
import enum
import importlib
import logging
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch

from megaaot.torch import _tensors
from megaaot.torch._calls.trees import find_named
from megaaot.torch._key import classes, code
from megaaot.torch._key.guard import ABSENT

Tree = Any  # JSON

_PLAIN = (type(None), bool, int, float, str)
_SEQUENCES = {kind.__name__: kind for kind in (tuple, list, set, frozenset, torch.Size)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, collections.OrderedDict)}
_TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)


class UnstorableError(Exception):
    """Its text is the name of the class."""


def name_of(value: Any) -> list[str] | None:
    """Where a class or a function is found in any process, if it is."""
    name = [
        code.module_name(getattr(value, "__module__", None)),
        getattr(value, "__qualname__", ""),
    ]
    return name if find_named(*name) is value else None


def encode(value: Any, known: Callable[[Any], Tree | None]) -> Tree:
    """`known` gives a tree for the objects that the other process has too, for their ids, and
    for GPU tensors."""
    kind = type(value)
    if kind in _PLAIN:
        return (known(value) or value) if kind is int else value
    if value is ABSENT:
        return ["absent"]
    if kind in _TORCH_CONSTANTS:
        return ["named", "torch", str(value).removeprefix("torch.")]
    if kind is torch.device:
        return ["device", value.type]
    tree = known(value)
    return encode_new(value, known) if tree is None else tree


def encode_new(value: Any, known: Callable[[Any], Tree | None]) -> Tree:
    """The tree of an object that the other process is to make anew."""
    kind = type(value)

    def each(items: Any) -> list[Tree]:
        return [encode(item, known) for item in items]

    if kind in _SEQUENCES.values():
        items = each(value)
        return [kind.__name__, *(sorted(items, key=repr) if "set" in kind.__name__ else items)]
    if kind in _MAPPINGS.values():
        return [kind.__name__, *map(each, value.items())]
    if kind is torch.Tensor and not _tensors.on_gpu(value) and not value.requires_grad:
        return ["host", *each([value.flatten().tolist(), value.dtype, value.shape])]
    if issubclass(kind, logging.Logger):
        return ["logger", value.name]
    if kind is types.ModuleType:
        return ["module", value.__name__]
    if issubclass(kind, enum.Enum) and (name := name_of(kind)):
        # A combination of flags has no name of its own.
        if value.name not in kind.__members__:
            return ["member", *each([kind, value.value])]
        return ["named", name[0], f"{name[1]}.{value.name}"]
    if kind is types.MethodType:
        return ["method", *each([value.__func__, value.__self__])]
    if callable(value) and (name := name_of(value)):
        return ["named", *name]
    if issubclass(kind, tuple) and hasattr(kind, "_make"):
        return ["record", *each([kind, *value])]
    is_plain = kind is types.SimpleNamespace or classes.native_base(kind) is None
    # A new layer's parameters would have to be trained, and they are not in the state.
    if is_plain and not classes.slots(kind) and not issubclass(kind, torch.nn.Module):
        return ["instance", *each([kind, dict(classes.attributes(value) or {})])]
    raise UnstorableError(kind.__qualname__)


def decode(tree: Tree, known: Mapping[str, Callable[..., Any]]) -> Any:
    """`known` has, by their first words, the makers of the trees that `encode`'s `known` gave."""
    if not isinstance(tree, list):
        return tree
    word, *rest = tree
    if word in known:
        return known[word](*rest)
    if word in _MAPPINGS:
        return _MAPPINGS[word]([decode(part, known) for part in pair] for pair in rest)
    parts = [decode(part, known) for part in rest]
    return _SEQUENCES[word](parts) if word in _SEQUENCES else _MAKERS[word](*parts)


def _instance(kind: Any, attributes: dict[str, Any]) -> Any:
    made = kind() if kind is types.SimpleNamespace else object.__new__(kind)
    if attributes:
        vars(made).update(attributes)
    return made


_MAKERS: dict[str, Callable[..., Any]] = {
    "absent": lambda: ABSENT,
    "named": find_named,
    "logger": logging.getLogger,
    "module": importlib.import_module,
    # Each rank has a GPU of its own, and all have one recording.
    "device": lambda kind: torch.empty(0, device=kind).device,
    "host": lambda items, dtype, shape: torch.tensor(items, dtype=dtype, device="cpu").view(shape),
    "member": lambda kind, value: kind(value),
    "method": types.MethodType,
    "record": lambda kind, *items: kind._make(items),
    "instance": _instance,
}
