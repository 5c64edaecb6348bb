"""The guard of a reading: all that it was made from, which a call checks in microseconds."""

import operator
from collections import OrderedDict
from collections.abc import Callable, Collection
from itertools import chain, compress, repeat, starmap
from types import CellType
from typing import Any

import torch

from megaaot.torch import _compat
from megaaot.torch._key.attributes import Attributes
from megaaot.torch._key.dicts import Dicts, items_of

ABSENT: Any = object()
# Of a larger dict, such as a module's globals, it is quicker to fetch the few entries that matter.
_SCANNED_MAX = 64


def cell_value(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT


def slot_value(descriptor: Any, owner: object) -> Any:
    try:
        return descriptor.__get__(owner)
    except AttributeError:
        return ABSENT


def _equal(a: Any, b: Any) -> bool:
    return type(a) is type(b) and type(a) in (int, float, str, bytes) and repr(a) == repr(b)


def _are_alike(values: list[Any], former: list[Any]) -> bool:
    if len(values) != len(former):
        return False
    if all(map(operator.is_, values, former)):
        return True
    # A setting that is assigned at every step is a new object each time.
    is_new = map(operator.is_not, values, former)
    return all(starmap(_equal, compress(zip(values, former, strict=True), is_new)))


def _part_of(holder: dict[Any, Any], keys: list[Any] | None) -> list[Any]:
    return items_of(holder) if keys is None else [dict.get(holder, key, ABSENT) for key in keys]


class Guard:
    """A walk adds to it and then seals it. A *probe* is a function whose result must stay equal."""

    def __init__(self) -> None:
        self.sequences: list[Collection[Any]] = []  # lists, sets and deques
        self.instances: list[object] = []  # of these, the class, which fully_shard assigns
        self.cells: list[CellType] = []
        self.tensors: list[torch.Tensor] = []
        self.follows_addresses = True
        self.probes: list[Callable[[], object]] = []
        # By id: a dict, and the keys that matter, or None for all of them and their order.
        self._dicts: dict[int, tuple[dict[Any, Any], list[Any] | None]] = {}
        self._owners: list[object] = []
        self._names: list[str] = []

    def whole(self, holder: dict[Any, Any]) -> None:
        self._dicts[id(holder)] = holder, None

    def entries(self, holder: dict[Any, Any], keys: Collection[Any]) -> None:
        known = self._dicts.setdefault(id(holder), (holder, []))[1]
        if known is not None:
            known += keys

    def entry(self, holder: dict[Any, Any], key: Any) -> Any:
        self.entries(holder, (key,))
        return dict.get(holder, key, ABSENT)

    def attribute(self, owner: object, name: str) -> Any:
        """Guards an attribute that no dict holds, and returns it."""
        self._owners.append(owner)
        self._names.append(name)
        return getattr(owner, name, None)

    def _current_values(self) -> list[Any]:
        """Gives the objects themselves, not ids: a freed object's id can be given to the next."""
        return [
            *chain.from_iterable(self.sequences),
            *map(dict.get, self._holders, self._keys, repeat(ABSENT)),
            *map(cell_value, self.cells),
        ]

    def _current_facts(self) -> list[Any]:
        return [
            list(map(len, self.sequences)),
            list(map(type, self.instances)),
            self.follows_addresses and list(map(torch.Tensor.data_ptr, self.tensors)),
            [probe() for probe in self.probes],
        ]

    def seal(self) -> None:
        self._scanned, self._holders, self._keys = [], [], []
        for holder, keys in self._dicts.values():
            if keys is None or len(holder) <= max(_SCANNED_MAX, 4 * len(keys)):
                self._scanned.append((holder, keys, _part_of(holder, keys)))
            else:
                self._holders += [holder] * len(keys)
                self._keys += keys
            # An OrderedDict keeps an order of its own, apart from that of its entries.
            if keys is None and isinstance(holder, OrderedDict) and len(holder) > 1:
                self.sequences.append(holder)
        self._filter = Dicts([holder for holder, _, _ in self._scanned])
        self._attributes = Attributes(self._owners, self._names)
        self._has_layouts = _compat.layouts_check(self.tensors)
        self._values, self._facts = self._current_values(), self._current_facts()

    def holds(self) -> bool:
        """Whether all is as it was sealed. If not, the key may still be the same."""
        mark, attributes = self._filter.mark(), self._attributes
        for number in self._filter.maybe_changed():
            holder, keys, former = self._scanned[number]
            if not _are_alike(_part_of(holder, keys), former):
                return False
        self._filter.accept(mark)
        return (
            self._has_layouts()
            and self._current_facts() == self._facts
            and _are_alike(self._current_values(), self._values)
            and (attributes.are_same() or _are_alike(attributes.current(), attributes.former))
        )
