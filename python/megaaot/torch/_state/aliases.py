"""Other tensors on the memory of the state's, such as the values of a `state_dict()`.

When the state moves, they must go on meaning what they would mean without megaaot.
"""

import collections
import functools
import weakref

import torch

from megaaot._native.library import Layout
from megaaot.torch import _compat, _tensors
from megaaot.torch._collector import all_objects
from megaaot.torch._tensors import Storage


def forbid(storage: Storage, what: str) -> None:
    """From now on, using a tensor that has this storage raises an error."""
    message = f"this tensor refers to {what}, whose memory megaaot has since reused; clone it first"
    _compat.forbid_storage(_compat.storage_id(storage), message)


def _point(tensor: torch.Tensor, storage: Storage, byte_offset: int) -> None:
    offset = byte_offset // tensor.itemsize
    tensor.data = tensor.new_empty(0).set_(storage, offset, tensor.shape, tensor.stride())


class Aliases:
    """Finds them in Python's heap. That is slow, so it is done only if a storage has outlived the
    tensor of the state that it belonged to."""

    def __init__(self, state: list[torch.Tensor]) -> None:
        self._state = set(map(id, state))

    @functools.cached_property
    def _by_storage(self) -> dict[int, list[weakref.ref[torch.Tensor]]]:
        found = collections.defaultdict(list)
        for one in all_objects():
            is_plain = type(one) in _tensors.PLAIN_CLASSES
            if is_plain and id(one) not in self._state and _compat.has_storage(one):
                found[_compat.storage_id(one.untyped_storage())].append(weakref.ref(one))
        return found

    def _on(self, storage: Storage) -> list[torch.Tensor]:
        alive = map(_compat.revived, self._by_storage.get(_compat.storage_id(storage), ()))
        return [t for t in alive if t is not None and t.untyped_storage() is storage and t.numel()]

    def follow(self, old: Storage, start: int, new: Storage, first: Layout) -> None:
        """The bytes of `old` from `start` have become `new`, which begins with `first`."""
        for alias in self._on(old):
            offset = int(alias.storage_offset()) * alias.itemsize - start
            end = offset + _tensors.span(alias)
            if offset >= 0 and end <= new.nbytes() and offset % alias.itemsize == 0:
                _point(alias, new, offset)
            elif end > 0 and offset < new.nbytes() and first.role == "parameter":
                _compat.forbid_tensor(
                    alias,
                    f"this tensor held {first.name} and more, and megaaot has moved that part; add "
                    "this tensor to `state`",
                )

    def evict(self, storage: Storage, name: str) -> None:
        """Its memory is about to get other values, so those who still use it get a copy."""
        aliases = self._on(storage)
        if aliases:
            copy = storage.clone()
            for alias in aliases:
                _point(alias, copy, int(alias.storage_offset()) * alias.itemsize)
        forbid(storage, f"what {name} was before it was replaced")
