"""Takes a recording through the library: its tensors, constants, graphs and verification."""

import contextlib
import ctypes
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, Generic

import torch

from megaaot._errors import MachineError, UsageError
from megaaot._native.handles import Request, address_map
from megaaot._native.library import Call, CallFunction, CTensor, Layout, c_tensors, library
from megaaot.torch import _compat, _tensors
from megaaot.torch._engine import assumptions
from megaaot.torch._engine.draws import quietly
from megaaot.torch._engine.note import NAME, N
from megaaot.torch._engine.recording import capture, progress, undo, waits
from megaaot.torch._engine.recording.counters import Counter, Counters
from megaaot.torch._engine.recording.host import Host

_WORD_BYTES = 8


@contextlib.contextmanager
def recording_of(request: Request) -> Iterator[ctypes.c_void_p]:
    """Begins a recording, which is null if another process has stored the bundle meanwhile."""
    recording = ctypes.c_void_p()
    with progress.showing(request.name):
        with request.reading():
            library().megaaot_record_begin(request.pointer, request.arena.pointer, recording)
        try:
            if recording:
                # Each read of the rank's place is watched, and puts that in the key.
                library().megaaot_record_for_any_rank(recording)
            yield recording
        finally:
            library().megaaot_record_free(recording)


class Recorder(Generic[N]):
    """Steps and blocks add the calls that are made, and fill in the rest of the note."""

    def __init__(
        self,
        request: Request,
        recording: ctypes.c_void_p,
        device: torch.device,
        host: Host,
        note: N,
    ) -> None:
        self.note = note
        self.request, self.recording, self.device, self.host = request, recording, device, host
        self._has_withheld = False  # whether the warm-up kept a tensor that may not be stored
        self.generator = torch.cuda.default_generators[device.index]
        self.failure: BaseException | None = None

    @contextlib.contextmanager
    def aside(self, parameters: list[torch.Tensor]) -> Iterator[None]:
        """Goes around the whole recording, to keep it from the trainer: it gets its own stream and
        random numbers, and what it does to gradients and on the host is undone."""
        torch.cuda.synchronize()
        with (
            undo.leaving_no_trace(parameters),
            capture.own_generators([self.generator]),
            _compat.without_inductor_graphs(),
            torch.cuda.stream(torch.cuda.Stream()),
        ):
            try:
                yield
            finally:
                self.host.undo()

    def place(self, name: str, role: str, tensor: torch.Tensor) -> Layout:
        """Adds a tensor to the bundle. The library finds room for one on the meta device."""
        layout = _tensors.layout_of(name, role, tensor)
        return self.add_tensor(layout._replace(address=layout.address if tensor.numel() else 0))

    def add_tensor(self, layout: Layout) -> Layout:
        described = c_tensors([layout])
        library().megaaot_record_tensor(self.recording, described, ctypes.sizeof(CTensor))
        placed: Layout = described[0].layout()
        return placed

    @contextlib.contextmanager
    def keeping_constants(self) -> Iterator[None]:
        """What a warm-up makes and keeps, such as a compiler's table, becomes a constant if it is
        shown to depend on neither weights nor data. Afterwards the key is fixed."""
        progress.enter(progress.Stage.WARM_UP)
        pool = capture.new_pool("megaaot_constant_alloc")
        with capture.allocating_from(pool, self.device):
            yield
        self.host.drop_samples()
        self.host.undo()
        capture.drop_caches()
        pure, others = self.host.origins.settle()
        self._has_withheld = others > 0
        for address, size in sorted(pure):
            library().megaaot_record_constant(self.recording, address, size)
        stored = assumptions.joined(self.host.reading.list_text, self.note.assumptions)
        with self.request.reading():
            library().megaaot_record_reads(self.recording, stored.encode())

    def rehearse(self, call: Callable[[], None]) -> None:
        """Makes the call as it will be captured, and refuses what a capture can't do."""
        with self.host.refusing_draws():
            try:
                with waits.refusing_waits():
                    call()
            except waits.WaitError:
                if not self.host.start_filled():
                    raise
                with waits.refusing_waits():
                    call()

    def pause(self, what: str) -> None:
        """While capturing, marks that the host has work of its own to do here, at each launch."""
        stream = torch.cuda.current_stream().cuda_stream
        library().megaaot_mark_pause(self.recording, what.encode(), stream)

    def add_graph(
        self,
        name: str,
        run: Callable[[], object],
        pool: Any,
        scratch: Any,
        others: Sequence[torch.Generator] = (),
    ) -> list[Counter]:
        """Captures `run`. The graph's memory comes from `pool`, which serves for one capture, and
        its seeds' from `scratch`, which may be the same. Returns the counters, all in scratch, of
        the default generator and of the `others` that it may draw from."""
        progress.enter(progress.Stage.CAPTURE)
        self.note.graphs.append(name)
        generators = [self.generator, *others]
        with capture.own_generators(generators):
            counters = Counters(generators)
            graph = capture.capture(run, pool, scratch, counters)
            self.note.restoring += [name] if counters.is_restored else []
            try:
                library().megaaot_record_graph(
                    self.recording, name.encode(), graph.raw_cuda_graph()
                )
                if self.has_marks():
                    capture.remove_nodes(graph)
                found = [self._in_scratch(counter) for counter in counters.find(graph)]
                if found[0].increment:
                    library().megaaot_record_random(self.recording, *found[0])
                return found
            finally:
                torch.cuda.synchronize()
                graph.reset()

    def has_marks(self) -> bool:
        """Whether the graph that was just captured has marks in place of collectives that fill its
        tensors. It can't run like that, since it might index by what they held before."""
        return False

    def _in_scratch(self, counter: Counter) -> Counter:
        """From 2.12 PyTorch keeps a seed and an offset outside the arena, where a later process has
        nothing. The graph is then redirected to new ones. A counter with no addresses gets new
        ones too."""

        def place(address: int) -> int:
            if address in address_map().arenas:
                return address
            new: int | None = library().megaaot_scratch_alloc(_WORD_BYTES, 0, None)
            if not new:
                raise MachineError(library().megaaot_last_error().decode(errors="replace"))
            if address:
                library().megaaot_record_redirect(self.recording, address, new)
            return new

        return Counter(place(counter.seed), place(counter.offset), counter.increment)

    def _callback(self, method: Callable[[Any], None]) -> Any:
        # A signal's handler runs as a function is entered, before any `try` in it, and ctypes would
        # drop what it raises. A generator is entered inside its `try`.
        def serve() -> Generator[int, Any, None]:
            try:
                while True:
                    method((yield 0).contents)
            except GeneratorExit:
                raise
            except BaseException as error:
                self.failure = error
            while True:
                yield 1

        server = serve()
        next(server)
        send = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(Call))(server.send)
        return ctypes.cast(send, CallFunction)

    def finish(self, make_inputs: Callable[[Any], None], run_plain: Callable[[Any], None]) -> None:
        """Has the library verify the graphs against the plain calls, and store the bundle."""

        def begin_trial(call: Any) -> None:
            if call.is_first:
                quietly(self.generator).manual_seed(call.seed)
            make_inputs(call)

        progress.enter(progress.Stage.VERIFY)
        self.note.effects, self.note.changes_key = self.host.effects, self.host.changes_key
        library().megaaot_record_note(self.recording, NAME.encode(), self.note.to_json().encode())
        callbacks = self._callback(begin_trial), self._callback(run_plain)
        try:
            library().megaaot_record_finish(self.recording, *callbacks, None)
        except UsageError as error:
            if not self._has_withheld:
                raise
            raise UsageError(
                f"{error}. An earlier call made a tensor that may depend on weights or data, and "
                "kept it out of sight. Such a tensor is never stored; if the graph needs it, make "
                "it beforehand and put it in the state"
            ) from None
        finally:
            if self.failure is not None:
                raise self.failure from self.failure.__cause__
