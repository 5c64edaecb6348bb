"""A loaded bundle, and all that has to be done on the host around its launch."""

import json
from typing import Any

import torch

from megaaot._errors import UsageError
from megaaot._handles import Bundle
from megaaot._library import library
from megaaot.torch import _edits, _effects, _gradients, _tensors, _trees
from megaaot.torch._call import Call
from megaaot.torch._key.reading import Reading
from megaaot.torch._parallel import Parallel
from megaaot.torch._rates import Rate
from megaaot.torch._residence import Residence
from megaaot.torch._state import Inventory

GRAPH, BUFFERS = "step", "buffers"


class Loaded:
    def __init__(
        self,
        bundle: Bundle,
        reading: Reading,
        call: Call,
        residence: Residence,
        parallel: Parallel | None,
    ) -> None:
        def view(name: str) -> torch.Tensor:
            return _tensors.view_of(bundle.tensor(name), residence.device, bundle)

        note = json.loads(bundle.note(_effects.NOTE))
        self.bundle, self.residence, self.list_text = bundle, residence, reading.list_text
        self.graph = bundle.graph(GRAPH)
        self.use = _gradients.Use.from_json(note["gradients"])
        self.generator = torch.cuda.default_generators[residence.device.index]
        self.effects: list[_effects.Effect] = note["effects"]
        self.changes_key: bool = note["changes_key"]
        with torch.inference_mode(False):
            inputs = [*call.tensors, *reading.extras()]
            self.inputs = [(n, n.encode(), view(n), bundle.tensor(n).bytes) for n in inputs]
            self.make_outputs = _trees.builder(note["outputs"], view)
            self.edit = _edits.maker(note["edits"], view) if note["edits"] else None
            self.assigned = {name: view(name) for name in _effects.tensor_names(self.effects)}
        self.parallel, self.ranks = parallel, note.get("ranks", {})
        self.buffers = bundle.graph(BUFFERS) if self.ranks.get("has_buffers") else None
        self.makes_gradients: bool = note["makes_gradients"]
        self._written_names = frozenset(note["written"])

    def attach(self, inventory: Inventory) -> None:
        """A bundle stays right when a part of the state is replaced by one like it."""
        self._written = [one.tensor for one in inventory.slots if one.name in self._written_names]
        parameters = inventory.trainable()
        names = self.use.takes | self.use.leaves | self.use.clears
        if not names <= parameters.keys():
            return  # it is another key's, and is attached again if that comes back
        self.averaged, self.unaveraged = (
            frozenset(
                id(parameters[name]) for name in self.ranks.get(key, ()) if name in parameters
            )
            for key in ("averaged", "unaveraged")
        )
        with torch.inference_mode(False):
            self.gradients = _gradients.Keeper(
                self.use, parameters, self.residence.shown_gradients, self.residence.gradient
            )

    def launch(self, call: Call, reading: Reading, rates: list[Rate]) -> Any:
        if self.parallel:
            self.parallel.check()
        tensors = call.tensors | reading.extras()
        lib, handle, residence = library(), self.bundle.pointer, self.residence
        stream = residence.order.take_turn("a step")
        if residence.is_scratch_released:
            # What the trainer used the memory for meanwhile is still in PyTorch's cache.
            torch.cuda.empty_cache()
        for name, encoded, view, size in self.inputs:
            source = tensors[name]
            _tensors.check_memory(name, source)
            is_alike = source.stride() == view.stride() and _tensors.is_as_stored(source)
            address = (source if is_alike else view).data_ptr()
            lib.megaaot_write_tensor(handle, encoded, address, size, stream)
            if not is_alike:
                view.copy_(source)
        for rate in rates:
            rate.send()
        if self.parallel:
            self._meet_ranks(self.parallel, stream)
        elif self.makes_gradients:
            residence.has_local_gradients = bool(self.use.leaves)
        self.gradients.before()
        lib.megaaot_set_random(handle, self.generator.initial_seed(), self.generator.get_offset())
        lib.megaaot_launch(self.graph, stream)
        self.generator.set_offset(lib.megaaot_random_offset(handle))
        self.gradients.after()
        # Autograd and users' caches tell by this that a tensor has been changed in place.
        torch.autograd.graph.increment_version(self._written)
        if self.effects:
            _effects.apply(self.effects, reading.objects, lambda name: self.assigned[name].clone())
        if self.edit:
            self.edit(call.arguments)
        residence.expected_effects.clear()
        residence.is_scratch_released, residence.expected_gradients = False, frozenset()
        return self.make_outputs()

    def _meet_ranks(self, parallel: Parallel, stream: int) -> None:
        only_applies = self.use.takes and not self.makes_gradients
        if only_applies and self.residence.has_local_gradients:
            raise UsageError(
                "these gradients come from a step that isn't data-parallel, so each rank would "
                "apply its own; make that step with data_parallel=True too"
            )
        if self.makes_gradients:
            self.residence.has_local_gradients = False
        if self.averaged or only_applies:
            parallel.average_rest(self.averaged | self.unaveraged)
        parallel.note_gradients(self.averaged, self.unaveraged)
        if self.ranks["has_forward"]:
            if self.buffers and parallel.are_buffers_due():
                library().megaaot_launch(self.buffers, stream)
            parallel.note_forward(self.ranks["has_synced"])
