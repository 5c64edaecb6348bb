"""Graphs that share a scratch must run one after another, whichever streams they are given."""

import torch

from megaaot._errors import UsageError


def current_handle(device: torch.device) -> int:
    """The current stream's handle. Making a Stream for it would take many times as long."""
    return torch._C._cuda_getCurrentRawStream(device.index)


class Order:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._last: torch.cuda.Stream | None = None
        self._handle: int | None = None

    def take_turn(self, who: str) -> int:
        """Returns the current stream, which is now behind the last launch."""
        if torch.cuda.is_current_stream_capturing():
            raise UsageError(f"{who} is a graph already, and can't be captured into another")
        handle = current_handle(self.device)
        if handle != self._handle:
            stream = torch.cuda.current_stream(self.device)
            if self._last is not None:
                stream.wait_stream(self._last)
            self._last, self._handle = stream, handle
        return handle
