"""Launches a step's bundle, with all that has to be done on the host around it."""

from dataclasses import dataclass, field

import torch

from megaaot._errors import UsageError
from megaaot._native.handles import Bundle, Communicator
from megaaot._native.library import Layout, library
from megaaot.torch import _tensors
from megaaot.torch._calls import edits
from megaaot.torch._calls.call import Call
from megaaot.torch._calls.edits import Edits
from megaaot.torch._compat import ranks
from megaaot.torch._distributed.communicator import guard_saving
from megaaot.torch._distributed.data_parallel import DataParallel, RankNote
from megaaot.torch._distributed.peers import DeclinedError, Peers
from megaaot.torch._engine import host_work
from megaaot.torch._engine.assumptions import UnmetError, UnservedError
from megaaot.torch._engine.draws import DrawNote, Draws
from megaaot.torch._engine.launcher import Launcher
from megaaot.torch._engine.note import Note
from megaaot.torch._key.reading import Reading
from megaaot.torch._optim import plan
from megaaot.torch._optim.optimizers import Optimizers
from megaaot.torch._state.arena import StateArena
from megaaot.torch._state.gradients import Keeper, Use
from megaaot.torch._state.inventory import Inventory
from megaaot.torch._state.lent import Lent
from megaaot.torch._step.updates import ReadAgain, Updater

GRAPH, BUFFERS = "step", "buffers"


@dataclass
class StepNote(Note):
    outputs: list[str] = field(default_factory=list)  # in the result, the effects and the edits
    edits: Edits = field(default_factory=dict)
    written: frozenset[str] = frozenset()  # the state's tensors that it changes in place
    use: Use = field(default_factory=Use)
    lent: list[Layout] = field(default_factory=list)  # where those of `use.lends` are
    makes_gradients: bool = False
    updates: plan.Updates = field(default_factory=plan.Updates)
    ranks: RankNote | None = None  # for a data-parallel step
    is_joint: bool = False  # whether it has collectives of its own
    draws_on_mesh: bool = False  # whether DTensors draw random numbers in it
    scratch_bytes: int = 0
    draws: DrawNote | None = None  # for one with random numbers beyond the default generator's


class StepLauncher(Launcher[StepNote]):
    def __init__(
        self,
        bundle: Bundle,
        reading: Reading,
        call: Call,
        state: StateArena,
        parallel: DataParallel | None,
        peers: Peers,
        read_again: ReadAgain,
    ) -> None:
        super().__init__(bundle, StepNote, reading.list_text, state.order)
        self._state, self._parallel, self._peers = state, parallel, peers
        self._communicator: Communicator | None = None  # of a joint one, once it is enrolled
        self._updates = Updater(self.note.updates, bundle, self.view, state.device, read_again)
        given = [name for name, tensor in call.tensors.items() if _tensors.on_gpu(tensor)]
        uploads = [name for kind, name, _ in self.note.host_work if kind == "upload"]
        self._uploads = {name: self.view(bundle.tensor(name)) for name in uploads}
        inputs = map(bundle.tensor, [*given, *reading.extras()])
        self._inputs = [(one.name, one.name.encode(), self.view(one), one.bytes) for one in inputs]
        self.outputs = {name: self.view(bundle.tensor(name)) for name in self.note.outputs}
        self._copied = self.outputs.keys() - {alias.name for alias in self.note.shared}
        self._draws = self.note.draws and Draws(self.note.draws, bundle, self.device, self.view)
        # The gradients that a launch is sure to replace without reading them.
        use = self.note.use
        replaced = (use.clears | use.leaves | use.lends) - use.takes
        self._replaces = frozenset() if self.note.assumptions else replaced
        self.edit = edits.editor(self.note.edits) if self.note.edits else None

    def attach(self, inventory: Inventory) -> None:
        """Finds the state's tensors by name. It is done again whenever one has been replaced."""
        note, parameters, state = self.note, inventory.trainable(), self._state
        self._written = [one.tensor for one in inventory.members() if one.name in note.written]
        self._updates.attach(inventory)
        for module in inventory.managed.modules if note.is_joint else ():
            guard_saving(module)
        used = note.use.takes | note.use.leaves | note.use.clears | note.use.lends
        if not used <= parameters.keys():
            return  # it is another key's, and is attached again if that comes back
        if note.ranks:
            self._averaged, self._unaveraged = (
                frozenset(id(parameters[name]) for name in names & parameters.keys())
                for names in (note.ranks.averaged, note.ranks.unaveraged)
            )
        with torch.inference_mode(False):
            shown, may_stop = state.shown_gradients, bool(note.assumptions) or note.is_joint
            pauses = bool(note.updates.pauses)
            self._gradients = Keeper(
                note.use, parameters, shown, state.gradient, state.zero_gradients, may_stop, pauses
            )
            self._lenders = [parameters[one.name] for one in note.lent]
            self._lent = Lent(parameters, {one.name: self.view(one) for one in note.lent})

    def copy_of(self, output: str) -> torch.Tensor:
        return self.outputs[output].clone()

    def __call__(self, call: Call, reading: Reading, optimizers: Optimizers) -> _tensors.Tensors:
        """Launches the step, and returns its outputs by name, for `conclude` and `edit`. Raises
        UnmetError if an assumption doesn't hold, or DeclinedError, with nothing changed."""
        state = self._state
        if self._parallel:
            self._parallel.check()
        if self.note.is_joint:
            self._enroll()
        if self.note.draws_on_mesh and not ranks.has_drawn_on_mesh():
            self.check(call, reading, optimizers)
            self._peers.begin_drawing_on_mesh()
        tensors, shared = call.tensors | reading.extras(), self.note.shared
        # Views of inputs are made before the launch, so that a refusal leaves the state as it was.
        made = {a.name: a.view(tensors[a.base]) for a in shared if not a.is_of_output}
        generators = host_work.generators_of(self.note.drawn_from, reading.objects)
        if state.lent is not self._lent or not self._lent.is_as_left(self._lenders):
            state.recall_gradients(self._replaces)
        is_answering = False
        try:
            with host_work.rewinding(generators):
                stream = self._fill(tensors, reading, optimizers)
                advance = self._draws and self._draws.write(reading.objects, stream)
                self._meet_ranks(stream)
                self._gradients.before()
                at_pause = self._updates.pausing(reading)
                is_answering = True
                self.launch(GRAPH, stream, None, advance.before(at_pause) if advance else at_pause)
        except (UnmetError, DeclinedError):
            self._gradients.undo()
            raise
        except Exception as error:
            if self.note.is_joint and not (is_answering or isinstance(error, UnservedError)):
                self._peers.fail(error)
            raise
        if advance:
            advance.finish()
        self._gradients.after()
        if self._lenders:
            self._lent.lend(self._lenders)
            state.lent = self._lent
        self._updates.conclude()
        # Autograd and users' caches tell by this that a tensor has been changed in place.
        torch.autograd.graph.increment_version(self._written)
        torch.clear_autocast_cache()
        state.expected_effects.clear()
        state.expected_gradients = frozenset()
        made |= {name: self.copy_of(name) for name in self._copied}
        return made | {a.name: a.view(made[a.base]) for a in shared if a.is_of_output}

    def check(self, call: Call, reading: Reading, optimizers: Optimizers) -> None:
        """Raises UnmetError if a launch would, and changes nothing."""
        if self.note.is_joint:
            self._enroll()
        if self.note.assumptions or self.note.is_joint:
            self._state.recall_gradients()
            generators = host_work.generators_of(self.note.drawn_from, reading.objects)
            with host_work.rewinding(generators, always=True):
                stream = self._fill(call.tensors | reading.extras(), reading, optimizers)
                if self._draws:
                    self._draws.write(reading.objects, stream)
                self.check_assumptions(GRAPH, stream)

    def _enroll(self) -> None:
        """Also raises the cause if a peer is lost. PyTorch would only report a failed assert."""
        self._communicator = self._communicator or self._peers.enroll(self.bundle)
        self._communicator.check()

    def _fill(self, tensors: _tensors.Tensors, reading: Reading, optimizers: Optimizers) -> int:
        """Does the host's work, and gives the graph all that it reads. Returns the stream."""
        uploads = host_work.run(self.note.host_work, reading.objects, tensors)
        stream = self.order.take_turn("a step")
        if self._state.is_scratch_released:
            # What the trainer used the memory for meanwhile is still in PyTorch's cache.
            torch.cuda.empty_cache()
        self._write_inputs(tensors, stream)
        for name, (source, waits) in uploads.items():
            view, write = self._uploads[name], library().megaaot_write_tensor
            write(self.bundle.pointer, name.encode(), view.data_ptr(), view.nbytes, stream)
            # CUDA has read any other memory than pinned by the time that the copy returns.
            view.copy_(source, non_blocking=not (waits and source.is_pinned()))
        self._state.is_scratch_released = False
        optimizers.send_rates()
        self._updates.send_numbers(stream)
        return stream

    def _write_inputs(self, tensors: _tensors.Tensors, stream: int) -> None:
        """The library must be told of every input, even of one that PyTorch has to copy."""
        write, handle = library().megaaot_write_tensor, self.bundle.pointer
        for name, encoded, view, size in self._inputs:
            source = tensors[name]
            _tensors.check_memory(name, source)
            is_alike = source.stride() == view.stride() and _tensors.is_as_stored(source)
            write(handle, encoded, (source if is_alike else view).data_ptr(), size, stream)
            if not is_alike:
                view.copy_(source)

    def _meet_ranks(self, stream: int) -> None:
        note, parallel = self.note, self._parallel
        if note.makes_gradients:
            self._state.has_local_gradients = not parallel and bool(note.use.after(frozenset()))
        if not parallel or not note.ranks:
            return
        only_applies = bool(note.use.takes) and not note.makes_gradients
        if only_applies and self._state.has_local_gradients:
            raise UsageError(
                "these gradients come from a step that isn't data-parallel, so each rank would "
                "apply its own; make that step with data_parallel=True too"
            )
        if parallel.before_launch(note.ranks, self._averaged, self._unaveraged, only_applies):
            self.launch(BUFFERS, stream)
