"""The communicator that the graphs use, and the guard that keeps a broken job from saving."""

import contextlib
import functools
import itertools
import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from megaaot._native.handles import Communicator
from megaaot.torch import _compat, _settings
from megaaot.torch._compat import ranks

_communicator: Communicator | None = None
_place = 0, 0  # its rank and its size
_numbers = itertools.count()  # of the entries in the store


def rank_count(device: torch.device) -> int:
    if not dist.is_initialized() and os.environ.get("WORLD_SIZE", "1") != "1":
        with torch.cuda.device(device):
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    return dist.get_world_size() if dist.is_initialized() else 1


@contextlib.contextmanager
def from_first_rank(name: str, own: bytes) -> Iterator[bytes]:
    """Gives every rank what rank 0 has, through the job's store, which needs no communicator of
    PyTorch's. What is done meanwhile must wait for all ranks, since the entry is then removed."""
    if _settings.played_rank_folder() or not ranks.world():
        yield own
        return
    store, key, is_first = ranks.store(), f"megaaot/{name}/{next(_numbers)}", not dist.get_rank()
    if is_first:
        store.set(key, own)
    try:
        yield store.get(key)
    finally:
        if is_first:
            store.delete_key(key)


def connect(device: torch.device, size: int) -> Communicator:
    """Makes one for the graphs alone, so that it can be aborted with no harm to PyTorch's."""
    global _communicator, _place
    rank = dist.get_rank() if size > 1 else 0
    if _communicator is not None and _place == (rank, size):
        return _communicator
    with torch.cuda.device(device):
        torch.cuda.synchronize()
        if _settings.played_rank_folder():
            # Imported here, since a real job never needs it.
            from megaaot.torch._distributed import played_files

            played_files.begin_training()
            _communicator = Communicator(None, rank, size)
        elif size == 1:
            _communicator = Communicator(bytes(Communicator.ID_BYTES), rank, size)
        else:
            with from_first_rank("id", b"" if rank else Communicator.make_id()) as identity:
                _communicator = Communicator(identity, rank, size)
    _place = rank, size
    return _communicator


class _SaveGuard:
    """Fails a model's `state_dict` once a peer is lost. Reading its tensors would fail too, but
    only after `torch.save` had emptied the last checkpoint's file, and without the cause."""

    def __call__(self, *_: Any) -> None:
        if _communicator is not None:
            try:
                torch.cuda.synchronize()
            finally:
                _communicator.check()

    def __reduce__(self) -> Any:
        """A model that is saved whole must load without megaaot, so this becomes an idle call."""
        return functools.partial, (slice,)


_GUARD = _SaveGuard()


def guard_saving(module: torch.nn.Module) -> None:
    hooks = _compat.state_dict_pre_hooks(module)
    if _GUARD not in hooks.values():
        hooks[id(_GUARD)] = _GUARD
