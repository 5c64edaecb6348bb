"""Recording a block: its tensors are staged in the arena, and its two passes captured on those."""

import ctypes
import json
import warnings
from typing import Any

import torch

from megaaot._errors import UsageError
from megaaot._native.handles import Request
from megaaot._native.library import Layout
from megaaot.torch import _tensors
from megaaot.torch._block.contents import check_tensors
from megaaot.torch._block.note import BACKWARD, FLAGS, FORWARD, BlockNote
from megaaot.torch._block.recording import branches
from megaaot.torch._block.recording.passes import BlockCall, Pass, run_on_copies
from megaaot.torch._block.recording.uses import Uses, names_in, noticing_uses
from megaaot.torch._calls import trees
from megaaot.torch._engine.recording import aliases, capture
from megaaot.torch._engine.recording.batches import vary
from megaaot.torch._engine.recording.recorder import Recorder, recording_of
from megaaot.torch._tensors import Tensors, dense_like

# Each is one input of the bundle with many tensors in it, which saves a launch many calls.
STAGED, INCOMING = "staged", "incoming"
_ALIGNMENT = 512
_NOISE = 1e-2
_SAVED = "megaaot_saved_alloc"


def _noise_like(tensor: torch.Tensor, seed: int) -> torch.Tensor:
    generator = torch.Generator(tensor.device).manual_seed(seed)
    return torch.randn(tensor.shape, generator=generator, device=tensor.device) * _NOISE


def _is_wide_float(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.itemsize > 1


class _BlockRecorder(Recorder[BlockNote]):
    def __init__(self, request: Request, block: BlockCall, recording: ctypes.c_void_p) -> None:
        super().__init__(request, recording, block.contents.device, block.host, BlockNote())
        self.block = block
        self.real: Tensors = {}
        self.staged: Tensors = {}
        self.changed: list[str] = []
        self.trained: list[str] = []
        self.incoming: Tensors = {}
        self.pools: list[Any] = []
        self.last: Pass | None = None
        # The given tensors and the outputs that the backward pass reads, though they weren't saved.
        self.unsaved: set[str] = set()
        self.unsaved_outputs: set[str] = set()

    def traced_passes(self) -> None:
        """Runs both passes for the host to study. They run on copies, since nothing can be staged
        until it is known what else the block reads on the GPU."""
        values = {name: tensor.detach() for name, tensor in self.block.tensors().items()}
        made, _ = run_on_copies(self.block, values)
        forward_writes = self.host.pending_writes()
        sources = made.sources() if self.block.area is not None else {}
        if not sources:
            return
        incoming = {name: torch.zeros_like(made.outputs[name]) for name in sources}
        made.backward(incoming, sorted({name for names in sources.values() for name in names}))
        known = {(write.place.identity(), id(write.new)) for write in forward_writes}
        for write in self.host.pending_writes():
            if (write.place.identity(), id(write.new)) not in known:
                self.host.forbid(write, "in the block's backward pass")

    def stage_all(self) -> None:
        block = self.block
        block.contents = block.contents.with_extras(self.host.reading.extras())
        check_tensors(block.call, block.contents)
        self.real = {name: tensor.detach() for name, tensor in block.tensors().items()}
        self.note.staged = self.stage(STAGED, self.real)
        self.staged = self.views(self.note.staged)

    def views(self, layouts: list[Layout]) -> Tensors:
        return {one.name: _tensors.view_of(one, self.device, self.recording) for one in layouts}

    def stage(self, name: str, tensors: Tensors) -> list[Layout]:
        if not tensors:
            return []
        layouts, size = [], 0
        for key, tensor in tensors.items():
            layout = _tensors.layout_of(key, "input", dense_like(tensor, "meta"))
            layouts.append(layout._replace(address=size, bytes=tensor.nbytes))
            size += -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
        start = self.add_tensor(Layout(name, "input", "u8", (size,), (1,), 0)).address
        self.note.inputs.append(name)
        return [one._replace(address=start + one.address) for one in layouts]

    @torch.no_grad()
    def fill(self, graph: str, round_: int) -> None:
        """Fills the graph's inputs for a round of verification. Weights get noise too, since one
        that starts as zeros would hide all that lies behind it."""
        values = self.real | vary({n: self.real[n] for n in self.block.call.tensors}, round_)
        if graph == BACKWARD and self.last is not None:
            # The backward pass finds the buffers as the forward pass left them.
            values |= {name: self.last.given[name] for name in self.changed}
        for name in self.staged if graph == FORWARD else self.note.restaged:
            staged, parameter = self.staged[name], self.block.contents.parameters.get(name)
            staged.copy_(values[name])
            if round_ and parameter is not None and parameter.requires_grad:
                staged.add_(_noise_like(staged, round_), alpha=0.1)
        for index, (name, one) in enumerate(self.incoming.items() if graph == BACKWARD else ()):
            if name == FLAGS:
                one.fill_(True)
            else:
                one.copy_(_noise_like(one, 3 * index + round_))

    def warm_up(self) -> None:
        """Runs the passes, to compile and initialise, and to see what they change and read."""
        failure = None
        try:
            self.look_closely()
        except UsageError:
            raise
        except Exception as error:
            # If the fault is the module's, the next pass raises it again.
            failure = repr(error)
        made, _ = self.try_forward(0)
        if failure:
            self.assume_every_use(made, failure)
        if self.block.area is not None:
            self.stage_incoming(made)
            self.try_backward(made, self.incoming)
        del made
        made, _ = self.try_forward(1)
        self.note.shared = aliases.find(made.outputs, made.given)
        if self.block.area is not None:
            self.note.sources, self.note.saved = made.sources(), sorted(made.saved(made.given))
            self.note.saved_outputs = sorted(made.saved(made.outputs))
            with branches.finding_ties({n: made.outputs[n] for n in self.note.sources}) as ties:
                self.note.restaged = self.find_restaged(made)
            self.note.ties = ties

    def look_closely(self) -> None:
        """Runs both passes with nothing compiled, for the uses that leave no trace in values."""
        made, uses = self.try_forward(0, closely=True)
        self.note.exposed[FORWARD] = sorted(uses.exposed)
        if self.block.area is not None:
            incoming = {name: torch.zeros_like(made.outputs[name]) for name in made.sources()}
            uses = self.try_backward(made, incoming, closely=True)
            self.note.exposed[BACKWARD] = sorted(uses.exposed)
            self.unsaved, self.unsaved_outputs = (
                names_in(tensors, uses.storages) - made.saved(tensors)
                for tensors in (made.given, made.outputs)
            )

    def assume_every_use(self, made: Pass, failure: str) -> None:
        """For a block that runs only when compiled, as when attention fits only if it is fused."""
        warnings.warn(
            f"megaaot: the block fails uncompiled ({failure}), so each pass will copy all its "
            "tensors back in case it wrote to them; to save that time, let it run uncompiled too",
            stacklevel=1,
        )
        self.note.exposed = {graph: list(self.staged) for graph in (FORWARD, BACKWARD)}
        self.unsaved_outputs = set(made.outputs)

    def try_forward(self, round_: int, closely: bool = False) -> tuple[Pass, Uses]:
        self.fill(FORWARD, round_)
        made, uses = run_on_copies(self.block, self.staged, closely)
        self.changed = sorted({*self.changed, *uses.written})
        if not closely:
            self.note.counted = sorted({*self.note.counted, *uses.counted})
        for name, tensor in made.outputs.items():
            if name in self.changed:
                raise trees.name_clash(name)
            if tensor.device != self.device:
                raise UsageError(
                    f"the block returns {name} on {tensor.device}; leave it on the GPU"
                )
        return made, uses

    def try_backward(self, made: Pass, incoming: Tensors, closely: bool = False) -> Uses:
        self.trained = sorted({name for names in made.sources().values() for name in names})
        if not self.trained:
            raise UsageError("none of the block's outputs has a gradient; call it under no_grad")
        with noticing_uses(made.given, self.block.contents, closely) as uses:
            made.backward(incoming, self.trained)
        for name in sorted(uses.written):
            raise UsageError(
                f"the block's backward pass changes {name}, of which it gets only a copy; leave "
                "this module unwrapped"
            )
        return uses

    def stage_incoming(self, made: Pass) -> None:
        incoming = {name: made.outputs[name] for name in made.sources()}
        if len(incoming) > 1:
            incoming[FLAGS] = torch.empty(len(incoming), dtype=torch.bool, device="meta")
        self.note.incoming = self.stage(INCOMING, incoming)
        self.incoming = self.views(self.note.incoming)
        self.fill(BACKWARD, 0)

    def find_restaged(self, made: Pass) -> list[str]:
        """Finds the given tensors that the backward pass reads, which under autocast are few of the
        weights. A function may keep a tensor without saving it, so the rest are filled with NaNs,
        to see whether that shows."""
        needed = {*self.note.saved, *self.unsaved, *self.note.exposed[BACKWARD]}
        needless = [n for n, one in made.given.items() if _is_wide_float(one) and n not in needed]
        for name in needless:
            made.given[name].data.fill_(torch.nan)
        if any(one.isnan().any() for one in made.backward(self.incoming, self.trained).values()):
            needless = []
        return [name for name in self.staged if name not in needless]

    def run_as_captured(self) -> None:
        made = Pass(self.block, self.staged)
        if self.trained:
            made.backward(self.incoming, self.trained)

    def capture(self, name: str, allocator: str, run: Any) -> dict[str, Layout]:
        """Captures `run`, and makes its tensors outputs where they lie. One that has gaps, or
        shares its memory, is copied first."""
        pool, scratch = capture.new_pool(allocator), capture.new_pool("megaaot_scratch_alloc")
        results: Tensors = {}
        self.pools += [pool, scratch]

        def run_and_keep() -> None:
            taken = [*self.staged.values(), *self.incoming.values()]
            made, own = run(), capture.addresses_of(pool)
            for key, tensor in made.items():
                _tensors.check_plain(key, tensor)
                is_own = any(tensor.data_ptr() in addresses for addresses in own) and not any(
                    _tensors.storage_of(tensor) == _tensors.storage_of(other) for other in taken
                )
                is_usable = is_own and _tensors.is_dense(tensor)
                results[key] = tensor.detach() if is_usable else tensor.detach().clone()
                taken.append(results[key])

        capture.drop_caches()
        capture.make_workspaces(scratch, self.device)
        self.add_graph(name, run_and_keep, pool, scratch)
        if allocator == _SAVED and (own := capture.addresses_of(pool)):
            start = min(addresses.start for addresses in own)
            size = max(addresses.stop for addresses in own) - start
            area = Layout("area", "output", "u8", (size,), (1,), start)
            self.note.area = [area._replace(bytes=size)]
        # The next recording is given the same addresses, so no error may keep these alive.
        return {key: self.place(f"{name}:{key}", "output", results.pop(key)) for key in [*results]}

    def forward_results(self, made: Pass) -> Tensors:
        self.last = made
        return made.outputs | {name: made.given[name] for name in self.changed}

    def backward_results(self, incoming: Tensors) -> Tensors:
        made, self.last = self.last, None
        assert made is not None
        return made.backward(incoming, self.trained)

    def find_reread(self, outputs: Tensors) -> list[Layout]:
        """The outputs that the backward pass reads, as tanh's does. The caller may write to them
        through `.data`, so they are copied in again. One that is expanded can't be written."""
        names = {*self.note.saved_outputs, *self.unsaved_outputs}
        names -= {alias.name for alias in self.note.shared}
        return [
            _tensors.layout_of(name, "output", tensor)._replace(bytes=_tensors.span(tensor))
            for name, tensor in outputs.items()
            if name in names
            and 0 < tensor.nbytes <= _tensors.span(tensor)
            and all(
                step or size == 1 for size, step in zip(tensor.shape, tensor.stride(), strict=True)
            )
            and any(0 <= tensor.data_ptr() - one.address < one.bytes for one in self.note.area)
        ]

    def capture_both(self) -> None:
        allocator = _SAVED if self.trained else "megaaot_scratch_alloc"
        self.fill(FORWARD, 1)
        placed = self.capture(
            FORWARD, allocator, lambda: self.forward_results(Pass(self.block, self.staged))
        )
        assert self.last is not None
        self.note.result = self.last.shape
        self.note.outputs = [placed[name]._replace(name=name) for name in self.last.outputs]
        self.note.changed = [placed[name]._replace(name=name) for name in self.changed]
        if self.trained:
            self.note.reread = self.find_reread(self.last.outputs)
            placed = self.capture(
                BACKWARD, "megaaot_scratch_alloc", lambda: self.backward_results(self.incoming)
            )
            self.note.gradients = [one._replace(name=name) for name, one in placed.items()]

    def run_plain(self, call: Any) -> None:
        """Runs a plain pass in memory of its own, since the scratch is poisoned between passes."""
        if call.graph.decode() == FORWARD:
            made, uses = run_on_copies(self.block, self.staged, is_plain=True)
            unforeseen = uses.written - {*self.changed, *self.note.exposed[FORWARD]}
            if json.dumps(made.shape) != json.dumps(self.note.result) or unforeseen:
                raise UsageError(
                    "the block returns other things, or changes other buffers, for other values; "
                    "a graph does the same each time, so move that choice outside the block"
                )
            results, layouts = self.forward_results(made), self.note.outputs + self.note.changed
        else:
            incoming = {name: tensor.clone() for name, tensor in self.incoming.items()}
            results, layouts = self.backward_results(incoming), self.note.gradients
        for name, view in self.views(layouts).items():
            if results[name].isnan().any():
                raise UsageError(
                    f"the block's {call.graph.decode()} pass gives NaNs for {name}, so a recording "
                    "can't be verified; record from weights and inputs that train"
                )
            view.copy_(results[name].detach())

    def record(self) -> None:
        with self.keeping_constants():
            self.host.study(self.traced_passes, self.traced_passes)
            self.block.call.check_withheld(self.host.has_read)
            self.block.call.check_private(self.host.reading.objects, self.host.effects)
            self.stage_all()
            self.warm_up()
            self.fill(FORWARD, 1)
            self.rehearse(self.run_as_captured)
        try:
            self.capture_both()
        finally:
            self.last = None
            self.host.undo()
        self.host.check_unchanged()
        capture.drop_caches()
        self.pools.clear()
        self.finish(lambda call: self.fill(call.graph.decode(), call.round), self.run_plain)


def record(request: Request, block: BlockCall) -> None:
    """Records the call, and stores its bundle."""
    has_grad = torch.is_grad_enabled()
    capture.drop_caches()
    try:
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(has_grad),
            recording_of(request) as recording,
        ):
            if recording:
                recorder = _BlockRecorder(request, block, recording)
                with recorder.aside([]):
                    recorder.record()
                del recorder
    finally:
        capture.drop_caches()
