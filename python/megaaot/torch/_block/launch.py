"""A block's loaded bundle, as a function that autograd can differentiate."""

import contextlib
import functools
import itertools
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from megaaot._errors import UsageError
from megaaot._handles import Arena, Bundle
from megaaot._library import Layout, library
from megaaot.torch import _session, _tensors, _trees
from megaaot.torch._block import record
from megaaot.torch._block.passes import Tensors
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


class _Views:
    """Tensors of a bundle, copied by type: a copy of each would take longer than a small block."""

    def __init__(self, layouts: list[Layout], device: torch.device, bundle: Bundle) -> None:
        with torch.inference_mode(False):
            self.by_name = {one.name: _tensors.view_of(one, device, bundle) for one in layouts}

    def groups(
        self, names: Iterable[str], order: list[str]
    ) -> list[tuple[list[int], list[torch.Tensor]]]:
        """Each has its tensors' places in `order`, and their views."""
        by_type: dict[torch.dtype, list[str]] = {}
        for name in names:
            by_type.setdefault(self.by_name[name].dtype, []).append(name)
        return [
            ([*map(order.index, group)], [self.by_name[name] for name in group])
            for group in by_type.values()
        ]


class Loaded:
    """It holds nothing of one module, so identical layers can share it.

    A small block's time is the host's, so a call's tensors go about as a list, in `names`' order.
    """

    def __init__(
        self, bundle: Bundle, arena: Arena, device: torch.device, area: int | None
    ) -> None:
        # The bundle holds the arena's slot, so later blocks must find that arena.
        self.bundle, self.arena, self.device, self.area = bundle, arena, device, area
        self.note = note = record.Note.from_json(bundle.note(_session.NOTE))
        self.generator = torch.cuda.default_generators[device.index]
        staged = _Views(note.staged, device, bundle)
        self.names = names = list(staged.by_name)
        self.staging = {
            record.FORWARD: staged.groups(names, names),
            record.BACKWARD: staged.groups(note.restaged, names),
        }
        self.outputs = _Views(note.outputs, device, bundle).by_name
        self.changed = _Views(note.changed, device, bundle).by_name
        self.incoming = _Views(note.incoming, device, bundle).by_name
        gradients = _Views(note.gradients, device, bundle)
        self.gradients = gradients.groups(gradients.by_name, names)
        self.untrained = [i for i, name in enumerate(names) if name not in gradients.by_name]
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

    def stage(self, graph: str, values: Sequence[torch.Tensor]) -> int:
        """Returns the stream."""
        _refuse_while_recording()
        stream, write = self.order.take_turn("a block"), library().megaaot_write_tensor
        for name, one in self.inputs:
            write(self.bundle.pointer, name, one.address, one.bytes, stream)
        for places, views in self.staging[graph]:
            torch._foreach_copy_(views, [*map(values.__getitem__, places)])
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
        stream, reached = self.stage(record.BACKWARD, values), set()
        for name, gradient in zip(self.outputs, incoming, strict=True):
            if name in self.incoming and gradient is None:
                self.incoming[name].zero_()
            elif name in self.incoming and gradient is not None:
                self.incoming[name].copy_(gradient)
                reached.update(self.note.sources[name])
        self.launch(record.BACKWARD, stream)
        gradients: list[torch.Tensor | None] = [None] * len(values)
        for places, views in self.gradients:
            for place, copy in zip(places, torch._foreach_mul(views, 1), strict=True):
                if self.names[place] in reached:
                    gradients[place] = copy
        return gradients


class _Graphs(torch.autograd.Function):
    """The saved area holds one call's values. For any other call, the backward pass runs the
    forward graph again first, so it has to keep all that the graph reads."""

    @staticmethod
    def forward(ctx: Any, loaded: Loaded, *real: torch.Tensor) -> tuple[torch.Tensor, ...]:
        values = list(real)
        changed = {loaded.names.index(name): view for name, view in loaded.changed.items()}
        for place in changed:
            values[place] = real[place].clone()
        with _lock:
            ctx.loaded, ctx.call = loaded, next(_calls)
            _saved_by.pop(loaded.area, None)
            ctx.random = loaded.launch(record.FORWARD, loaded.stage(record.FORWARD, values))
            _saved_by[loaded.area] = ctx.call
            outputs = tuple(map(torch.Tensor.clone, loaded.outputs.values()))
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
