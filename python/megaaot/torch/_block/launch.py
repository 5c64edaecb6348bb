"""A block's loaded bundle, as a function that autograd can differentiate."""

import contextlib
import ctypes
import functools
import itertools
import threading
import weakref
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from megaaot._errors import UsageError
from megaaot._handles import Arena, Bundle
from megaaot._library import Layout, library
from megaaot.torch import _effects, _tensors, _trees
from megaaot.torch._block import branches, effects
from megaaot.torch._block.copies import Copier, Fixed
from megaaot.torch._block.key import Contents, Tensors
from megaaot.torch._block.note import BACKWARD, FLAGS, FORWARD, Note
from megaaot.torch._streams import Order

_C: Any = torch._C
# All blocks share one scratch, and some a saved area.
_lock = threading.RLock()
_is_recording = False
_order_on = functools.cache(Order)
_saved_by: dict[int | None, int] = {}  # which call's values each area holds
_users: dict[int, int] = {}  # the id of the block that last chose each area
_calls = itertools.count()
_pending: "weakref.WeakValueDictionary[int, _Pending]" = weakref.WeakValueDictionary()

SHARED_AREA = 0  # for calls under saved-tensor hooks, such as a checkpoint's
Random = tuple[int, int]  # a seed and an offset


class _Pending:
    """A call whose backward pass may still come. It lives as long as autograd holds that call."""

    def __init__(self, loaded: "Loaded") -> None:
        self.loaded = loaded
        self.copies: list[torch.Tensor] | None = None

    def copy_out(self) -> None:
        if self.copies is None:
            self.loaded.order.take_turn("a block")
            self.copies = [view.clone() for view in self.loaded.saved]

    def put_back(self) -> None:
        for view, copy in zip(self.loaded.saved, self.copies or (), strict=False):
            view.copy_(copy)
            # The call that displaced this one made the copy, perhaps on another stream.
            if copy.is_cuda:
                copy.record_stream(torch.cuda.current_stream(copy.device))


def _vacate(area: int | None) -> None:
    """Copies out what an area holds, if that is still needed. It can't be computed again, since
    a write through `.data` may have changed the call's tensors without a trace."""
    if area in _saved_by:
        if pending := _pending.get(_saved_by[area]):
            pending.copy_out()
        del _saved_by[area]


def choose_area(block: object, last: int) -> int:
    """The area for a block's call: its `last`, or else the first, that no other block's backward
    pass is waiting for. So a model's keys don't depend on what was wrapped or trained before it."""

    def is_free(area: int) -> bool:
        return _users.get(area) == id(block) or _saved_by.get(area) not in _pending

    # With none free one is shared, which costs time and nothing else.
    area = last if last and is_free(last) else next(filter(is_free, range(1, 256)), last or 1)
    _users[area] = id(block)
    return area


def _ticket(call: int, pending: _Pending | None) -> torch.Tensor:
    """A call's number as a tensor, which a checkpoint drops and makes anew with the other saved
    ones. Its memory keeps `pending` alive."""
    memory: Any = (ctypes.c_int64 * 1)(call)
    memory.pending = pending
    return torch.frombuffer(memory, dtype=torch.int64)


def _has_other_hooks() -> bool:
    """Whether saved tensors go to hooks that are not a checkpoint's, such as save_on_cpu's."""
    hooks = _C._autograd._top_saved_tensors_default_hooks(True)
    homes = [getattr(hook, "__module__", None) for hook in hooks or ()]
    return bool(homes) and "torch.utils.checkpoint" not in homes


def _overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    start, other = a.data_ptr(), b.data_ptr()
    is_empty = not a.numel() or not b.numel()
    return not is_empty and -_tensors.span(b) < other - start < _tensors.span(a)


@contextlib.contextmanager
def recording(area: int | None) -> Iterator[None]:
    """The lock isn't held, since the backward pass of a recording runs on autograd's thread."""
    global _is_recording
    with _lock:
        _refuse_while_recording()
        _vacate(area)
        _is_recording = True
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

    def __init__(
        self, bundle: Bundle, arena: Arena, contents: Contents, area: int | None, list_text: str
    ) -> None:
        device, weights, self.list_text = contents.device, contents.parameters, list_text
        # The bundle holds the arena's slot, so later blocks must find that arena.
        self.bundle, self.arena, self.device, self.area = bundle, arena, device, area
        self.note = note = Note.from_json(bundle.note(_effects.NOTE))
        self.generator = torch.cuda.default_generators[device.index]
        self.copier = Copier(device)
        staged = _fixed(note.staged, device, bundle, weights)
        self.names = names = list(staged)
        self.staging = {
            graph: [(staged[name], names.index(name)) for name in read]
            for graph, read in [(FORWARD, names), (BACKWARD, note.restaged)]
        }
        self.outputs = _fixed(note.outputs, device, bundle)
        shared = {alias.name for alias in note.shared}
        self.copied = {name: one for name, one in self.outputs.items() if name not in shared}
        self.changed = _fixed(note.changed, device, bundle)
        self.changed_at = {names.index(name): name for name in self.changed}
        self.exposed = {
            graph: [(staged[name], names.index(name)) for name in exposed]
            for graph, exposed in note.exposed.items()
        }
        self.reread = _fixed(note.reread, device, bundle)
        self.saved = [one.view for one in _fixed(note.area, device, bundle).values()]
        self.incoming = _fixed(note.incoming, device, bundle)
        self.flags = self.incoming.pop(FLAGS, None)
        self.flag_values: dict[tuple[str, ...], torch.Tensor] = {}
        self.gradients = _fixed(note.gradients, device, bundle, weights)
        self.untrained = [i for i, name in enumerate(names) if name not in self.gradients]
        self.constant = [i for i, name in enumerate(self.outputs) if name not in self.incoming]
        graphs = [FORWARD] if area is None else [FORWARD, BACKWARD]
        self.graphs = {name: bundle.graph(name) for name in graphs}
        self.may_draw = set(graphs)  # until a launch has drawn no random number
        self.inputs = [(name.encode(), bundle.tensor(name)) for name in note.inputs]
        self.order = _order_on(device)

    def __call__(self, tensors: Tensors, objects: Mapping[str, Any] | None) -> Any:
        """`objects` are those of the call's reading, or None to leave its effects out."""
        values = [*map(tensors.__getitem__, self.names)]
        # Autograd then sees just what the plain block would have shown it, as DDP needs.
        for place in self.untrained:
            if values[place].requires_grad:
                values[place] = values[place].detach()
        outputs = _Graphs.apply(self, *values)  # type: ignore[no-untyped-call]
        named = dict(zip(self.outputs, outputs, strict=True))
        if self.note.effects and objects is not None:
            _effects.apply(self.note.effects, objects, named.__getitem__)
        return _trees.rebuild(self.note.shape, named)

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

    def check_apart(self, values: Sequence[torch.Tensor]) -> None:
        """A change to one copy wouldn't show in the copy of a tensor that shares its memory."""
        storages = [*map(effects.storage_of, values)]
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


class _Graphs(torch.autograd.Function):
    """The saved area holds one call's values, so a call that is displaced has them copied out.

    Hooks such as save_on_cpu are there to keep that off the GPU. They are given copies of the
    call's tensors instead, from which the forward graph computes it again.
    """

    @staticmethod
    def forward(ctx: Any, loaded: Loaded, *real: torch.Tensor) -> tuple[torch.Tensor, ...]:
        area, originals = loaded.area, []
        if loaded.changed:
            loaded.check_apart(real)
        ctx.has_originals = area == SHARED_AREA and _has_other_hooks()
        with _lock:
            ctx.loaded, ctx.call = loaded, next(_calls)
            _vacate(area)
            stream = loaded.stage(FORWARD, real)
            if ctx.has_originals:
                staged = [fixed for fixed, _ in loaded.staging[FORWARD]]
                originals = loaded.copier.take(staged, stream)
            ctx.random = loaded.launch(FORWARD, stream)
            outputs = loaded.take_outputs(real, stream)
            loaded.give_back(FORWARD, real, stream)
            if area is not None:
                _saved_by[area] = ctx.call
                _Graphs.save(ctx, list(real), outputs, originals)
        ctx.mark_non_differentiable(*map(outputs.__getitem__, loaded.constant))
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def save(
        ctx: Any,
        values: list[torch.Tensor],
        outputs: Sequence[torch.Tensor],
        originals: list[torch.Tensor],
    ) -> None:
        """Saves the outputs that are read again, then the call's tensors, then any ticket."""
        loaded: Loaded = ctx.loaded
        reread = [outputs[[*loaded.outputs].index(name)] for name in loaded.reread]
        for place, name in enumerate(loaded.reread):
            if name not in loaded.note.saved_outputs:
                reread[place] = reread[place].data
        for place, name in loaded.changed_at.items():
            # The next call changes it again, which autograd minds only if the plain pass saves it.
            if name not in loaded.note.saved:
                values[place] = values[place].data
        if ctx.has_originals:
            read = [values[place] for _, place in loaded.staging[BACKWARD]]
            ctx.save_for_backward(*reread, *originals, *read, _ticket(ctx.call, None))
            return
        _pending[ctx.call] = pending = _Pending(loaded)
        if loaded.area == SHARED_AREA:
            values.append(_ticket(ctx.call, pending))
        else:
            ctx.pending = pending
        ctx.save_for_backward(*reread, *values)

    @staticmethod
    def backward(ctx: Any, *incoming: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        loaded: Loaded = ctx.loaded
        if torch.is_grad_enabled():
            raise UsageError(
                "a block's gradients can't be differentiated again, as create_graph=True asks; "
                "leave this module unwrapped"
            )
        saved, count = ctx.saved_tensors, len(loaded.names)
        outputs, saved = saved[: len(loaded.reread)], saved[len(loaded.reread) :]
        call = int(saved[-1]) if loaded.area == SHARED_AREA else ctx.call
        originals = values = saved[:count]
        if ctx.has_originals:
            values = list(originals)
            for (_, place), one in zip(loaded.staging[BACKWARD], saved[count:-1], strict=True):
                values[place] = one
        with _lock:
            pending = _pending.get(call)
            if pending and pending.loaded is not loaded:
                raise UsageError(
                    "the block's key changed between its forward pass and a checkpoint's second "
                    "one; change nothing that it reads until the backward pass is done"
                )
            if _saved_by.get(loaded.area) != call:
                _vacate(loaded.area)
                # The library wants this launch even if what it saves is then replaced.
                loaded.launch(FORWARD, loaded.stage(FORWARD, originals), ctx.random)
                if pending:
                    pending.put_back()
            # The backward graph may use up what was saved.
            if pending and _C._autograd._get_current_graph_task_keep_graph():
                pending.copy_out()
            elif pending:
                pending.copies = None
            _saved_by.pop(loaded.area, None)
            gradients = loaded.run_backward(values, outputs, incoming)
        if any(one is None for one in incoming):
            for name, one, edge in zip(loaded.names, gradients, ctx.next_functions, strict=True):
                if one is None:
                    branches.refuse_stray_zeros(name, edge[0], type(ctx))
        return None, *gradients
