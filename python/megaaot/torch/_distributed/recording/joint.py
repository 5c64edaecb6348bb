"""The ranks' part in recording a step that may have collectives of its own. It needs no peer."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from megaaot._errors import UsageError
from megaaot.torch import _compat
from megaaot.torch._compat import collectives, crossings, fsdp, patches, ranks
from megaaot.torch._distributed.recording.collectives import Collectives
from megaaot.torch._distributed.recording.ddp import DdpRecorder
from megaaot.torch._state.inventory import Inventory


def _unreduced(when: str) -> UsageError:
    return UsageError(
        f"FSDP holds gradients that it hasn't reduced {when} the step, which a graph can't pass "
        "on; put all the micro-batches in one step, or leave set_requires_gradient_sync on"
    )


def _run_unseen(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with crossings.unseen():
        return stock(*args, **kwargs)


def _join(stream: Any) -> None:
    """Waits for it. A capture can wait only for a stream that has come into it."""
    with torch.cuda.stream(stream):
        has_come = _compat.is_capturing()
    if has_come or not _compat.is_capturing():
        torch.cuda.current_stream().wait_stream(stream)


def _without_waits_in_sync_batch_norm() -> contextlib.AbstractContextManager[None]:
    """It drops the ranks that have no input, by a mask on the host, unless it sees a capture."""
    own = torch.cuda.is_current_stream_capturing

    def is_capturing() -> bool:
        given = collectives.asks_for_sync_batch_norm(sys._getframe(1))
        if given is not None and not given.numel():
            raise UsageError("a SyncBatchNorm's input is empty, which a graph can't allow for")
        return given is not None or own()

    return patches.telling_of_capture(is_capturing)


class JointRecorder:
    """One recording's. `call` goes around each call of the step."""

    def __init__(self, inventory: Inventory, marks: Collectives) -> None:
        self._managed, self._tracker = inventory.managed, ranks.draw_tracker(inventory.device())
        self.marks = marks
        self.draws_on_mesh = False
        self._ddp = [
            DdpRecorder(one, inventory.trainable(), self.marks) for one in self._managed.ddp
        ]
        if fsdp.has_unreduced(self._managed.fsdp):
            raise _unreduced("before")
        if kind := fsdp.own_allocator(self._managed.fsdp):
            raise UsageError(
                f"FSDP's {kind} uses symmetric memory or NCCL's own, which a graph can't; leave "
                "FSDP its default collectives"
            )

    def _note_draw(self) -> None:
        self.draws_on_mesh = True

    @contextlib.contextmanager
    def _sharded_call(self, is_plain: bool) -> Iterator[None]:
        """A plain call, for verification, makes FSDP's own copies."""
        states = self._managed.fsdp
        with (
            fsdp.first_call(states) as changed,
            fsdp.replacing_copies(_run_unseen if is_plain else None),
        ):
            try:
                yield
            except BaseException:
                # Its streams may still be using tensors that are about to be freed.
                if not _compat.is_capturing():
                    torch.cuda.synchronize()
                raise
            for stream in fsdp.streams_of(states):
                _join(stream)
            if fsdp.has_unreduced(states):
                raise _unreduced("after")
        for name in changed:
            raise UsageError(
                f"the step leaves FSDP's setting {name} changed, which a graph can't do; set it "
                "between steps, or set it back inside"
            )

    @contextlib.contextmanager
    def call(self, is_plain: bool) -> Iterator[None]:
        """Goes around each call of the step."""
        with contextlib.ExitStack() as undo:
            undo.enter_context(ranks.drawing_on_mesh(self._tracker, self._note_draw))
            undo.enter_context(self.marks.call())
            for one in self._ddp:
                undo.enter_context(one.call())
            if self._managed.fsdp:
                undo.enter_context(self._sharded_call(is_plain))
            if self._managed.has_sync_batch_norm:
                undo.enter_context(_without_waits_in_sync_batch_norm())
            yield

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """Goes around the warm-up's last call, to learn its backward passes."""
        with contextlib.ExitStack() as undo:
            for one in self._ddp:
                undo.enter_context(one.following())
            yield

    @contextlib.contextmanager
    def reducing(self) -> Iterator[None]:
        """Goes around a later call, to put DDP's gradients in buckets."""
        with contextlib.ExitStack() as undo:
            for one in self._ddp:
                undo.enter_context(one.reducing())
            yield
