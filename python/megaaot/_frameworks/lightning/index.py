"""A batch's number, for a step that is given one.

An int would be in the key, and each batch would need a recording. This keeps it in a tensor on the
host. A step that ignores it has one recording, and one that asks `index % 100 == 0` has two, since
what a step reads from such a tensor is assumed and checked at each call.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch

Operator = Callable[[Any, Any], Any]


def _method(apply: Operator, is_exact: bool = True, is_reflected: bool = False) -> Operator:
    """`is_exact` says that a tensor of integers gives what Python's integers do."""

    def method(self: "Index", other: Any) -> Any:
        stays = is_exact and type(other) in (int, Index)
        mine = self.tensor if stays else int(self)
        if type(other) is Index:
            other = other.tensor if stays else int(other)
        result = apply(other, mine) if is_reflected else apply(mine, other)
        if not stays:
            return result
        return bool(result) if result.dtype == torch.bool else Index(result)

    return method


class Index:
    """`is_batchs` is false for another number, such as one that was worked out from that."""

    def __init__(self, tensor: torch.Tensor, is_batchs: bool = False) -> None:
        self.tensor, self.is_batchs = tensor, is_batchs

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return int

    def __index__(self) -> int:
        return int(self.tensor)

    def __bool__(self) -> bool:
        return bool(self.tensor != 0)

    def __hash__(self) -> int:
        return hash(int(self))

    def __format__(self, specification: str) -> str:
        return format(int(self), specification)

    def __repr__(self) -> str:
        return repr(int(self))

    def __neg__(self) -> "Index":
        return Index(-self.tensor)


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Index, f"__{_name}__", _method(getattr(operator, _name)))
_EXACT = ("add", "sub", "mul", "floordiv", "mod", "and", "or", "xor", "rshift")
for _name in (*_EXACT, "truediv", "pow", "lshift", "divmod"):
    _apply = getattr(operator, f"__{_name}__", divmod)
    setattr(Index, f"__{_name}__", _method(_apply, _name in _EXACT))
    setattr(Index, f"__r{_name}__", _method(_apply, _name in _EXACT, is_reflected=True))
