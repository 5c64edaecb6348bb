"""Records a step's draws from generators other than the default, and from cuDNN's dropout state.

Each generator that the reading reaches is registered with the capture. The places where the graph
reads its seed and its offset become inputs, which `_engine/draws.py` writes at each launch.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from megaaot._native.library import Layout
from megaaot.torch import _tensors
from megaaot.torch._engine import draws
from megaaot.torch._engine.draws import RNN, RNN_STATE, DrawNote, RnnNote
from megaaot.torch._engine.recording import capture
from megaaot.torch._engine.recording.counters import Counter
from megaaot.torch._engine.recording.recorder import Recorder
from megaaot.torch._engine.recording.rnn_dropout import RnnDropout
from megaaot.torch._key import generators


def _has_rnn_dropout(value: Any) -> bool:
    modules = value.modules() if isinstance(value, torch.nn.Module) else ()
    return any(
        isinstance(one, torch.nn.RNNBase) and one.training and one.dropout for one in modules
    )


class DrawRecorder:
    """Its methods are in the order in which a recording calls them."""

    def __init__(self, recorder: Recorder[Any], owner: object) -> None:
        """`owner` keeps the arena's memory alive."""
        self._recorder, self._owner = recorder, owner
        self._rnn = RnnDropout(recorder.device)
        self._exit = contextlib.ExitStack()
        self._generators: dict[str, torch.Generator] = {}
        self._inputs: _tensors.Tensors = {}
        self._rnn_sample: torch.Tensor | None = None  # the state that verification starts from
        self._is_capturing = False
        self._at_pause: dict[str, int] | None = None  # the offsets at this call's first pause
        self._after_pause: list[str] = []

    @contextlib.contextmanager
    def aside(self, state: Mapping[str, Any]) -> Iterator[None]:
        """Goes around the whole recording, and leaves every generator as it was."""
        with self._exit:
            self._exit.callback(self._rnn.restore)
            may_use_cudnn = torch.backends.cudnn.is_available() and torch.backends.cudnn.enabled
            if may_use_cudnn and any(map(_has_rnn_dropout, state.values())):
                self._rnn.expect()
            yield

    @contextlib.contextmanager
    def call(self) -> Iterator[None]:
        """Goes around each call of the step."""
        self._at_pause = None
        with self._rnn.call(self._is_capturing):
            yield
        if self._at_pause is not None:
            moved = self._at_pause.items() - self._offsets().items()
            self._after_pause = sorted(path for path, _ in moved)

    def _offsets(self) -> dict[str, int]:
        return {path: one.get_offset() for path, one in self._generators.items() if path != RNN}

    def pause(self, what: str) -> None:
        """As `Recorder.pause`, for host work that may draw. A capture has no offsets to ask for, so
        it is the rehearsal that shows which generators the step draws from afterwards."""
        if self._at_pause is None and not self._is_capturing:
            self._at_pause = self._offsets()
        self._recorder.pause(what)

    def _declare(self, layout: Layout) -> torch.Tensor:
        placed = self._recorder.add_tensor(layout)
        return _tensors.view_of(placed, self._recorder.device, self._owner)

    def adopt(self, objects: Mapping[str, Any]) -> None:
        """Takes what the warm-up drew from, given the objects of its reading."""
        self._generators = generators.others_among(objects, self._recorder.device)
        self._exit.enter_context(capture.own_generators(list(self._generators.values())))
        if self._rnn.state is None or self._rnn.later is None:
            return
        self._generators[RNN], self._rnn_sample = self._rnn.later, self._rnn.state.cpu()
        layout = _tensors.layout_of(RNN_STATE, "input", self._rnn.state)
        self._rnn.state = self._declare(layout._replace(address=0)).copy_(self._rnn_sample)
        # The graph advances it in place.
        self._recorder.place(f"{RNN_STATE}:after", "output", self._rnn.state)

    def add_graph(self, name: str, run: Callable[[], object], pool: Any) -> DrawNote | None:
        """Captures `run` as `Recorder.add_graph` does, and declares the inputs of its draws."""
        others, self._is_capturing = list(self._generators.values()), True
        try:
            return self._declare_counters(self._recorder.add_graph(name, run, pool, pool, others))
        finally:
            self._is_capturing = False

    def _declare_counters(self, counters: list[Counter]) -> DrawNote | None:
        """The first is the default generator's, which the library writes."""
        increments = {}
        for path, counter in zip(self._generators, counters[1:], strict=True):
            increments[path] = counter.increment
            for name, address in zip(draws.input_names(path), counter[:2], strict=True):
                self._inputs[name] = self._declare(Layout(name, "input", "i64", (), (), address))
        if not increments:
            return None
        if self._rnn.state is None:
            return DrawNote(increments, None, self._after_pause)
        rnn = RnnNote(counters[0].increment, increments.pop(RNN), self._rnn.leaves_stale)
        return DrawNote(increments, rnn, self._after_pause)

    def fill_inputs(self, call: Any) -> None:
        """Writes the inputs for a call of verification. Each generator gets a seed of its own."""
        for index, (path, generator) in enumerate(self._generators.items(), 1):
            if call.is_first:
                draws.quietly(generator).manual_seed(call.seed ^ index)
            words = draws.position_of(generator)
            for name, word in zip(draws.input_names(path), words, strict=True):
                draws.fill(self._inputs[name], word)
        if self._rnn.state is not None and self._rnn_sample is not None:
            self._rnn.state.copy_(self._rnn_sample)
