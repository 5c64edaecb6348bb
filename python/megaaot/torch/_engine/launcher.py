"""Launches a loaded bundle's graphs, and gives the call its effects and its result."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any, Generic

import torch

from megaaot._errors import MissError
from megaaot._native.handles import Bundle
from megaaot._native.library import Layout, library
from megaaot.torch import _compat, _tensors
from megaaot.torch._calls import trees
from megaaot.torch._distributed.peers import DeclinedError
from megaaot.torch._engine import draws, effects
from megaaot.torch._engine.assumptions import UnmetError
from megaaot.torch._engine.note import NAME, N
from megaaot.torch._state.streams import Order

Random = tuple[int, int]  # a seed and an offset


def _count_pauses(graph: Any) -> int:
    return next(n for n in itertools.count() if not library().megaaot_pause_name(graph, n))


class Launcher(Generic[N]):
    """Steps and blocks add how their tensors get in and out."""

    def __init__(self, bundle: Bundle, kind: type[N], list_text: str, order: Order) -> None:
        self.bundle, self.list_text = bundle, list_text
        self.order, self.device = order, order.device
        self.note = kind.from_json(bundle.note(NAME))
        self.graphs = {name: bundle.graph(name) for name in self.note.graphs}
        self._pauses = {name: _count_pauses(graph) for name, graph in self.graphs.items()}
        self._first_parts = 1 + self.note.begins_on_host()
        self._generator = torch.cuda.default_generators[self.device.index]
        self._may_draw = set(self.graphs)  # until a launch has drawn no random number
        self._make_result = trees.builder(self.note.result)

    def view(self, layout: Layout) -> torch.Tensor:
        """A tensor on the bundle's memory, which can be used in any mode."""
        with torch.inference_mode(False):
            return _tensors.view_of(layout, self.device, self.bundle)

    def launch(
        self,
        graph: str,
        stream: int,
        again: Random | None = None,
        at_pause: Callable[[int], None] | None = None,
    ) -> Random | None:
        """Launches a graph, and advances PyTorch's generator by what it draws.

        Returns where it drew from, if it may have. Given that as `again`, it draws the same numbers
        and leaves the generator alone. `at_pause` is called at each pause, with its number.
        Raises UnmetError if an assumption doesn't hold, or DeclinedError, with nothing changed.
        """
        if not _compat.is_profiling():
            return self._launch(graph, stream, again, at_pause)
        with torch.profiler.record_function(f"megaaot::{self.bundle.name}.{graph}"):
            return self._launch(graph, stream, again, at_pause)

    def _launch(
        self, graph: str, stream: int, again: Random | None, at_pause: Callable[[int], None] | None
    ) -> Random | None:
        lib, handle, drawn = library(), self.bundle.pointer, None
        if graph in self._may_draw:
            drawn = again or (self._generator.initial_seed(), self._generator.get_offset())
            lib.megaaot_set_random(handle, *drawn)
        try:
            for part in range(self._first_parts):
                lib.megaaot_launch_part(self.graphs[graph], part, stream)
        except MissError:
            raise self._unmet(graph) from None
        if drawn and (moved := lib.megaaot_random_offset(handle)) == drawn[1]:
            self._may_draw.remove(graph)
        elif drawn and again is None:
            draws.quietly(self._generator).set_offset(moved)
        if graph in self.note.restoring:
            draws.make_stale(self._generator)
        for part in range(self._first_parts, self._pauses[graph] + 1):
            if at_pause:
                at_pause(part - self._first_parts)
            lib.megaaot_launch_part(self.graphs[graph], part, stream)
        return drawn

    def check_assumptions(self, graph: str, stream: int) -> None:
        """Raises UnmetError if a launch would, and changes nothing."""
        seed, offset = self._generator.initial_seed(), self._generator.get_offset()
        library().megaaot_set_random(self.bundle.pointer, seed, offset)
        try:
            library().megaaot_check_assumptions(self.graphs[graph], stream)
        except MissError:
            raise self._unmet(graph) from None

    def _unmet(self, graph: str) -> Exception:
        failed = library().megaaot_failed_assumption(self.graphs[graph])
        if failed < 0:
            return DeclinedError()
        outputs = [(n, one.output) for n, one in enumerate(self.note.assumptions) if one.output]
        index, output = outputs[failed]
        return UnmetError(index, self.view(self.bundle.tensor(output)).tolist())

    def conclude(
        self, objects: Mapping[str, Any] | None, tensor: Callable[[str], torch.Tensor]
    ) -> Any:
        """Repeats the call's effects on a reading's `objects`, if given, and returns its result.
        `tensor` gives each of the graph's outputs, for the caller to keep."""
        if self.note.effects and objects is not None:
            effects.apply(self.note.effects, objects, tensor)
        return self._make_result(tensor)
