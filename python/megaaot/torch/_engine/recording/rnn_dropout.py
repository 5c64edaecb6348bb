"""Has the RNNs of a recording use a dropout state of their own, and leaves PyTorch's as it was.

`_engine/draws.py` says how a launch fills that state in, and why the draws that follow the first
RNN come from another generator than those before it.
"""

import contextlib
import warnings
from collections.abc import Iterator

import torch

from megaaot._errors import UsageError
from megaaot.torch._compat import rnn
from megaaot.torch._engine import draws
from megaaot.torch._key import generators


class RnnDropout:
    """`state` is None until a call has run an RNN with dropout."""

    def __init__(self, device: torch.device) -> None:
        self.state: torch.Tensor | None = None
        self.later: torch.Generator | None = None  # stands in for the default one from then on
        self.leaves_stale = False
        self._device, self._default = device, generators.default_of(device)
        self._found: torch.Tensor | None = None  # PyTorch's buffer, when it was first seen
        self._was_stale = False  # when the recording began
        self._has_seeded = False  # whether PyTorch has made a new buffer in this call
        self._start: int | None = None  # the offset at which this call began, unless it is captured
        self._draws_first = True  # whether the step draws before its first RNN
        self._own: torch.Generator | None = None  # the default generator's state, once switched

    def _probe(self) -> tuple[torch.Tensor, bool]:
        """PyTorch's buffer, and whether it was stale. It isn't any more."""
        generator, mode = draws.quietly(self._default), torch.cuda.get_sync_debug_mode()
        offset = generator.get_offset()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # Seeding waits for the GPU, and a rehearsal would take that for the step's wait.
            torch.cuda.set_sync_debug_mode(0)
            try:
                return rnn.dropout_state(self._device), generator.get_offset() != offset
            finally:
                torch.cuda.set_sync_debug_mode(mode)
                generator.set_offset(offset)

    def expect(self) -> None:
        """Has PyTorch seed its buffer now. In the first call that would look like a read of the
        step's data, after which nothing that the call keeps could be stored."""
        self._found, self._was_stale = self._probe()

    def restore(self) -> None:
        """Leaves PyTorch's buffer stale if it was, and otherwise with the values that it had."""
        if self._found is None:
            return
        if self._was_stale:
            draws.make_stale(self._default)
        else:
            self._probe()[0].data.copy_(self._found)

    def _note_seeding(self) -> None:
        self._has_seeded = True

    def _switch(self) -> None:
        assert self.later is not None
        self._own = self._default.graphsafe_get_state()
        self._default.graphsafe_set_state(self.later)

    def _replace(self, buffer: torch.Tensor) -> torch.Tensor:
        if self._found is None:
            self._found, self._was_stale, self._has_seeded = buffer, self._has_seeded, False
        if self.state is None:
            self.state, self.later = buffer.clone(), self._default.clone_state()
        if self._own is None:
            if self._start is not None:
                self._draws_first = self._default.get_offset() != self._start
            self._switch()
        return self.state

    def _replace_unless_seeded(self, buffer: torch.Tensor) -> torch.Tensor:
        state = self._replace(buffer)
        if self._has_seeded:
            raise UsageError(
                "the step seeds or restores the GPU's generator and then runs one of cuDNN's RNNs "
                "with dropout, as checkpointing that RNN does. cuDNN then takes a new seed on the "
                "host, which a graph can't do; leave the RNN out of the checkpoint, or use "
                "one-layer RNNs with nn.Dropout between them"
            )
        return state

    @contextlib.contextmanager
    def call(self, is_captured: bool) -> Iterator[None]:
        """Goes around each call of the step."""
        if self._found is not None and not is_captured:
            self._probe()
        self._has_seeded = False
        self._start = None if is_captured else self._default.get_offset()
        # With one generator for the whole step, a checkpoint ahead of the RNN can rewind it too.
        if is_captured and not self._draws_first:
            self._switch()
        try:
            with rnn.replacing_dropout_state(self._replace_unless_seeded, self._note_seeding):
                yield
        finally:
            if self._own is not None:
                self._default.graphsafe_set_state(self._own)
            self._own = None
        if self.state is not None and not is_captured:
            self.leaves_stale = self._probe()[1]
