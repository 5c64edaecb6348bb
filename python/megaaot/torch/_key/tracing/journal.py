"""What a traced call writes on the host, so that it can be undone, and repeated or refused."""

import contextvars
import itertools
import operator
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from megaaot.torch import _compat, _tensors
from megaaot.torch._key import natives
from megaaot.torch._key.guard import ABSENT
from megaaot.torch._key.places import Place, Write


def _are_same(old: list[Any], new: list[Any]) -> bool:
    return len(old) == len(new) and all(map(operator.is_, old, new))


def _dict_writes(write: Write, owner: object) -> list[Write]:
    """One for each entry that changed, unless that would leave the entries in another order."""
    holder, old, new = write.place.holder, dict(write.old), dict(write.new)
    if [key for key in old if key in new] + [key for key in new if key not in old] != list(new):
        return [write]
    return [
        Write(
            Place(holder, "item", key) if owner is None else Place(owner, "attribute", key),
            old.get(key, ABSENT),
            new.get(key, ABSENT),
            write.line,
        )
        for key in old | new
        if old.get(key, ABSENT) is not new.get(key, ABSENT)
        and not (type(owner) is ModuleType and _compat.is_dynamo_global(key))
    ]


class Journal:
    """Each place's value is saved just before the call can first change it."""

    def __init__(self) -> None:
        self._saved: dict[Any, tuple[Place, Any, str]] = {}
        self.owners: dict[int, Any] = {}  # by the id of an object's own dict

    def save(self, place: Place, line: Callable[[], str]) -> None:
        if place.identity() not in self._saved:
            self._saved[place.identity()] = place, place.get(), line()

    def has_changed(self, place: Place) -> bool:
        """Whether the call has written there. What it then reads there is no part of the key."""
        saved = self._saved.get(place.identity())
        return saved is not None and saved[1] is not place.get()

    def writes(self) -> tuple[list[Write], list[Place]]:
        """The places that differ from the start of the call, and those that ended as they began."""
        found: dict[Any, Write] = {}
        for place, old, line in self._saved.values():
            writes = [Write(place, old, place.get(), line)]
            if place.how == "contents":
                is_dict = issubclass(type(place.holder), dict)
                flat = itertools.chain.from_iterable if is_dict else iter
                if _are_same([*flat(old)], [*flat(writes[0].new)]):
                    continue
                if is_dict:
                    writes = _dict_writes(writes[0], self.owners.get(id(place.holder)))
            for write in writes:
                found.setdefault(write.place.identity(), write)
        changed = [write for write in found.values() if write.old is not write.new]
        return changed, [write.place for write in found.values() if write.old is write.new]

    def clear(self) -> None:
        self._saved.clear()


class Snapshot:
    """An object that C can change unseen, as it was when the call first used it."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self._text = self._read()
        self._restore: Callable[[], object] = bool
        if access := natives.generator_access(value):
            state = access[0]()
            self._restore = lambda: access[1](state)
        elif isinstance(value, torch.Tensor):
            self._keep_tensor(value)
        elif self._text is not None and hasattr(value, "__array_interface__") and value.ndim:
            copy = value.copy()
            self._restore = lambda: value.flags.writeable and value.__setitem__(..., copy)

    def _keep_tensor(self, tensor: torch.Tensor) -> None:
        is_plain = type(tensor) in _tensors.PLAIN_CLASSES and tensor.layout == torch.strided
        if not is_plain or not tensor.is_leaf or tensor.is_meta or tensor.is_inference():
            return
        if not _tensors.on_gpu(tensor) and self._text is None:
            return
        data, copy, gradient = tensor.data, tensor.data.to("cpu", copy=True), tensor.grad

        def restore() -> None:
            tensor.data, tensor.grad = data, gradient
            if not torch.equal(data.cpu(), copy) and 0 not in data.stride():
                data.copy_(copy)

        self._restore = restore

    def _read(self) -> str | None:
        if isinstance(self.value, torch.Tensor) and _tensors.on_gpu(self.value):
            return None
        return natives.text_if_readable(self.value)

    def has_changed(self) -> bool:
        return self._read() != self._text

    def restore(self) -> None:
        self._restore()


class ContextSnapshot(Snapshot):
    def __init__(self, variable: "contextvars.ContextVar[Any]") -> None:
        self.value, self._held = variable, natives.context_value(variable)

    def has_changed(self) -> bool:
        return natives.context_value(self.value) is not self._held

    def restore(self) -> None:
        if self.has_changed() and self._held not in (LookupError, ABSENT):
            self.value.set(self._held)
