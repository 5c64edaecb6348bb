"""The library's side of a recording, for steps and blocks alike."""

import contextlib
import ctypes
import json
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch

from megaaot._errors import UsageError
from megaaot._handles import Request
from megaaot._library import Call, CallFunction, CTensor, Layout, c_tensors, library
from megaaot.torch import _capture, _effects, _tensors, _traces
from megaaot.torch._host import Host


@contextlib.contextmanager
def recording_of(request: Request) -> Iterator[ctypes.c_void_p]:
    """It is null if another process has stored the bundle meanwhile."""
    recording = ctypes.c_void_p()
    with request.reading():
        library().megaaot_record_begin(request.pointer, request.arena.pointer, recording)
    try:
        yield recording
    finally:
        library().megaaot_record_free(recording)


class Session:
    def __init__(
        self, request: Request, recording: ctypes.c_void_p, device: torch.device, host: Host
    ) -> None:
        self.request, self.recording, self.device, self.host = request, recording, device, host
        self._has_withheld = False  # whether the warm-up kept a tensor that may not be stored
        self.generator = torch.cuda.default_generators[device.index]
        self.failure: BaseException | None = None

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """On a stream and with random numbers that the trainer doesn't use."""
        torch.cuda.synchronize()
        with (
            _capture.own_generator(self.generator),
            _capture.without_inductor_graphs(),
            torch.cuda.stream(torch.cuda.Stream()),
        ):
            yield

    def place(self, name: str, role: str, tensor: torch.Tensor) -> Layout:
        """The library finds room for a tensor that is on the meta device."""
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
        pool = _capture.new_pool("megaaot_constant_alloc")
        with _capture.allocating_from(pool, self.device):
            yield
        self.host.drop_samples()
        self.host.undo()
        _capture.drop_caches()
        pure, others = self.host.origins.settle()
        self._has_withheld = others > 0
        for address, size in sorted(pure):
            library().megaaot_record_constant(self.recording, address, size)
        with self.request.reading():
            library().megaaot_record_reads(self.recording, self.host.reading.list_text.encode())

    def rehearse(self, call: Callable[[], None]) -> None:
        """A call as it will be captured, in which what a capture can't do is an error."""
        with _traces.refusing_host_draws(self.host.who, self.host.origins.host_draw):
            try:
                with _capture.refusing_waits():
                    call()
            except _capture.WaitError:
                if not self.host.start_filled():
                    raise
                with _capture.refusing_waits():
                    call()

    def add_graph(self, name: str, run: Callable[[], object], pool: Any, scratch: Any) -> None:
        """The graph's memory comes from `pool`, which serves for one capture, and its seed's from
        `scratch`, which may be the same."""
        with _capture.own_generator(self.generator):
            graph = _capture.capture(run, pool, scratch, self.generator)
            try:
                library().megaaot_record_graph(
                    self.recording, name.encode(), graph.raw_cuda_graph()
                )
                counter = _capture.find_random(graph, self.generator)
                if counter:
                    library().megaaot_record_random(self.recording, *counter)
            finally:
                torch.cuda.synchronize()
                graph.reset()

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

    def finish(
        self,
        note: dict[str, Any],
        make_inputs: Callable[[Any], None],
        run_plain: Callable[[Any], None],
    ) -> None:
        text = json.dumps(note | self.host.note())
        library().megaaot_record_note(self.recording, _effects.NOTE.encode(), text.encode())
        callbacks = self._callback(make_inputs), self._callback(run_plain)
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
