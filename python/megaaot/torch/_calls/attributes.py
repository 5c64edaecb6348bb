"""Attributes that are hung on a call's tensors and containers, such as `batch.scale = 2.0`.

A recorded call gets copies of its arguments. An attribute that is a constant is in the key, and is
put on the copy. Any other is withheld, and a call that reads it is refused.
"""

import enum
from collections import UserDict
from collections.abc import Iterable
from typing import Any

import torch

from megaaot._errors import UsageError
from megaaot.torch import _compat

JSON_CONSTANTS = (type(None), bool, int, float, str)
CONSTANTS: tuple[type, ...] = (*JSON_CONSTANTS, enum.Enum, torch.dtype, torch.device)
CONSTANTS += (bytes, complex, range, torch.layout, torch.memory_format)


class Withheld:
    """Stands, in the copy of an argument, for an attribute that can't be in the key."""

    def __init__(self, name: str) -> None:
        self._name = name

    def refuse(self, *_: Any, **__: Any) -> Any:
        raise UsageError(f"the step uses {self._name}; pass that as an argument of its own")

    __getattr__ = __getitem__ = __call__ = __bool__ = __len__ = __iter__ = __eq__ = refuse
    __float__ = __index__ = __add__ = __radd__ = __mul__ = __rmul__ = __rtruediv__ = refuse


def origin_of(withheld: Withheld) -> str:
    """The name of the attribute that it stands for."""
    return withheld._name


def is_constant(value: Any) -> bool:
    if type(value) in (tuple, torch.Size):
        return all(map(is_constant, value))
    return isinstance(value, CONSTANTS)


def of(value: Any, members: Iterable[tuple[Any, Any]] = ()) -> dict[str, Any]:
    """A value's attributes, but for its `members` and what Dynamo and `enum` keep there."""
    own = getattr(value, "__dict__", None)
    if not own:
        return {}
    skipped = {key for key, _ in members}
    if isinstance(value, UserDict):
        skipped.add("data")
    elif isinstance(value, enum.Enum):
        skipped.update(name for name in own if name.startswith("_") and name.endswith("_"))
    dynamos = _compat.DYNAMO_ATTRIBUTES
    return {k: item for k, item in own.items() if k not in skipped and not k.startswith(dynamos)}


def marked(shape: Any, found: dict[str, Any]) -> Any:
    """Adds the attributes to what stands for a value in the key."""
    texts = (f".{k}={v if is_constant(v) else type(v)!r}" for k, v in found.items())
    return (shape, *texts) if found else shape


def give(copy: Any, name: str, found: dict[str, Any]) -> None:
    for key, item in found.items():
        vars(copy)[key] = item if is_constant(item) else Withheld(f"{name}.{key}")
