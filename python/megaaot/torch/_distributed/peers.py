"""Keeps ranks together around a step that has collectives of its own, a *joint* step.

Each rank finds or records its bundle by itself, and the library takes a roll call at each launch
(ROLL CALLS in megaaot.h). This is the rest: a rank that can't launch must answer all the same.
"""

import contextlib
import sys
import traceback
from collections.abc import Iterator
from types import TracebackType

import torch

from megaaot._errors import Error, MachineError
from megaaot._native.handles import Bundle, Communicator
from megaaot.torch import _groups
from megaaot.torch._calls import dtensors
from megaaot.torch._compat import collectives, ranks
from megaaot.torch._distributed import communicator


class DeclinedError(Exception):
    """Another rank runs this call plainly, so all must. Nothing has been changed."""


def _is_optimizers_own() -> bool:
    """Whether an optimizer makes the collective that is starting, for purposes of its own. Such a
    one runs between two graphs, so the other ranks' bundles needn't have a roll call."""
    inner = []
    for frame, _ in traceback.walk_stack(sys._getframe()):
        own = frame.f_locals if frame.f_code.co_name == "step" else {}
        if isinstance(optimizer := own.get("self"), torch.optim.Optimizer):
            # A graph holds its closure, and the sum of a gradient that is placed otherwise.
            parameters = (one for group in optimizer.param_groups for one in group["params"])
            is_summing = any(dtensors.is_placed_otherwise(one.grad, one) for one in parameters)
            return not is_summing and getattr(own.get("closure"), "__code__", None) not in inner
        inner.append(frame.f_code)
    return False


class Peers:
    """One step's. Connecting waits for all ranks, so it is put off until a call needs them."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.is_joint = False  # whether it is known that the other ranks make each call too
        self.device: torch.device | None = None

    def _connect(self) -> Communicator:
        assert self.device is not None
        return communicator.connect(self.device, _groups.job_size())

    def enroll(self, bundle: Bundle) -> Communicator:
        self.is_joint, connected = True, self._connect()
        connected.enroll(bundle)
        return connected

    def decline(self) -> None:
        """Tells the other ranks that this one won't launch."""
        self._connect().decline()

    def __enter__(self) -> None:
        """Goes around finding a bundle. If that fails, the other ranks fail with the same words."""

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        if isinstance(error, Exception) and self.is_joint:
            self.fail(error)

    def fail(self, error: Exception) -> None:
        """Answers the roll call with an error, which the other ranks then raise too."""
        if _groups.job_size() > 1:
            with contextlib.suppress(Error, RuntimeError):
                self._connect().decline(f"{type(error).__name__} in '{self._name}': {error}")

    @contextlib.contextmanager
    def declining_at_first_collective(self, is_known: bool) -> Iterator[list[bool]]:
        """Goes around a plain call, and yields a list that has an item once all ranks know of it.
        Only a collective shows that the other ranks' bundles for this call have a roll call."""
        declined = [True] * is_known

        def on_collective(one: collectives.Collective) -> None:
            if not declined and one.group.size() > 1 and not _is_optimizers_own():
                declined.append(True)
                self.decline()

        with contextlib.nullcontext() if is_known else collectives.intercepting(on_collective):
            yield declined

    def begin_drawing_on_mesh(self) -> None:
        """All ranks call it together, before the first launch in which DTensors draw. If their
        generators differ, the call runs plainly, for PyTorch to make them alike at that draw."""
        assert self.device is not None
        connected, own = self._connect(), bytes(torch.cuda.get_rng_state(self.device).tolist())
        try:
            with communicator.from_first_rank("generator", own) as first:
                connected.meet(None if own == first else "its generator differs")
        except MachineError:
            connected.check()
            raise DeclinedError from None
        ranks.begin_drawing_on_mesh(self.device)
