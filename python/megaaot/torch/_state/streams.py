"""Graphs that share a scratch must run one after another, whichever streams they are given."""

import torch

from megaaot._errors import UsageError
from megaaot.torch import _compat


class Order:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._last: torch.cuda.Stream | None = None
        self._handle: int | None = None

    def take_turn(self, who: str) -> int:
        """Returns the current stream, which is now behind the last launch."""
        if _compat.is_capturing():
            raise UsageError(f"{who} is a graph already, and can't be captured into another")
        # Making a Stream would take many times as long.
        handle = _compat.current_stream_handle(self.device.index)
        if handle != self._handle:
            stream = torch.cuda.current_stream(self.device)
            if self._last is not None:
                stream.wait_stream(self._last)
            self._last, self._handle = stream, handle
        return handle
