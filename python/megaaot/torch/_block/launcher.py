"""Copies a block's tensors to its bundle's addresses, launches a graph, and copies results out."""

import functools
from collections.abc import Container, Iterable, Sequence

import torch

from megaaot._errors import UsageError
from megaaot._native.handles import Arena, Bundle
from megaaot._native.library import Layout, library
from megaaot.torch import _tensors
from megaaot.torch._block.areas import refuse_while_recording
from megaaot.torch._block.contents import Contents
from megaaot.torch._block.copies import Copier, Fixed
from megaaot.torch._block.note import BACKWARD, FLAGS, FORWARD, BlockNote
from megaaot.torch._engine.launcher import Launcher
from megaaot.torch._state.streams import Order

_order_on = functools.cache(Order)


def _overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    start, other = a.data_ptr(), b.data_ptr()
    is_empty = not a.numel() or not b.numel()
    return not is_empty and -_tensors.span(b) < other - start < _tensors.span(a)


class BlockLauncher(Launcher[BlockNote]):
    """A call's tensors are passed as a list in the order of `names`, to save the host's time."""

    def __init__(
        self, bundle: Bundle, arena: Arena, contents: Contents, area: int | None, list_text: str
    ) -> None:
        super().__init__(bundle, BlockNote, list_text, _order_on(contents.device))
        note, weights = self.note, contents.parameters
        # The bundle holds the arena's slot, so later blocks must find that arena.
        self.arena, self.area, self.copier = arena, area, Copier(self.device)
        staged = self._fixed(note.staged, weights)
        self.names = names = list(staged)
        self.staging = {
            graph: [(staged[name], names.index(name)) for name in read]
            for graph, read in [(FORWARD, names), (BACKWARD, note.restaged)]
        }
        self.outputs = self._fixed(note.outputs)
        shared = {alias.name for alias in note.shared}
        self.copied = {name: one for name, one in self.outputs.items() if name not in shared}
        self.changed = self._fixed(note.changed)
        self.changed_at = {names.index(name): name for name in self.changed}
        self.exposed = {
            graph: [(staged[name], names.index(name)) for name in exposed]
            for graph, exposed in note.exposed.items()
        }
        self.reread = self._fixed(note.reread)
        self.saved = [one.view for one in self._fixed(note.area).values()]
        self.incoming = self._fixed(note.incoming)
        self.flags = self.incoming.pop(FLAGS, None)
        self.flag_values: dict[tuple[str, ...], torch.Tensor] = {}
        self.gradients = self._fixed(note.gradients, weights)
        self.untrained = [i for i, name in enumerate(names) if name not in self.gradients]
        self.constant = [i for i, name in enumerate(self.outputs) if name not in self.incoming]
        self.inputs = [(name.encode(), bundle.tensor(name)) for name in note.inputs]

    def _fixed(self, layouts: list[Layout], weights: Container[str] = ()) -> dict[str, Fixed]:
        """Puts weights first and has them give way, so activations stay in the GPU's cache."""
        return {
            one.name: Fixed(self.view(one), one.name in weights)
            for one in sorted(layouts, key=lambda one: one.name not in weights)
        }

    def stage(
        self,
        graph: str,
        values: Sequence[torch.Tensor],
        incoming: Iterable[tuple[Fixed, torch.Tensor]] = (),
    ) -> int:
        """Copies in what the graph reads, and returns the stream to launch it on."""
        refuse_while_recording()
        stream, write = self.order.take_turn("a block"), library().megaaot_write_tensor
        for name, one in self.inputs:
            write(self.bundle.pointer, name, one.address, one.bytes, stream)
        staged = [(fixed, values[place]) for fixed, place in self.staging[graph]]
        self.copier.put([*staged, *incoming], stream)
        return stream

    def check_apart(self, values: Sequence[torch.Tensor]) -> None:
        """Refuses to change a tensor that overlaps another, whose copy would miss the change."""
        storages = [*map(_tensors.storage_of, values)]
        for place, name in self.changed_at.items():
            for other in range(len(values)) if storages.count(storages[place]) > 1 else ():
                if other != place and _overlap(values[place], values[other]):
                    raise UsageError(
                        f"the block changes {name}, which shares memory with "
                        f"{self.names[other]}; clone one of them"
                    )

    def take_outputs(self, values: Sequence[torch.Tensor], stream: int) -> tuple[torch.Tensor, ...]:
        copies = self.copier.take(self.copied.values(), stream)
        if not self.note.shared:
            return tuple(copies)
        made = dict(zip(self.copied, copies, strict=True))
        for alias in self.note.shared:
            base = made[alias.base] if alias.is_of_output else values[self.names.index(alias.base)]
            made[alias.name] = alias.view(base if alias.name in self.incoming else base.detach())
        return tuple(map(made.__getitem__, self.outputs))

    def give_back(self, graph: str, values: Sequence[torch.Tensor], stream: int) -> None:
        """Copies back what the graph has changed, or may have."""
        changed = self.changed_at if graph == FORWARD else {}
        quiet = [(fixed, values[at]) for fixed, at in self.exposed[graph] if at not in changed]
        for place, name in changed.items():
            if name in self.note.counted:
                values[place].copy_(self.changed[name].view)
            else:
                quiet.append((self.changed[name], values[place]))
        if quiet:
            self.copier.give_back(quiet, stream)

    def flags_for(self, given: tuple[str, ...]) -> torch.Tensor:
        """The values that tell the backward graph that just these outputs have a gradient."""
        if given not in self.flag_values:
            for node, results in self.note.ties:
                unfed = [names for names in results if not {*names} & {*given}]
                if 0 < len(unfed) < len(results):
                    raise UsageError(
                        f"the block's {unfed[0][0]} gets no gradient, but another result of the "
                        f"same {node} does, and a graph can't leave out part of that; detach "
                        f"{unfed[0][0]} in the block"
                    )
            flags = [name in given for name in self.incoming]
            self.flag_values[given] = torch.tensor(flags, device=self.device)
        return self.flag_values[given]

    def run_backward(
        self,
        values: Sequence[torch.Tensor],
        outputs: Sequence[torch.Tensor],
        incoming: Sequence[torch.Tensor | None],
    ) -> list[torch.Tensor | None]:
        given, reached = {}, set()
        for name, gradient in zip(self.outputs, incoming, strict=True):
            if name in self.incoming and gradient is not None:
                given[name] = self.incoming[name], gradient
                reached.update(self.note.sources[name])
        flags = [(self.flags, self.flags_for(tuple(given)))] if self.flags else []
        reread = zip(self.reread.values(), outputs, strict=True)
        stream = self.stage(BACKWARD, values, [*given.values(), *flags, *reread])
        for name, fixed in self.incoming.items():
            if name not in given:
                fixed.view.zero_()
        self.launch(BACKWARD, stream)
        names = [name for name in self.gradients if name in reached]
        copies = self.copier.take(map(self.gradients.__getitem__, names), stream)
        self.give_back(BACKWARD, values, stream)
        return [*map(dict(zip(names, copies, strict=True)).get, self.names)]
