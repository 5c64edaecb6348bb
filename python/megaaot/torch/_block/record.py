"""Recording a block: its tensors are staged in the arena, and its two passes captured on those."""

import ctypes
import json
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from megaaot._errors import MachineError, UsageError
from megaaot._handles import Request
from megaaot._library import Layout, last_error, library
from megaaot.torch import _capture, _session, _tensors, _traces, _trees
from megaaot.torch._block import effects
from megaaot.torch._block.passes import Pass, Subject, Tensors, run_on_copies
from megaaot.torch._call import dense_like, vary

FORWARD, BACKWARD = "forward", "backward"
# Each is one input of the bundle with many tensors in it, which saves a launch many calls. What is
# kept lies in the saved area, so the backward pass needn't copy it in again. That is only the
# activations: every layer would otherwise hold a mask that all share, or what FSDP has sharded.
STAGED, KEPT, INCOMING = "staged", "kept", "incoming"
_ALIGNMENT = 512
_NOISE = 1e-2


@dataclass
class Note:
    """What a launch has to know. A recording's addresses are the same in every process."""

    inputs: list[str] = field(default_factory=list)
    staged: list[Layout] = field(default_factory=list)
    shape: Any = None
    outputs: list[Layout] = field(default_factory=list)
    changed: list[Layout] = field(default_factory=list)  # buffers, as the forward pass leaves them
    sources: dict[str, list[str]] = field(default_factory=dict)
    restaged: list[str] = field(default_factory=list)  # what the backward pass reads again
    incoming: list[Layout] = field(default_factory=list)  # the outputs' gradients
    gradients: list[Layout] = field(default_factory=list)

    @classmethod
    def from_json(cls, text: str) -> "Note":
        members = json.loads(text)
        for name in ("staged", "outputs", "changed", "incoming", "gradients"):
            members[name] = [Layout(*layout) for layout in members[name]]
        return cls(**members)


def _noise_like(tensor: torch.Tensor, seed: int) -> torch.Tensor:
    generator = torch.Generator(tensor.device).manual_seed(seed)
    return torch.randn(tensor.shape, generator=generator, device=tensor.device) * _NOISE


def _is_wide_float(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.itemsize > 1


class _Recorder(_session.Session):
    def __init__(self, subject: Subject, recording: ctypes.c_void_p) -> None:
        super().__init__(recording, subject.contents.device)
        self.subject, self.note = subject, Note()
        self.real = {name: tensor.detach() for name, tensor in subject.tensors().items()}
        self.changed: list[str] = []
        self.trained: list[str] = []
        self.incoming: Tensors = {}
        self.pools: list[Any] = []
        self.last: Pass | None = None
        arguments = subject.call.tensors if subject.area is not None else {}
        self.kept = {name: one for name, one in arguments.items() if one.requires_grad}
        rest = {name: one for name, one in self.real.items() if name not in self.kept}
        self.note.staged = self.stage(STAGED, rest) + self.stage(KEPT, self.kept)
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
        address = library().megaaot_saved_alloc(size, 0, None) if name == KEPT and size else 0
        if address is None:
            raise MachineError(last_error())
        start = self.add_tensor(Layout(name, "input", "u8", (size,), (1,), address)).address
        self.note.inputs.append(name)
        return [one._replace(address=start + one.address) for one in layouts]

    @torch.no_grad()
    def fill(self, graph: str, round_: int) -> None:
        """Weights get noise too: one that starts as zeros would hide all that lies behind it."""
        values = self.real | vary({n: self.real[n] for n in self.subject.call.tensors}, round_)
        for name in self.staged if graph == FORWARD else self.note.restaged:
            staged, parameter = self.staged[name], self.subject.contents.parameters.get(name)
            staged.copy_(values[name])
            if round_ and parameter is not None and parameter.requires_grad:
                staged.add_(_noise_like(staged, round_), alpha=0.1)
        for index, incoming in enumerate(self.incoming.values() if graph == BACKWARD else ()):
            incoming.copy_(_noise_like(incoming, 3 * index + round_))

    def warm_up(self) -> None:
        """It compiles and initialises, and shows what the passes change and read."""
        for round_, closely in enumerate([self.subject.contents.names_data, False]):
            self.fill(FORWARD, round_)
            made, changed = run_on_copies(self.subject, self.staged, closely)
            self.changed = sorted({*self.changed, *changed})
            for name, tensor in made.outputs.items():
                if name in self.changed:
                    raise _trees.name_clash(name)
                if tensor.device != self.device:
                    raise UsageError(
                        f"the block returns {name} on {tensor.device}; leave it on the GPU"
                    )
            if self.subject.area is None:
                continue
            if round_ == 0:
                self.check_backward(made, closely)
            else:
                self.note.sources = made.sources()
                self.note.restaged = self.find_restaged(made)

    def check_backward(self, made: Pass, closely: bool) -> None:
        sources = made.sources()
        if not sources:
            raise UsageError("none of the block's outputs has a gradient; call it under no_grad")
        self.trained = sorted({name for names in sources.values() for name in names})
        differentiable = {name: made.outputs[name] for name in sources}
        self.note.incoming = self.stage(INCOMING, differentiable)
        self.incoming = self.views(self.note.incoming)
        self.fill(BACKWARD, 0)
        with effects.noticing_writes(made.given, self.subject.contents, closely) as written:
            made.backward(self.incoming, self.trained)
        for name in written:
            raise UsageError(
                f"the block's backward pass changes {name}, of which it gets only a copy; leave "
                "this module unwrapped"
            )

    def find_restaged(self, made: Pass) -> list[str]:
        """Under autocast that is few of the weights. A function may keep a tensor without saving
        it, so the rest are spoilt to see whether that shows."""
        needless = [
            name
            for name, given in made.given.items()
            if _is_wide_float(given)
            and name not in self.changed
            and effects.storage_of(given) not in made.saved_addresses
        ]
        for name in needless:
            made.given[name].data.fill_(torch.nan)
        if any(one.isnan().any() for one in made.backward(self.incoming, self.trained).values()):
            needless = []
        return [name for name in self.staged if name not in {*needless, *self.changed, *self.kept}]

    def rehearse(self) -> None:
        take = self.subject.take_again
        with (
            effects.refusing_assignments(self.subject.module, take()),
            _session.refusing_host_effects("the block", lambda: take().survey, "a buffer"),
            _capture.refusing_waits(),
        ):
            made = Pass(self.subject, self.staged, self.changed)
            if self.trained:
                made.backward(self.incoming, self.trained)

    def capture(self, name: str, allocator: str, run: Any) -> dict[str, Layout]:
        """What `run` returns is an output where it lies, unless it has gaps or isn't its own."""
        pool, scratch = _capture.new_pool(allocator), _capture.new_pool("megaaot_scratch_alloc")
        results: Tensors = {}
        self.pools += [pool, scratch]

        def run_and_keep() -> None:
            taken = [*self.staged.values(), *self.incoming.values()]
            made, own = run(), _capture.addresses_of(pool)
            for key, tensor in made.items():
                _tensors.check_plain(key, tensor)
                is_own = any(tensor.data_ptr() in addresses for addresses in own) and not any(
                    effects.storage_of(tensor) == effects.storage_of(other) for other in taken
                )
                is_dense = tensor.stride() == dense_like(tensor, "meta").stride()
                results[key] = tensor.detach() if is_own and is_dense else tensor.detach().clone()
                taken.append(results[key])

        _capture.drop_caches()
        _capture.make_workspaces(scratch, self.device)
        self.add_graph(name, run_and_keep, pool, scratch)
        # The next recording is given the same addresses, so no error may keep these alive.
        return {key: self.place(f"{name}:{key}", "output", results.pop(key)) for key in [*results]}

    def forward_results(self, made: Pass) -> Tensors:
        self.last = made
        return made.outputs | {name: made.given[name] for name in self.changed}

    def backward_results(self, incoming: Tensors) -> Tensors:
        made, self.last = self.last, None
        assert made is not None
        return made.backward(incoming, self.trained)

    def capture_both(self) -> None:
        allocator = "megaaot_saved_alloc" if self.trained else "megaaot_scratch_alloc"
        placed = self.capture(
            FORWARD,
            allocator,
            lambda: self.forward_results(Pass(self.subject, self.staged, self.changed)),
        )
        assert self.last is not None
        self.note.shape = self.last.shape
        self.note.outputs = [placed[name]._replace(name=name) for name in self.last.outputs]
        self.note.changed = [placed[name]._replace(name=name) for name in self.changed]
        if self.trained:
            placed = self.capture(
                BACKWARD, "megaaot_scratch_alloc", lambda: self.backward_results(self.incoming)
            )
            self.note.gradients = [one._replace(name=name) for name, one in placed.items()]

    def make_inputs(self, call: Any) -> None:
        if call.is_first:
            self.subject.contents.survey.watch.restore()
            self.generator.manual_seed(call.seed)
        self.fill(call.graph.decode(), call.round)

    def run_plain(self, call: Any) -> None:
        """In memory of its own, since the scratch is poisoned between the two passes."""
        if call.graph.decode() == FORWARD:
            made, changed = run_on_copies(self.subject, self.staged)
            if json.dumps(made.shape) != json.dumps(self.note.shape) or {*changed} - {
                *self.changed
            }:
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
            self.warm_up()
            self.rehearse()
        try:
            self.capture_both()
        finally:
            self.last = None
        _capture.drop_caches()
        self.pools.clear()
        self.finish(asdict(self.note), self.make_inputs, self.run_plain)


def record(request: Request, subject: Subject) -> None:
    """Whatever happens, the block, the random numbers and Python's objects end as they began."""
    has_grad = torch.is_grad_enabled()
    _capture.drop_caches()
    try:
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(has_grad),
            _session.recording_of(request) as recording,
        ):
            if recording:
                recorder = _Recorder(subject, recording)
                with _traces.leaving_none([], subject.contents.survey.watch), recorder.aside():
                    recorder.record()
                del recorder
    finally:
        _capture.drop_caches()
