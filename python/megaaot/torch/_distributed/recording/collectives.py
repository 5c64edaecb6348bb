"""Refuses a call of torch.distributed during a recording."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from megaaot._errors import UsageError
from megaaot.torch import _compat
from megaaot.torch._compat import patches

_COLLECTIVE_CURE = (
    "a recording can't hold PyTorch's collectives, which belong to one live job; make the step "
    "with data_parallel=True in place of DDP, and make other collectives between steps"
)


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

    before = _compat.collective_counts()
    with patches.replacing_collectives(refuse):
        yield
    if _compat.collective_counts() != before:
        refuse()
