"""A block's loaded bundle, as a function that autograd can differentiate."""

import contextlib
import functools
import itertools
import threading
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any

import torch

from megaaot._errors import UsageError
from megaaot._handles import Arena, Bundle
from megaaot._library import Layout, library
from megaaot.torch import _session, _tensors, _trees
from megaaot.torch._block import record
from megaaot.torch._block.copies import Copier, Fixed
from megaaot.torch._block.passes import Subject, Tensors
from megaaot.torch._streams import Order

# All blocks share one scratch, and some a saved area.
_lock = threading.RLock()
_is_recording = False
_order_on = functools.cache(Order)
_saved_by: dict[int | None, int] = {}  # which call's values each area holds
_calls = itertools.count()

SHARED_AREA = 0  # for calls under saved-tensor hooks, such as a checkpoint's
Random = tuple[int, int]  # a seed and an offset


@contextlib.contextmanager
def recording(area: int | None) -> Iterator[None]:
    """The lock isn't held, since the backward pass of a recording runs on autograd's thread."""
    global _is_recording
    with _lock:
        _refuse_while_recording()
        _is_recording = True
        _saved_by.pop(area, None)
    try:
        yield
    finally:
        _is_recording = False


def _refuse_while_recording() -> None:
    if _is_recording:
        raise UsageError(
            "a block is called while another is being recorded; wrap only the outer one, or make "
            "the first calls from one thread"
        )


def _fixed(
    layouts: list[Layout], device: torch.device, bundle: Bundle, weights: Container[str] = ()
) -> dict[str, Fixed]:
    """Weights come first and give way, which leaves the activations in the GPU's cache."""
    with torch.inference_mode(False):
        return {
            one.name: Fixed(_tensors.view_of(one, device, bundle), one.name in weights)
            for one in sorted(layouts, key=lambda one: one.name not in weights)
        }


class Loaded:
    """It holds nothing of one module, so identical layers can share it.

    A small block's time is the host's, so a call's tensors go about as a list, in `names`' order.
    """

    def __init__(self, bundle: Bundle, arena: Arena, subject: Subject) -> None:
        device, weights, area = subject.contents.device, subject.contents.parameters, subject.area
        # The bundle holds the arena's slot, so later blocks must find that arena.
        self.bundle, self.arena, self.device, self.area = bundle, arena, device, area
        self.note = note = record.Note.from_json(bundle.note(_session.NOTE))
        self.generator = torch.cuda.default_generators[device.index]
        self.copier = Copier(device)
        staged = _fixed(note.staged, device, bundle, weights)
        self.names = names = list(staged)
        self.staging = {
            graph: [(staged[name], names.index(name)) for name in read]
            for graph, read in [(record.FORWARD, names), (record.BACKWARD, note.restaged)]
        }
        self.outputs = _fixed(note.outputs, device, bundle)
        self.changed = _fixed(note.changed, device, bundle)
        self.incoming = _fixed(note.incoming, device, bundle)
        self.gradients = _fixed(note.gradients, device, bundle, weights)
        self.untrained = [i for i, name in enumerate(names) if name not in self.gradients]
        self.constant = [i for i, name in enumerate(self.outputs) if name not in self.incoming]
        graphs = [record.FORWARD] if area is None else [record.FORWARD, record.BACKWARD]
        self.graphs = {name: bundle.graph(name) for name in graphs}
        self.may_draw = set(graphs)  # until a launch has drawn no random number
        self.inputs = [(name.encode(), bundle.tensor(name)) for name in note.inputs]
        self.order = _order_on(device)

    def __call__(self, tensors: Tensors) -> Any:
        values = [*map(tensors.__getitem__, self.names)]
        # Autograd then sees just what the plain block would have shown it, as DDP needs.
        for place in self.untrained:
            if values[place].requires_grad:
                values[place] = values[place].detach()
        outputs = _Graphs.apply(self, *values)  # type: ignore[no-untyped-call]
        return _trees.rebuild(self.note.shape, dict(zip(self.outputs, outputs, strict=True)))

    def stage(
        self,
        graph: str,
        values: Sequence[torch.Tensor],
        incoming: Iterable[tuple[Fixed, torch.Tensor]] = (),
    ) -> int:
        """Returns the stream."""
        _refuse_while_recording()
        stream, write = self.order.take_turn("a block"), library().megaaot_write_tensor
        for name, one in self.inputs:
            write(self.bundle.pointer, name, one.address, one.bytes, stream)
        staged = [(fixed, values[place]) for fixed, place in self.staging[graph]]
        self.copier.put([*staged, *incoming], stream)
        return stream

    def launch(self, graph: str, stream: int, again: Random | None = None) -> Random | None:
        """Returns where it drew from, if it did. Given that `again`, it draws the same numbers, and
        the generator stays as it is."""
        lib, handle = library(), self.bundle.pointer
        if graph not in self.may_draw:
            lib.megaaot_launch(self.graphs[graph], stream)
            return None
        seed, offset = again or (self.generator.initial_seed(), self.generator.get_offset())
        lib.megaaot_set_random(handle, seed, offset)
        lib.megaaot_launch(self.graphs[graph], stream)
        moved = lib.megaaot_random_offset(handle)
        if moved == offset:
            self.may_draw.remove(graph)
        elif again is None:
            self.generator.set_offset(moved)
        return seed, offset

    def run_backward(
        self, values: Sequence[torch.Tensor], incoming: Sequence[torch.Tensor | None]
    ) -> list[torch.Tensor | None]:
        given, reached = [], set()
        for name, gradient in zip(self.outputs, incoming, strict=True):
            if name in self.incoming and gradient is not None:
                given.append((self.incoming[name], gradient))
                reached.update(self.note.sources[name])
        stream = self.stage(record.BACKWARD, values, given)
        for name, gradient in zip(self.outputs, incoming, strict=True):
            if name in self.incoming and gradient is None:
                self.incoming[name].view.zero_()
        self.launch(record.BACKWARD, stream)
        names = [name for name in self.gradients if name in reached]
        copies = self.copier.take(map(self.gradients.__getitem__, names), stream)
        return [*map(dict(zip(names, copies, strict=True)).get, self.names)]


class _Graphs(torch.autograd.Function):
    """The saved area holds one call's values. For any other call, the backward pass runs the
    forward graph again first, so it has to keep all that the graph reads."""

    @staticmethod
    def forward(ctx: Any, loaded: Loaded, *real: torch.Tensor) -> tuple[torch.Tensor, ...]:
        values = list(real)
        changed = {loaded.names.index(name): one.view for name, one in loaded.changed.items()}
        for place in changed:
            _tensors.check_memory(loaded.names[place], real[place])
            values[place] = real[place].clone()
        with _lock:
            ctx.loaded, ctx.call = loaded, next(_calls)
            _saved_by.pop(loaded.area, None)
            stream = loaded.stage(record.FORWARD, values)
            ctx.random = loaded.launch(record.FORWARD, stream)
            _saved_by[loaded.area] = ctx.call
            outputs = tuple(loaded.copier.take(loaded.outputs.values(), stream))
            for place, view in changed.items():
                real[place].copy_(view)
        if loaded.area == SHARED_AREA:
            # As a tensor, the number is made anew with the others when a checkpoint recomputes.
            values.append(torch.tensor(ctx.call, device="cpu"))
        if loaded.area is not None:
            ctx.save_for_backward(*values)
        ctx.mark_non_differentiable(*map(outputs.__getitem__, loaded.constant))
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, *incoming: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        loaded: Loaded = ctx.loaded
        if torch.is_grad_enabled():
            raise UsageError(
                "a block's gradients can't be differentiated again, as create_graph=True asks; "
                "leave this module unwrapped"
            )
        values = list(ctx.saved_tensors)
        call = int(values.pop()) if loaded.area == SHARED_AREA else ctx.call
        with _lock:
            # The backward graph may use up what was saved.
            if _saved_by.pop(loaded.area, None) != call:
                loaded.launch(record.FORWARD, loaded.stage(record.FORWARD, values), ctx.random)
            return None, *loaded.run_backward(values, incoming)
