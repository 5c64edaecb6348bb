"""Everything that a key was made from, kept so that a step can check it in microseconds."""

import operator
from collections.abc import Callable
from itertools import chain
from types import CellType
from typing import Any

import torch

ABSENT = object()


def cell_value(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT


def _equal(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and type(a) in (int, float, str) and repr(a) == repr(b))


class Watch:
    def __init__(self) -> None:
        self.dicts: list[dict[Any, Any]] = []
        self.lists: list[list[Any]] = []
        # Of these, only one entry each: a function's globals, or the flags that it reads.
        self.holders: list[dict[str, Any]] = []
        self.keys: list[str] = []
        self.cells: list[CellType] = []
        self.tensors: list[torch.Tensor] = []
        self.follows_addresses = True
        self.probes: list[Callable[[], object]] = []
        # Most dicts are tables of hooks with nothing in them, which are quicker to check apart.
        self._empty: list[dict[Any, Any]] = []
        self._filled: list[dict[Any, Any]] = []
        self._values: list[Any] = []
        self._facts: list[Any] = []
        self._copies: list[Any] = []

    def entry(self, holder: dict[str, Any], key: str) -> Any:
        self.holders.append(holder)
        self.keys.append(key)
        return holder.get(key, ABSENT)

    def _entries(self) -> list[Any]:
        return list(map(dict.get, self.holders, self.keys, [ABSENT] * len(self.keys)))

    def _current_values(self) -> list[Any]:
        return [
            *chain.from_iterable(map(dict.values, self._filled)),
            *chain.from_iterable(self.lists),
            *self._entries(),
            *map(cell_value, self.cells),
        ]

    def _current_facts(self) -> list[Any]:
        return [
            any(map(len, self._empty)),
            list(map(len, self._filled)),
            list(chain.from_iterable(self._filled)),
            list(map(len, self.lists)),
            self.follows_addresses and list(map(torch.Tensor.data_ptr, self.tensors)),
            list(map(_REQUIRES_GRAD, self.tensors)),
            [probe() for probe in self.probes],
        ]

    def seal(self) -> None:
        self._empty = [one for one in self.dicts if len(one) == 0]
        self._filled = [one for one in self.dicts if len(one) > 0]
        self._values, self._facts = self._current_values(), self._current_facts()

    def holds(self) -> bool:
        """Whether all is as it was sealed. If not, the key may still be the same."""
        try:
            if self._current_facts() != self._facts:
                return False
        except RuntimeError:  # a dict's key is now a tensor that can't be compared
            return False
        values = self._current_values()
        if all(map(operator.is_, values, self._values)):
            return True
        # A rate that is assigned at every step is a new object each time.
        return all(map(_equal, values, self._values))

    def save(self) -> None:
        containers = [*map(dict, self.dicts), *map(list, self.lists)]
        self._copies = [containers, self._entries(), list(map(cell_value, self.cells))]

    def restore(self) -> None:
        """Undoes what running the step has done to Python's objects since `save`."""
        containers, entries, cells = self._copies
        for mapping, copy in zip(self.dicts, containers, strict=False):
            if len(mapping) != len(copy) or not all(
                map(operator.is_, mapping.values(), copy.values())
            ):
                mapping.clear()
                for key, value in copy.items():
                    mapping[key] = value
        for items, copy in zip(self.lists, containers[len(self.dicts) :], strict=True):
            items[:] = copy
        for holder, key, value in zip(self.holders, self.keys, entries, strict=True):
            if value is ABSENT:
                holder.pop(key, None)
            else:
                holder[key] = value
        for cell, value in zip(self.cells, cells, strict=True):
            if value is not ABSENT:
                cell.cell_contents = value


_REQUIRES_GRAD = operator.attrgetter("requires_grad")
