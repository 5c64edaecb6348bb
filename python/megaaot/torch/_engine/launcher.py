"""Launches a loaded bundle's graphs, and gives the call its effects and its result."""

from collections.abc import Callable, Mapping
from typing import Any, Generic

import torch

from megaaot._native.handles import Bundle
from megaaot._native.library import Layout, library
from megaaot.torch import _tensors
from megaaot.torch._calls import trees
from megaaot.torch._engine import effects
from megaaot.torch._engine.note import NAME, N
from megaaot.torch._state.streams import Order

Random = tuple[int, int]  # a seed and an offset


class Launcher(Generic[N]):
    """Steps and blocks add how their tensors get in and out."""

    def __init__(self, bundle: Bundle, kind: type[N], list_text: str, order: Order) -> None:
        self.bundle, self.list_text = bundle, list_text
        self.order, self.device = order, order.device
        self.note = kind.from_json(bundle.note(NAME))
        self.graphs = {name: bundle.graph(name) for name in self.note.graphs}
        self._generator = torch.cuda.default_generators[self.device.index]
        self._may_draw = set(self.graphs)  # until a launch has drawn no random number
        self._make_result = trees.builder(self.note.result)

    def view(self, layout: Layout) -> torch.Tensor:
        """A tensor on the bundle's memory, which can be used in any mode."""
        with torch.inference_mode(False):
            return _tensors.view_of(layout, self.device, self.bundle)

    def launch(self, graph: str, stream: int, again: Random | None = None) -> Random | None:
        """Launches a graph, and advances PyTorch's generator by what it draws.

        Returns where it drew from, if it may have. Given that as `again`, it draws the same numbers
        and leaves the generator alone.
        """
        lib, handle = library(), self.bundle.pointer
        if graph not in self._may_draw:
            lib.megaaot_launch(self.graphs[graph], stream)
            return None
        seed, offset = again or (self._generator.initial_seed(), self._generator.get_offset())
        lib.megaaot_set_random(handle, seed, offset)
        lib.megaaot_launch(self.graphs[graph], stream)
        moved = lib.megaaot_random_offset(handle)
        if moved == offset:
            self._may_draw.remove(graph)
        elif again is None:
            self._generator.set_offset(moved)
        return seed, offset

    def conclude(
        self, objects: Mapping[str, Any] | None, tensor: Callable[[str], torch.Tensor]
    ) -> Any:
        """Repeats the call's effects on a reading's `objects`, if given, and returns its result.
        `tensor` gives each of the graph's outputs, for the caller to keep."""
        if self.note.effects and objects is not None:
            effects.apply(self.note.effects, objects, tensor)
        return self._make_result(tensor)
