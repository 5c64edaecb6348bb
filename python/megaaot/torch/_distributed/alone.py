"""Has this process play one rank of a job with no peers, under `megaaot record --ranks`.

The trainer runs as it is. Its collectives only fill their results from this rank's own values, so
what it trains is not the job's, and it is kept from saving that.
"""

import contextlib
import itertools
import os
import pickle
import warnings
from pathlib import Path
from typing import Any

import torch

from megaaot.torch import _groups, _tensors
from megaaot.torch._compat import alone, collectives
from megaaot.torch._compat.collectives import Collective, Work
from megaaot.torch._distributed import played_files, played_network

_lasting = contextlib.ExitStack()
_done = Work(tuple)


@torch.no_grad()
def _stand_in(one: Collective) -> Work:
    """Fills what it writes with what it reads, cut short or repeated to fit."""
    if one.name not in ("barrier", "monitored_barrier"):
        played_files.spoil()
    sources = [tensor.reshape(-1) for tensor in _tensors.operands(one.inputs) if tensor.numel()]
    is_in_place = not one.inputs and one.name not in ("scatter", "receive")
    for index, target in enumerate(() if is_in_place else _tensors.operands(one.outputs)):
        if sources:
            source = sources[index % len(sources)]
            whole = source.repeat(-(-target.numel() // len(source)))
            target.copy_(whole[: target.numel()].view(target.shape))
        elif target.is_floating_point():
            # These may be weights, and zeros would leave verification little to compare.
            target.copy_(
                torch.arange(target.numel(), device=target.device).view(target.shape).sin() / 50
            )
        else:
            target.zero_()
    return _done


class _Objects:
    """Keeps what a rank broadcasts, for the ranks that are played after it. Rank 0 is the first."""

    def __init__(self, folder: Path, rank: int) -> None:
        self._folder, self._rank = folder, rank
        self._numbers = itertools.count()

    def broadcast(self, objects: list[Any], sender: int) -> None:
        file = self._folder / f"objects-{next(self._numbers)}"
        if sender == self._rank:
            file.write_bytes(pickle.dumps(objects))
        elif file.exists():
            objects[:] = pickle.loads(file.read_bytes())


def _may_save() -> bool:
    if is_spoiled := played_files.is_spoiled():
        warnings.warn(
            "megaaot: no checkpoint is saved under `megaaot record --ranks`, since a rank with no "
            "peers doesn't train as the job does",
            stacklevel=4,
        )
        played_network.leave()
    return not is_spoiled


def play(where: str) -> None:
    """`where` is the command's folder. Each group that is made adds its strides to a file there."""
    folder = Path(where)
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])

    def on_group(members: list[int]) -> None:
        axes = _groups.axes_among(members, size) if members else None
        with (folder / "strides").open("a") as file:
            file.writelines(f"{stride}\n{count * stride}\n" for count, stride in axes or ())

    played_files.protect()
    # The command has set a port that says to import megaaot first.
    os.environ["MASTER_PORT"] = "0"
    alone.fake_groups(rank, size, on_group)
    alone.replace_object_broadcast(_Objects(folder, rank).broadcast)
    alone.guard_checkpoints(_may_save)
    _lasting.enter_context(collectives.intercepting(_stand_in, every_thread=True))
