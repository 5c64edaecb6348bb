"""Recording a step: warm it up, capture it, and let the library verify and store it."""

import contextlib
import ctypes
import functools
import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from megaaot._errors import UsageError
from megaaot._native.handles import Request
from megaaot._native.library import library
from megaaot.torch import _compat, _tensors
from megaaot.torch._calls import edits, trees, wrappers
from megaaot.torch._calls.call import Call
from megaaot.torch._distributed.data_parallel import DataParallel
from megaaot.torch._distributed.peers import Peers
from megaaot.torch._distributed.recording.collectives import Collectives
from megaaot.torch._distributed.recording.joint import JointRecorder
from megaaot.torch._distributed.recording.recorder import RankRecorder
from megaaot.torch._engine.assumptions import Answers
from megaaot.torch._engine.recording import aliases, capture, undo
from megaaot.torch._engine.recording.assumer import Assumer
from megaaot.torch._engine.recording.batches import Variation
from megaaot.torch._engine.recording.crossings import Crossings, copy_on_host
from megaaot.torch._engine.recording.draws import DrawRecorder
from megaaot.torch._engine.recording.held_graphs import apart_from_held_graphs
from megaaot.torch._engine.recording.host import Host
from megaaot.torch._engine.recording.recorder import Recorder, recording_of
from megaaot.torch._key.reading import Roots
from megaaot.torch._key.tracing.conclude import held_by
from megaaot.torch._optim.recording import verify
from megaaot.torch._optim.recording.recorder import Attempt, UpdateRecorder, record_somehow
from megaaot.torch._state import gradients
from megaaot.torch._state.arena import StateArena
from megaaot.torch._state.recording import EarlyWrites, give, probing, refusing_moves, stand_ins
from megaaot.torch._step import autocast
from megaaot.torch._step.launcher import BUFFERS, GRAPH, StepNote
from megaaot.torch._tensors import Tensors, dense_like

OUTPUT = "output"
_LAST_ROUND = 2


@dataclass
class StepCall:
    """The call that is to be recorded."""

    function: Callable[..., Any]
    call: Call
    held: gradients.Names | None  # which parameters have a gradient, if the key says
    parallel: DataParallel | None
    peers: Peers
    state: StateArena
    roots: Roots
    answers: Answers
    check: Callable[[], None] | None  # the user's own, which may refuse the recording


class _StepRecorder(Recorder[StepNote]):
    def __init__(
        self,
        request: Request,
        step: StepCall,
        recording: ctypes.c_void_p,
        displaced: Tensors,
        attempt: Attempt,
    ) -> None:
        self.crossings = Crossings(step.answers, may_assume=step.parallel is None)
        host = Host("the step", step.roots, self.crossings)
        super().__init__(request, recording, step.state.device, host, StepNote())
        self.step, self.inventory = step, step.roots.inventory
        self.parameters = self.inventory.trainable()
        self.on_gpu = {name: t for name, t in step.call.tensors.items() if _tensors.on_gpu(t)}
        self.uploads: Tensors = {}  # what the step was seen to upload, which is an input too
        # The GPU tensors that it reads outside its state, which are known after the warm-up.
        self.extras: Tensors = {}
        self.variations = [Variation()] * (_LAST_ROUND + 1)  # of the batch, for each round
        self.extra_values: Tensors = {}
        self.inputs: Tensors = {}
        self.outputs: Tensors = {}
        self.results: Tensors = {}  # of the rehearsal
        self.returned: set[str] = set()  # the names of those that the function returns
        # The tree of the last call's result, and its edits.
        self.shape: tuple[trees.Tree, edits.Edits] = None, {}
        self.stand_ins = stand_ins(self.parameters)
        self.kept: Tensors = {}  # the gradients in the arena
        self.found = {
            n: p.grad is not None and gradients.addresses(p.grad)
            for n, p in self.parameters.items()
        }
        self.displaced = displaced  # what has to be put back in them
        self.draws = DrawRecorder(self, step.state)
        self.updates = UpdateRecorder(
            attempt, self.inventory.names, self.parameters, recording, self.draws.pause, self.device
        )
        self.ranks = step.parallel and RankRecorder(step.parallel, self.parameters, recording)
        marks = Collectives(recording, step.peers, host.among_ranks, self.crossings.counts_read)
        self.joint = JointRecorder(self.inventory, marks)
        self.among_ranks = self.ranks or self.joint

    def declare(self, name: str, role: str, tensor: torch.Tensor) -> torch.Tensor:
        return _tensors.view_of(self.place(name, role, tensor), self.device, self.step.state)

    def keep_gradients(self) -> None:
        """Gives the gradients their memory in the arena. Verification starts from what that holds,
        so zeros and overflows are replaced by noise until the recording ends."""
        if self.kept:
            return
        library().megaaot_record_gradients(self.recording)
        for name in self.parameters:
            self.kept[name] = self.step.state.gradient(name)
            is_held = self.found[name] == gradients.addresses(self.kept[name])
            for leaf, view in wrappers.leaves(f"{name}.grad", self.kept[name]):
                is_wide = (view.is_floating_point() or view.is_complex()) and view.itemsize > 1
                if is_held and (not is_wide or 0 < torch.linalg.vector_norm(view) < torch.inf):
                    continue
                if is_held:
                    self.displaced[leaf] = view.to("cpu", copy=True)
                if is_wide:
                    view.normal_(std=1e-3)
                else:
                    view.fill_(1)
        library().megaaot_record_gradients(self.recording)

    def give_gradients(self) -> None:
        give(self.parameters, {name: self.kept[name] for name in self.note.use.takes})

    def drop_gradients(self) -> None:
        give(self.parameters, {})

    def fill_inputs(self, round_: int) -> None:
        tensors, extras = self.on_gpu, self.extra_values | self.uploads
        has_batch = any(tensor.numel() > 1 for tensor in tensors.values())
        vary = self.variations[round_].apply
        values = vary(tensors, round_) | (extras if has_batch else vary(extras, round_))
        with torch.no_grad():
            for name, value in values.items():
                self.inputs[name].copy_(value)
        self.updates.fill_table(round_)

    def run(self, is_plain: bool = False, given: edits.Containers | None = None) -> Any:
        """Calls the function on the inputs. The containers that it gets are added to `given`."""
        # First, or the copies could be taken for objects that outlive the call.
        self.host.reset(is_plain)
        self.crossings.arguments = self.copies_on_host()
        arguments = self.step.call.copies(self.inputs | self.crossings.arguments)
        if given is not None:
            given |= edits.containers(arguments)
        args, kwargs = self.step.call.split(arguments)
        with (
            edits.refusing_attribute_writes(self.host.who, arguments),
            self.updates.call(),
            self.among_ranks.call(is_plain),
            autocast.own_casts(),
            self.draws.call(),
        ):
            return self.host.run(functools.partial(self.step.function, *args, **kwargs))

    def copies_on_host(self) -> Tensors:
        tensors = self.step.call.tensors
        return {name: copy_on_host(t) for name, t in tensors.items() if name not in self.on_gpu}

    def run_again(self) -> None:
        self.give_gradients()
        self.run()
        self.drop_gradients()

    def check_inputs_unchanged(self) -> None:
        for name, value in (self.on_gpu | self.extra_values).items():
            is_exchanged = _tensors.storage_of(self.inputs[name]) in self.joint.marks.written
            if is_exchanged or not _tensors.same_values(self.inputs[name], value):
                cure = "add it to `state`" if name in self.extras else "clone it in the step first"
                raise UsageError(f"the step changes {name}, of which it gets only a copy; {cure}")

    def check_trainable_unchanged(self) -> None:
        for name in sorted(self.inventory.trainable().keys() ^ self.parameters.keys()):
            raise UsageError(
                f"the step leaves {name}.requires_grad changed, which a graph can't do; set that "
                "between steps, or set it back inside"
            )

    def find_applied(self) -> gradients.Names:
        """Runs the step, and returns the parameters of the optimizers that it calls."""
        with self.updates.noting_stepped() as stepped, self.among_ranks.following():
            self.run()
        return frozenset(name for name, one in self.parameters.items() if id(one) in stepped)

    def warm_up(self) -> None:
        """Two calls show what the step does with gradients. A third has those that it will find.

        The first compiles and initialises, and so may the third.
        """
        self.fill_inputs(0)
        give(self.parameters, self.stand_ins)
        self.run()
        self.check_inputs_unchanged()
        self.check_trainable_unchanged()
        give(self.parameters, self.stand_ins)
        with probing(self.parameters) as probe:
            self.run()
        self.drop_gradients()
        held = self.step.held
        needs = probe.needs(self.parameters) if held is None else held
        self.note.use = gradients.Use(needs, probe.takes(needs))
        if self.note.use.takes:
            self.keep_gradients()
        self.give_gradients()
        applied = self.find_applied()
        self.updates.settle()
        left = {name: self.parameters[name] for name in gradients.held(self.parameters)}
        self.note.use = probe.use(needs, left, applied)
        self.drop_gradients()
        if self.note.use.leaves:
            self.keep_gradients()
        self.note.makes_gradients = bool(probe.produced)
        if self.ranks:
            self.note.ranks = self.ranks.describe(probe, self.note.use.leaves - applied)

    def run_as_captured(self) -> None:
        slots = [one for one in self.inventory.members() if not one.tensor.is_inference()]
        versions = [(one, _compat.version_of(one.tensor)) for one in slots]
        self.give_gradients()
        self.results = self.run_reducing()
        self.drop_gradients()
        self.note.written = frozenset(
            one.name for one, old in versions if _compat.version_of(one.tensor) != old
        )

    def run_whole(self, is_plain: bool = False) -> Tensors:
        """All that the graph does. An output may be part of the state or of an input, so each is
        copied to a place of its own."""
        given: edits.Containers = {}
        result = self.run(is_plain, given)
        self.updates.check_result(result)
        tensors = self.host.assigned()
        assigned = set(tensors)
        trees.flatten(result, OUTPUT, tensors)
        self.returned = tensors.keys() - assigned
        known = self.step.call.known(self.host.reached())
        self.shape = trees.encode(result, OUTPUT, known), edits.find(given, tensors, known)
        for name, tensor in tensors.items():
            if tensor.device != self.device:
                raise UsageError(f"the step returns {name} on {tensor.device}; leave it on the GPU")
        with torch.no_grad():
            for name, tensor in tensors.items():
                if name in self.outputs and tensor.shape == self.outputs[name].shape:
                    self.outputs[name].copy_(tensor)
            for name in sorted(self.note.use.leaves):
                made, kept = self.parameters[name].grad, self.kept[name]
                if made is not None and gradients.addresses(made) != gradients.addresses(kept):
                    gradients.copy(name, kept, made)
        if not is_plain:
            self.note.lent = [
                _tensors.layout_of(name, "gradient", made)._replace(bytes=_tensors.span(made))
                for name in sorted(self.note.use.lends)
                if (made := self.parameters[name].grad) is not None
            ]
        return {name: tensor.detach() for name, tensor in tensors.items()}

    def run_reducing(self) -> Tensors:
        """The whole step with its buckets. Verification runs it without, to show a fault there."""
        with self.among_ranks.reducing():
            return self.run_whole()

    def capture(self, name: str, run: Callable[[], object]) -> Any:
        """Captures `run`, and returns the pool that the graph's memory came from."""
        pool = capture.new_pool("megaaot_scratch_alloc")
        try:
            if name == GRAPH:
                self.note.draws = self.draws.add_graph(name, run, pool)
            else:
                self.add_graph(name, run, pool, pool)
        finally:
            self.drop_gradients()
        return pool

    def make_inputs(self, call: Any) -> None:
        self.fill_inputs(call.round)
        self.draws.fill_inputs(call)

    def run_plain(self, call: Any) -> None:
        # On one rank a broadcast changes nothing.
        if call.graph == BUFFERS.encode():
            return
        recorded = self.shape
        self.give_gradients()
        # A step that is said to ignore the gradients that it finds is given some.
        for name in (
            self.parameters.keys() - self.note.use.takes if self.note.use.needs is None else ()
        ):
            self.parameters[name].grad = self.stand_ins[name].detach()
        self.run_whole(is_plain=True)
        self.drop_gradients()
        if call.round == _LAST_ROUND:
            capture.drop_caches()
        if json.dumps(self.shape) != json.dumps(recorded):
            raise UsageError(
                f"the step returned {recorded} and then {self.shape}, and only tensors can differ "
                "between calls; return a tensor"
            )

    def declare_inputs(self, tensors: Tensors) -> None:
        for name, tensor in tensors.items():
            self.inputs[name] = self.declare(name, "input", dense_like(tensor, "meta"))

    def take_crossings(self) -> None:
        self.assumer = Assumer(self, self.crossings, self.declare)
        self.inputs |= self.assumer.inputs
        self.uploads = self.assumer.uploaded
        self.step.answers.adopt(self.note.assumptions)
        # A launch that stops at an assumption has used the scratch, and must change nothing.
        if (use := self.note.use).lends and self.note.assumptions:
            self.note.use = replace(use, leaves=use.leaves | use.lends, lends=frozenset())
            self.keep_gradients()

    def choose_variations(self) -> None:
        def attempt(round_: int, variation: Variation) -> None:
            self.variations[round_] = variation
            self.fill_inputs(round_)
            self.run_again()

        for round_ in range(1, _LAST_ROUND + 1):
            trial = functools.partial(attempt, round_)
            self.variations[round_] = self.assumer.choose_variation(self.inputs, trial)
        self.drop_gradients()
        self.fill_inputs(0)

    def take_extras(self) -> None:
        self.extras = self.host.reading.extras()
        self.step.call.check(self.device, self.extras)
        self.extra_values = {name: tensor.clone() for name, tensor in self.extras.items()}
        self.declare_inputs(self.extras)
        self.fill_inputs(0)

    def prepare(self) -> None:
        self.declare_inputs(self.on_gpu)
        with self.keeping_constants():
            with refusing_moves(self.inventory):
                self.host.study(self.warm_up, self.run_again)
            self.step.call.check_withheld(self.host.has_read)
            self.step.call.check_private(self.host.reading.objects, self.host.effects)
            self.take_crossings()
            self.updates.check_effects(self.host.changed_objects(), held_by)
            self.updates.use_table(self.declare)
            self.take_extras()
            self.draws.adopt(self.host.reading.objects)
            with undo.pointing(self.extras, self.inputs):
                self.choose_variations()
            # The other gradients reach the arena only as the step ends.
            taken = {name: self.kept[name] for name in self.note.use.takes}
            early = functools.partial(EarlyWrites, self.inventory, taken, self.joint.marks.written)
            with undo.pointing(self.extras, self.inputs), self.assumer.finding_early_writes(early):
                self.rehearse(self.run_as_captured)
            self.check_inputs_unchanged()
            edits.check_private(self.shape[1], self.step.call.arguments, self.host.reached())
            # What is returned is a copy. An input that the step keeps must stay the caller's own.
            kept = [name for name in self.results if name not in self.returned]
            self.note.shared = aliases.find({one: self.results[one] for one in kept}, self.inputs)
            self.outputs = {
                name: self.declare(name, "output", dense_like(self.results.pop(name), "meta"))
                for name in list(self.results)
            }
            if self.ranks and self.has_buffers():
                self.ranks.broadcast_buffers()

    def has_marks(self) -> bool:
        return self.joint.marks.has_marks

    def has_buffers(self) -> bool:
        return self.note.ranks is not None and self.note.ranks.has_buffers

    def record(self) -> None:
        self.prepare()
        with undo.pointing(self.extras, self.inputs):
            self.give_gradients()
            pool = self.capture(GRAPH, lambda: self.assumer.run_for_launches(self.run_reducing))
            self.note.is_joint = self.has_marks()
            self.note.draws_on_mesh = self.joint.draws_on_mesh
            self.note.scratch_bytes = sum(map(len, capture.addresses_of(pool)))
            self.assumer.add_undo()
            self.note.updates = self.updates.note()
            self.host.undo()
            if self.ranks and self.has_buffers():
                self.capture(BUFFERS, self.ranks.broadcast_buffers)
        self.host.check_unchanged()
        capture.drop_caches()
        # The plain step has memory of its own, unless it has kept something from the capture.
        if not capture.live_allocations(pool):
            self.step.state.release_scratch()
        # Only now, since it may call the function and so fill a cache that the key must find empty.
        if self.step.check:
            with contextlib.nullcontext() if self.ranks else self.joint.call(is_plain=True):
                self.step.check()
            self.host.undo()
        self.updates.check()
        self.note.result, self.note.edits = self.shape
        self.note.outputs = list(self.outputs)
        with undo.pointing(self.extras, self.inputs):
            self.finish(self.make_inputs, self.run_plain)


def _record(request: Request, step: StepCall, displaced: Tensors, attempt: Attempt) -> None:
    inventory = step.roots.inventory
    with recording_of(request) as recording:
        if recording:
            recorder = _StepRecorder(request, step, recording, displaced, attempt)
            with (
                recorder.aside([one.tensor for one in inventory.parameters()]),
                recorder.draws.aside(step.roots.state),
            ):
                recorder.record()


def _attempt(request: Request, step: StepCall, attempt: Attempt) -> None:
    step.state.release_scratch()
    displaced: Tensors = {}
    try:
        with (
            apart_from_held_graphs(step.roots.inventory.trainable()),
            verify.values_that_train(step.roots.inventory.optimizers),
        ):
            _record(request, step, displaced, attempt)
    finally:
        for name, values in displaced.items():
            step.state.view(name).copy_(values)
        capture.drop_caches()


def record(request: Request, step: StepCall) -> None:
    """Records the call, and stores its bundle."""
    record_somehow(step.roots.inventory.optimizers, functools.partial(_attempt, request, step))
