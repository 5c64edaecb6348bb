"""The part of a state that FSDP2 or DDP manages: readies it for a step, and for a plain call."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from megaaot.torch._calls import dtensors
from megaaot.torch._compat import fsdp, ranks


def is_shared_with_ranks(objects: Iterable[object]) -> bool:
    """Whether other ranks hold the rest of these modules' weights, or copies under DDP."""
    modules = (one for one in objects if isinstance(one, torch.nn.Module) and ranks.world())
    return any(
        isinstance(inner, DistributedDataParallel)
        or any(map(dtensors.is_dtensor, inner.parameters(recurse=False)))
        for module in modules
        for inner in module.modules()
    )


class Managed:
    """Making one does what a first forward pass would, since a hit has none. So the first call and
    the later ones find one state, and have one key."""

    def __init__(self, objects: Iterable[object] = ()) -> None:
        modules = self.modules = [one for one in objects if isinstance(one, torch.nn.Module)]
        inner = [one for module in modules for one in module.modules()] if ranks.world() else []
        self.fsdp = fsdp.states_of(modules) if inner else []
        self.padded = fsdp.settle(self.fsdp)  # each sharded parameter, with what FSDP gathers
        self.ddp: list[Any] = [one for one in inner if isinstance(one, DistributedDataParallel)]
        self.ddp = list(dict.fromkeys(self.ddp))
        self.has_sync_batch_norm = any(isinstance(one, torch.nn.SyncBatchNorm) for one in inner)
        for one in self.ddp:
            ranks.settle_ddp(one)

    def before_call(self) -> None:
        """Drops the weights that FSDP has gathered or is gathering, which a launch would leave
        stale. Before a plain call all ranks must too, or they would differ in what they gather."""
        fsdp.reshard(self.fsdp)

    def after_plain_call(self) -> None:
        """Call it if all ranks have run plainly. The next plain call may be one rank's alone."""
        for one in self.ddp:
            ranks.rebuild_ddp_buckets(one)
