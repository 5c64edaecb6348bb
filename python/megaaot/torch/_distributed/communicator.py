"""The communicator that the graphs use, and the guard that keeps a broken job from saving."""

import functools
import os
from typing import Any

import torch
import torch.distributed as dist

from megaaot._native.handles import Communicator
from megaaot.torch import _compat

_communicator: Communicator | None = None


def rank_count(device: torch.device) -> int:
    if not dist.is_initialized() and os.environ.get("WORLD_SIZE", "1") != "1":
        with torch.cuda.device(device):
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    return dist.get_world_size() if dist.is_initialized() else 1


def connect(device: torch.device, size: int) -> Communicator:
    """Makes one for the graphs alone, so that it can be aborted with no harm to PyTorch's."""
    global _communicator
    if _communicator is not None and _communicator.size == size:
        return _communicator
    rank = dist.get_rank() if size > 1 else 0
    with torch.cuda.device(device):
        torch.cuda.synchronize()
        identity = (
            Communicator.make_id() if rank == 0 and size > 1 else bytes(Communicator.ID_BYTES)
        )
        if size > 1:
            sent = torch.tensor(list(identity), dtype=torch.uint8, device=device)
            dist.broadcast(sent, 0)
            identity = bytes(sent.tolist())
        _communicator = Communicator(identity, rank, size)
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
