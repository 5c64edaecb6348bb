"""Everything that a key was made from, kept so that a step can check it in microseconds."""

import operator
from collections import OrderedDict
from collections.abc import Callable, Collection
from itertools import chain, compress, repeat, starmap
from types import CellType
from typing import Any

import torch

from megaaot.torch._dicts import Dicts, items_of

ABSENT = object()


def cell_value(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT


def _equal(a: Any, b: Any) -> bool:
    return type(a) is type(b) and type(a) in (int, float, str) and repr(a) == repr(b)


def _are_alike(values: list[Any], former: list[Any]) -> bool:
    if len(values) != len(former):
        return False
    if all(map(operator.is_, values, former)):
        return True
    # A setting that is assigned at every step is a new object each time.
    is_new = map(operator.is_not, values, former)
    return all(starmap(_equal, compress(zip(values, former, strict=True), is_new)))


class Watch:
    def __init__(self) -> None:
        self.dicts: list[dict[Any, Any]] = []
        self.lists: list[list[Any]] = []
        # These two are never restored: sets and deques, and the members of classes and modules.
        self.views: list[Collection[Any]] = []
        self.namespaces: list[dict[str, Any]] = []
        # Of these, only one entry each: a function's globals, or the flags that it reads.
        self.holders: list[dict[str, Any]] = []
        self.keys: list[str] = []
        # Of these, one attribute each that no dict holds.
        self.owners: list[object] = []
        self.names: list[str] = []
        # Of these, the class: fully_shard and parametrize, for two, assign another.
        self.instances: list[object] = []
        self.cells: list[CellType] = []
        self.tensors: list[torch.Tensor] = []
        self.follows_addresses = True
        # Those for which it matters whether they require a gradient, by id.
        self.flagged: dict[int, torch.Tensor] = {}
        self.probes: list[Callable[[], object]] = []
        self._dicts = Dicts([])
        self._sequences: list[Collection[Any]] = []
        self._values: list[Any] = []
        self._facts: list[Any] = []
        self._copies: list[Any] = []

    def entry(self, holder: dict[str, Any], key: str) -> Any:
        self.holders.append(holder)
        self.keys.append(key)
        return holder.get(key, ABSENT)

    def attribute(self, owner: object, name: str) -> Any:
        self.owners.append(owner)
        self.names.append(name)
        return getattr(owner, name, None)

    def _entries(self) -> list[Any]:
        return list(map(dict.get, self.holders, self.keys, repeat(ABSENT)))

    def _current_values(self) -> list[Any]:
        """The objects themselves: the id of one that is freed can be given to the next."""
        return [
            *chain.from_iterable(self._sequences),
            *self._entries(),
            *map(getattr, self.owners, self.names, repeat(None)),
            *map(cell_value, self.cells),
        ]

    def _current_facts(self) -> list[Any]:
        return [
            list(map(len, self._sequences)),
            list(map(type, self.instances)),
            self.follows_addresses and list(map(torch.Tensor.data_ptr, self.tensors)),
            list(map(_REQUIRES_GRAD, self.flagged.values())),
            [probe() for probe in self.probes],
        ]

    def seal(self) -> None:
        self._dicts = Dicts(self.dicts + self.namespaces)
        # An OrderedDict keeps an order of its own, apart from that of its entries.
        ordered = [one for one in self.dicts if isinstance(one, OrderedDict) and len(one) > 1]
        self._sequences = [*ordered, *self.lists, *self.views]
        self._values, self._facts = self._current_values(), self._current_facts()

    def holds(self) -> bool:
        """Whether all is as it was sealed. If not, the key may still be the same."""
        for one, items in self._dicts.doubtful():
            if not _are_alike(items_of(one), items):
                return False
        return self._current_facts() == self._facts and _are_alike(
            self._current_values(), self._values
        )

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
