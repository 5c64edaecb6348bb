"""Keeps track of the saved areas, which hold what a forward pass leaves for its backward pass.

An area holds one call's values. If another call needs it before that backward pass has come, they
are copied out, and put back later.
"""

import contextlib
import threading
import weakref
from collections.abc import Iterator

import torch

from megaaot._errors import UsageError
from megaaot._native.handles import address_map
from megaaot.torch._state.streams import Order

# All blocks share one scratch, and some a saved area.
lock = threading.RLock()
_is_recording = False
saved_by: dict[int | None, int] = {}  # which call's values each area holds
_users: dict[int, int] = {}  # the id of the block that last chose each area
pending_calls: "weakref.WeakValueDictionary[int, Pending]" = weakref.WeakValueDictionary()
SHARED_AREA = 0  # for calls under saved-tensor hooks, such as a checkpoint's


class Pending:
    """A call whose backward pass may still come. It lives as long as autograd holds that call."""

    def __init__(self, order: Order, saved: list[torch.Tensor]) -> None:
        self.order, self.saved = order, saved
        self.copies: list[torch.Tensor] | None = None

    def copy_out(self) -> None:
        if self.copies is None:
            self.order.take_turn("a block")
            self.copies = [view.clone() for view in self.saved]

    def put_back(self) -> None:
        for view, copy in zip(self.saved, self.copies or (), strict=False):
            view.copy_(copy)
            # The call that displaced this one made the copy, perhaps on another stream.
            if copy.is_cuda:
                copy.record_stream(torch.cuda.current_stream(copy.device))


def vacate(area: int | None) -> None:
    """Copies out what an area holds, if that is still needed. It can't be computed again, since
    a write through `.data` may have changed the call's tensors without a trace."""
    if area in saved_by:
        if pending := pending_calls.get(saved_by[area]):
            pending.copy_out()
        del saved_by[area]


def choose_area(block: object, last: int) -> int:
    """The area for a block's call: its `last`, or else the first, that no other block's backward
    pass is waiting for. So a model's keys don't depend on what was wrapped or trained before it."""

    def is_free(area: int) -> bool:
        return _users.get(area) == id(block) or saved_by.get(area) not in pending_calls

    # With none free one is shared, which costs time and nothing else.
    free = filter(is_free, address_map().saved_areas[1:])
    area = last if last and is_free(last) else next(free, last or 1)
    _users[area] = id(block)
    return area


@contextlib.contextmanager
def recording(area: int | None) -> Iterator[None]:
    """Empties the area for a recording, and refuses other blocks' calls meanwhile. The lock isn't
    held throughout, since the recording's backward pass runs on autograd's thread."""
    global _is_recording
    with lock:
        refuse_while_recording()
        vacate(area)
        _is_recording = True
    try:
        yield
    finally:
        _is_recording = False


def refuse_while_recording() -> None:
    if _is_recording:
        raise UsageError(
            "a block is called while another is being recorded; wrap only the outer one, or make "
            "the first calls from one thread"
        )
