"""A block's loaded bundle, as a function that autograd can differentiate."""

import contextlib
import functools
import itertools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from megaaot._errors import UsageError
from megaaot._handles import Arena, Bundle
from megaaot._library import Layout, library
from megaaot.torch import _session, _tensors, _trees
from megaaot.torch._block import record
from megaaot.torch._block.passes import Subject, Tensors
from megaaot.torch._streams import Order

# All blocks share one scratch, and some a saved area.
_lock = threading.RLock()
_is_recording = False
_order_on = functools.cache(Order)
_saved_by: dict[int | None, int] = {}  # which call's values each area holds
_calls = itertools.count()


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

    def groups(self, names: Sequence[str]) -> list[tuple[list[str], list[torch.Tensor]]]:
        by_type: dict[torch.dtype, list[str]] = {}
        for name in names:
            by_type.setdefault(self.by_name[name].dtype, []).append(name)
        return [(group, [self.by_name[name] for name in group]) for group in by_type.values()]


class Loaded:
    """It holds nothing of one module, so identical layers can share it."""

    def __init__(
        self, bundle: Bundle, arena: Arena, device: torch.device, area: int | None
    ) -> None:
        # The bundle holds the arena's slot, so later blocks must find that arena.
        self.bundle, self.arena, self.device, self.area = bundle, arena, device, area
        self.note = note = record.Note.from_json(bundle.note(_session.NOTE))
        self.generator = torch.cuda.default_generators[device.index]
        staged = _Views(note.staged, device, bundle)
        self.names = list(staged.by_name)
        self.staging = {
            record.FORWARD: staged.groups(self.names),
            record.BACKWARD: staged.groups(note.restaged),
        }
        self.outputs = _Views(note.outputs, device, bundle).by_name
        self.changed = _Views(note.changed, device, bundle).by_name
        self.incoming = _Views(note.incoming, device, bundle).by_name
        gradients = _Views(note.gradients, device, bundle)
        self.gradients, self.trained = gradients.groups([*gradients.by_name]), {*gradients.by_name}
        graphs = [record.FORWARD] if area is None else [record.FORWARD, record.BACKWARD]
        self.graphs = {name: bundle.graph(name) for name in graphs}
        self.inputs = [(name.encode(), bundle.tensor(name)) for name in note.inputs]
        self.order = _order_on(device)

    def __call__(self, subject: Subject) -> Any:
        tensors = subject.tensors()
        values = [tensors[name] for name in self.names]
        # Autograd then sees just what the plain block would have shown it, as DDP needs.
        values = [
            one.detach() if one.requires_grad and name not in self.trained else one
            for name, one in zip(self.names, values, strict=True)
        ]
        outputs = _Graphs.apply(self, *values)  # type: ignore[no-untyped-call]
        return _trees.rebuild(self.note.shape, dict(zip(self.outputs, outputs, strict=True)))

    def stage(self, graph: str, tensors: Tensors) -> int:
        """Returns the stream."""
        _refuse_while_recording()
        stream, write = self.order.take_turn("a block"), library().megaaot_write_tensor
        for name, one in self.inputs:
            write(self.bundle.pointer, name, one.address, one.bytes, stream)
        for names, views in self.staging[graph]:
            torch._foreach_copy_(views, [tensors[name] for name in names])
        return stream

    def launch(self, graph: str, stream: int, random: tuple[int, int] | None = None) -> None:
        """With `random`, it draws what was drawn before, and the generator stays as it is."""
        lib, handle = library(), self.bundle.pointer
        lib.megaaot_set_random(handle, *(random or self.random()))
        lib.megaaot_launch(self.graphs[graph], stream)
        if random is None:
            self.generator.set_offset(lib.megaaot_random_offset(handle))

    def random(self) -> tuple[int, int]:
        return self.generator.initial_seed(), self.generator.get_offset()

    def run_backward(self, tensors: Tensors, incoming: Sequence[torch.Tensor | None]) -> Tensors:
        stream, reached = self.stage(record.BACKWARD, tensors), set()
        for name, gradient in zip(self.outputs, incoming, strict=True):
            if name in self.incoming and gradient is None:
                self.incoming[name].zero_()
            elif name in self.incoming and gradient is not None:
                self.incoming[name].copy_(gradient)
                reached.update(self.note.sources[name])
        self.launch(record.BACKWARD, stream)
        return {
            name: copy
            for names, views in self.gradients
            for name, copy in zip(names, torch._foreach_mul(views, 1), strict=True)
            if name in reached
        }


class _Graphs(torch.autograd.Function):
    """The saved area holds one call's values. For any other call, the backward pass runs the
    forward graph again first, so it has to keep all that the graph reads."""

    @staticmethod
    def forward(ctx: Any, loaded: Loaded, *values: torch.Tensor) -> tuple[torch.Tensor, ...]:
        real = dict(zip(loaded.names, values, strict=True))
        tensors = real | {name: real[name].clone() for name in loaded.changed}
        with _lock:
            ctx.loaded, ctx.random, call = loaded, loaded.random(), next(_calls)
            _saved_by.pop(loaded.area, None)
            loaded.launch(record.FORWARD, loaded.stage(record.FORWARD, tensors))
            _saved_by[loaded.area] = call
            outputs = {name: view.clone() for name, view in loaded.outputs.items()}
            for name, view in loaded.changed.items():
                real[name].copy_(view)
        if loaded.area is not None:
            # As a tensor, the number is made anew with the others when a checkpoint recomputes.
            ctx.save_for_backward(torch.tensor(call, device="cpu"), *tensors.values())
        ctx.mark_non_differentiable(*(outputs[n] for n in outputs if n not in loaded.incoming))
        ctx.set_materialize_grads(False)
        return tuple(outputs.values())

    @staticmethod
    def backward(ctx: Any, *incoming: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        loaded: Loaded = ctx.loaded
        if torch.is_grad_enabled():
            raise UsageError(
                "a block's gradients can't be differentiated again, as create_graph=True asks; "
                "leave this module unwrapped"
            )
        call, *values = ctx.saved_tensors
        tensors = dict(zip(loaded.names, values, strict=True))
        with _lock:
            # The backward graph may use up what was saved.
            if _saved_by.pop(loaded.area, None) != int(call):
                loaded.launch(record.FORWARD, loaded.stage(record.FORWARD, tensors), ctx.random)
            gradients = loaded.run_backward(tensors, incoming)
        return None, *map(gradients.get, loaded.names)
