"""Recording a step: warm it up, capture it, and let the library verify and store it."""

import contextlib
import ctypes
import functools
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from megaaot._errors import UsageError
from megaaot._handles import Request
from megaaot._library import library
from megaaot.torch import (
    _buckets,
    _capture,
    _edits,
    _gradients,
    _parallel,
    _session,
    _tensors,
    _traces,
    _trees,
    _updates,
    _verify,
)
from megaaot.torch._call import Call, dense_like, vary
from megaaot.torch._host import Host
from megaaot.torch._key import code
from megaaot.torch._key.reading import Roots, paths_of
from megaaot.torch._launch import BUFFERS, GRAPH
from megaaot.torch._residence import Residence
from megaaot.torch._state import Inventory

OUTPUT = "output"
_LAST_ROUND = 2


@dataclass
class Subject:
    function: Callable[..., Any]
    call: Call
    held: _gradients.Names | None  # which parameters have a gradient, if the key says
    parallel: _parallel.Parallel | None
    inventory: Inventory
    residence: Residence
    roots: Roots


class _Recorder(_session.Session):
    def __init__(
        self,
        request: Request,
        subject: Subject,
        recording: ctypes.c_void_p,
        displaced: dict[str, torch.Tensor],
    ) -> None:
        host = Host("the step", subject.roots)
        super().__init__(request, recording, subject.residence.device, host)
        self.subject = subject
        self.parameters = subject.inventory.trainable()
        # The GPU tensors that it reads outside its state, which are known after the warm-up.
        self.extras: dict[str, torch.Tensor] = {}
        self.extra_values: dict[str, torch.Tensor] = {}
        self.inputs: dict[str, torch.Tensor] = {}
        self.outputs: dict[str, torch.Tensor] = {}
        self.results: dict[str, torch.Tensor] = {}  # of the rehearsal
        self.shape: dict[str, Any] = {}  # of the last call's outputs and edits
        self.use = _gradients.Use()
        self.stand_ins = _gradients.stand_ins(self.parameters)
        self.kept: dict[str, torch.Tensor] = {}  # the gradients in the arena
        self.found = {
            n: p.grad is not None and p.grad.data_ptr() for n, p in self.parameters.items()
        }
        self.displaced = displaced  # what has to be put back in them
        self.marks = _buckets.Marks(recording)
        self.surveyor = _buckets.Surveyor(self.parameters, self.is_syncing)
        self.ranks: dict[str, Any] = {}  # what a data-parallel launch has to know
        self.note: dict[str, Any] = {"ranks": self.ranks}

    def is_syncing(self) -> bool:
        return self.subject.parallel is not None and self.subject.parallel.is_syncing

    def declare(self, name: str, role: str, tensor: torch.Tensor) -> torch.Tensor:
        return _tensors.view_of(self.place(name, role, tensor), self.device, self.subject.residence)

    def keep_gradients(self) -> None:
        """Verification starts from what they hold, so zeros and overflows give way to noise."""
        if self.kept:
            return
        library().megaaot_record_gradients(self.recording)
        for name in self.parameters:
            view = self.kept[name] = self.subject.residence.gradient(name)
            is_held = self.found[name] == view.data_ptr()
            if is_held and 0 < torch.linalg.vector_norm(view) < torch.inf:
                continue
            if is_held:
                self.displaced[name] = view.to("cpu", copy=True)
            view.normal_(std=1e-3)
        library().megaaot_record_gradients(self.recording)

    def give_gradients(self) -> None:
        _gradients.give(self.parameters, {name: self.kept[name] for name in self.use.takes})

    def drop_gradients(self) -> None:
        _gradients.give(self.parameters, {})

    def fill_inputs(self, round_: int) -> None:
        tensors, extras = self.subject.call.tensors, self.extra_values
        has_batch = any(tensor.numel() > 1 for tensor in tensors.values())
        values = vary(tensors, round_) | (extras if has_batch else vary(extras, round_))
        with torch.no_grad():
            for name, value in values.items():
                self.inputs[name].copy_(value)

    def run(self, is_plain: bool = False, given: _edits.Containers | None = None) -> Any:
        """`given` is told of the containers that the call gets."""
        # First, or the copies could be taken for objects that outlive the call.
        self.host.reset(is_plain)
        arguments = self.subject.call.copies(self.inputs)
        if given is not None:
            given |= _edits.containers(arguments)
        args, kwargs = self.subject.call.split(arguments)
        with (
            _edits.refusing_attribute_writes(self.host.who, arguments),
            _updates.capturable(self.subject.inventory),
            _parallel.refusing_collectives(),
        ):
            return self.host.run(functools.partial(self.subject.function, *args, **kwargs))

    def run_again(self) -> None:
        self.give_gradients()
        self.run()
        self.drop_gradients()

    def check_inputs_unchanged(self) -> None:
        for name, value in (self.subject.call.tensors | self.extra_values).items():
            held = self.inputs[name]
            if not bool(((held == value) | ((held != held) & (value != value))).all()):
                cure = "add it to `state`" if name in self.extras else "clone it in the step first"
                raise UsageError(f"the step changes {name}, of which it gets only a copy; {cure}")

    def check_trainable_unchanged(self) -> None:
        for name in sorted(self.subject.inventory.trainable().keys() ^ self.parameters.keys()):
            raise UsageError(
                f"the step leaves {name}.requires_grad changed, which a graph can't do; set that "
                "between steps, or set it back inside"
            )

    def find_applied(self) -> _gradients.Names:
        """Runs the step, and returns the parameters of the optimizers that it calls."""
        stepped: set[int] = set()

        def on_step(optimizer: Any, *_: Any) -> None:
            stepped.update(id(p) for group in optimizer.param_groups for p in group["params"])

        with contextlib.ExitStack() as hooks:
            for optimizer in self.subject.inventory.optimizers.values():
                hooks.callback(optimizer.register_step_post_hook(on_step).remove)
            if self.subject.parallel:
                hooks.enter_context(self.surveyor.following())
            self.run()
        return frozenset(name for name, one in self.parameters.items() if id(one) in stepped)

    def warm_up(self) -> None:
        """Two calls show what the step does with gradients. A third has those that it will find.

        The first compiles and initialises, and so may the third.
        """
        self.fill_inputs(0)
        self.surveyor = _buckets.Surveyor(self.parameters, self.is_syncing)
        _gradients.give(self.parameters, self.stand_ins)
        self.run()
        self.check_inputs_unchanged()
        self.check_trainable_unchanged()
        _gradients.give(self.parameters, self.stand_ins)
        with _gradients.probing(self.parameters) as probe:
            self.run()
        self.drop_gradients()
        held = self.subject.held
        needs = probe.needs(self.parameters) if held is None else held
        self.use = _gradients.Use(needs, probe.takes(needs))
        if self.use.takes:
            self.keep_gradients()
        self.give_gradients()
        applied = self.find_applied()
        self.use = probe.use(needs, _gradients.held(self.parameters), applied)
        self.drop_gradients()
        if self.use.leaves:
            self.keep_gradients()
        self.note |= {"gradients": self.use.to_json(), "makes_gradients": bool(probe.produced)}
        if self.subject.parallel:
            self.describe_for_ranks(self.subject.parallel, probe, applied)

    def describe_for_ranks(
        self, parallel: _parallel.Parallel, probe: _gradients.Probe, applied: _gradients.Names
    ) -> None:
        if probe.assigned:
            raise UsageError(
                f"the step assigns {min(probe.assigned)}.grad, and ranks average only what "
                "backward() makes; call that instead"
            )
        passes = [one.carried + one.order for one in self.surveyor.passes if one]
        buckets = [_buckets.pack(self.parameters, order) for order in passes]
        has_forward = bool(probe.produced or not probe.read)
        self.ranks |= {
            "buckets": code.digest(repr(buckets)),
            "averaged": sorted({name for order in passes for name in order}),
            "unaveraged": sorted(self.surveyor.waiting),
            "accumulates": bool(probe.produced & self.use.leaves - applied),
            "is_hidden": self.surveyor.is_hidden and any(len(one) > 1 for one in buckets),
            "has_forward": has_forward,
            "has_buffers": has_forward and bool(parallel.buffers()),
            "has_synced": self.surveyor.has_synced_last(),
        }

    def run_as_captured(self) -> None:
        slots = [one for one in self.subject.inventory.slots if not one.tensor.is_inference()]
        versions = [(one, one.tensor._version) for one in slots]
        self.give_gradients()
        self.results = self.run_reducing()
        self.drop_gradients()
        self.note["written"] = [one.name for one, old in versions if one.tensor._version != old]

    def run_whole(self, is_plain: bool = False) -> dict[str, torch.Tensor]:
        """All that the graph does. An output may be part of the state or of an input, so each is
        copied to a place of its own."""
        given: _edits.Containers = {}
        result = self.run(is_plain, given)
        tensors = self.host.assigned()
        _trees.flatten(result, OUTPUT, tensors)
        self.shape = {
            "outputs": _trees.encode(result, OUTPUT),
            "edits": _edits.find(given, tensors),
        }
        for name, tensor in tensors.items():
            if tensor.device != self.device:
                raise UsageError(f"the step returns {name} on {tensor.device}; leave it on the GPU")
        with torch.no_grad():
            for name, tensor in tensors.items():
                if name in self.outputs and tensor.shape == self.outputs[name].shape:
                    self.outputs[name].copy_(tensor)
            for name in sorted(self.use.leaves):
                gradient = self.parameters[name].grad
                if gradient is not None and gradient.data_ptr() != self.kept[name].data_ptr():
                    self.kept[name].copy_(gradient)
        return {name: tensor.detach() for name, tensor in tensors.items()}

    def run_reducing(self) -> dict[str, torch.Tensor]:
        """Verification leaves this out, so that it would show a fault in the buckets."""
        if not self.subject.parallel:
            return self.run_whole()
        with _buckets.Reducer(self.surveyor, self.marks).following():
            return self.run_whole()

    def broadcast_buffers(self) -> None:
        assert self.subject.parallel is not None
        _buckets.broadcast(self.subject.parallel.buffers(), self.marks)

    def capture(self, name: str, run: Callable[[], object]) -> Any:
        """Returns the pool that the graph's memory came from, which serves for one capture."""
        pool = _capture.new_pool("megaaot_scratch_alloc")
        try:
            self.add_graph(name, run, pool, pool)
        finally:
            self.drop_gradients()
        return pool

    def make_inputs(self, call: Any) -> None:
        if call.is_first:
            self.generator.manual_seed(call.seed)
        self.fill_inputs(call.round)

    def run_plain(self, call: Any) -> None:
        # On one rank a broadcast changes nothing.
        if call.graph == BUFFERS.encode():
            return
        recorded = self.shape
        self.give_gradients()
        # A step that is said to ignore the gradients that it finds is given some.
        for name in self.parameters.keys() - self.use.takes if self.use.needs is None else ():
            self.parameters[name].grad = self.stand_ins[name].detach()
        self.run_whole(is_plain=True)
        self.drop_gradients()
        if call.round == _LAST_ROUND:
            _capture.drop_caches()
        if json.dumps(self.shape) != json.dumps(recorded):
            raise UsageError(
                f"the step returned {recorded} and then {self.shape}, and only tensors can differ "
                "between calls; return a tensor"
            )

    def declare_inputs(self, tensors: dict[str, torch.Tensor]) -> None:
        for name, tensor in tensors.items():
            self.inputs[name] = self.declare(name, "input", dense_like(tensor, "meta"))

    def take_extras(self) -> None:
        self.extras = self.host.reading.extras()
        self.subject.call.check(self.device, self.extras)
        self.extra_values = {name: tensor.clone() for name, tensor in self.extras.items()}
        self.declare_inputs(self.extras)
        self.fill_inputs(0)

    def prepare(self) -> None:
        self.declare_inputs(self.subject.call.tensors)
        with self.keeping_constants():
            with _traces.refusing_moves(self.subject.inventory):
                self.host.study(self.warm_up, self.run_again)
            self.subject.call.check_withheld(self.host.has_read)
            self.take_extras()
            with _traces.pointing(self.extras, self.inputs):
                self.rehearse(self.run_as_captured)
            self.check_inputs_unchanged()
            reached = paths_of(self.host.reading.objects)
            _edits.check_private(self.shape["edits"], self.subject.call.arguments, reached)
            self.outputs = {
                name: self.declare(name, "output", dense_like(self.results.pop(name), "meta"))
                for name in list(self.results)
            }
            if self.ranks.get("has_buffers"):
                self.broadcast_buffers()

    def record(self) -> None:
        self.prepare()
        with _traces.pointing(self.extras, self.inputs):
            self.give_gradients()
            pool = self.capture(GRAPH, self.run_reducing)
            self.host.undo()
            if self.ranks.get("has_buffers"):
                self.capture(BUFFERS, self.broadcast_buffers)
        self.host.check_unchanged()
        _capture.drop_caches()
        # The plain step has memory of its own, unless it has kept something from the capture.
        if not _capture.live_blocks(pool):
            self.subject.residence.release_scratch()
        with _traces.pointing(self.extras, self.inputs):
            self.finish(self.note | self.shape, self.make_inputs, self.run_plain)


def _record(request: Request, subject: Subject, displaced: dict[str, torch.Tensor]) -> None:
    with _session.recording_of(request) as recording:
        if recording:
            recorder = _Recorder(request, subject, recording, displaced)
            with (
                _traces.leaving_none([slot.tensor for slot in subject.inventory.parameters()]),
                recorder.aside(),
                recorder.host.undoing(),
                _verify.verifying_updates(recording, subject.inventory),
            ):
                recorder.record()


def record(request: Request, subject: Subject) -> None:
    """Whatever happens, the state, the random numbers and Python's objects end as they began."""
    subject.residence.release_scratch()
    displaced: dict[str, torch.Tensor] = {}
    try:
        with _traces.values_that_train(subject.inventory):
            _record(request, subject, displaced)
    finally:
        for name, values in displaced.items():
            subject.residence.gradient(name).copy_(values)
        _capture.drop_caches()
