"""Refuses a call of torch.distributed during a recording."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from megaaot._errors import UsageError

_COLLECTIVE_CURE = (
    "a recording can't hold PyTorch's collectives, which belong to one live job; make the step "
    "with data_parallel=True in place of DDP, and make other collectives between steps"
)
# The beginnings of the names of a ProcessGroup's collectives.
_COLLECTIVES = "all _all reduce _reduce broadcast gather scatter send recv barrier"


def _sequence_numbers() -> list[int]:
    numbers = []
    for group in dist.distributed_c10d._world.pg_map:
        with contextlib.suppress(RuntimeError):
            numbers.append(group._get_sequence_number_for_group())  # type: ignore[attr-defined]
    return numbers


@contextlib.contextmanager
def refusing_collectives(cure: str = _COLLECTIVE_CURE) -> Iterator[None]:
    """On one rank a collective would vanish from the graph, and the other ranks may not be there.

    Those made from Python are stopped before they start, and the rest are noticed afterwards.
    """
    if not dist.is_available() or not dist.is_initialized():
        yield
        return

    def refuse(*_: Any, **__: Any) -> None:
        raise UsageError(cure)

    before = _sequence_numbers()
    with contextlib.ExitStack() as undo:
        for name, method in list(vars(dist.ProcessGroup).items()):
            if name.startswith(tuple(_COLLECTIVES.split())):
                undo.callback(setattr, dist.ProcessGroup, name, method)
                setattr(dist.ProcessGroup, name, refuse)
        yield
    if _sequence_numbers() != before:
        refuse()
