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
from megaaot.torch import _capture, _tensors, _traces
from megaaot.torch._key import Survey

NOTE = "torch"
_CONSTANTS = range(0x4800_0000_0000, 0x4C00_0000_0000)


@contextlib.contextmanager
def recording_of(request: Request) -> Iterator[ctypes.c_void_p]:
    """It is null if another process has stored the bundle meanwhile."""
    recording = ctypes.c_void_p()
    library().megaaot_record_begin(request.pointer, request.arena.pointer, recording)
    try:
        yield recording
    finally:
        library().megaaot_record_free(recording)


@contextlib.contextmanager
def refusing_host_effects(who: str, survey: Callable[[], Survey], cure: str) -> Iterator[None]:
    """For a call after the first, which may fill caches."""
    before, host_random = survey(), _traces.host_random_text()
    yield
    for name, state in _traces.host_random_text().items():
        if state != host_random.get(name, state):
            raise UsageError(
                f"{who} draws from {name}, and a graph would keep one draw for ever; "
                f"draw on the GPU, or outside {who} and pass the result as a tensor"
            )
    changed = before.differences(survey())
    if changed:
        raise UsageError(
            f"{who} changes {', '.join(changed[:4])} at every call, which a graph can't "
            f"do; keep that outside {who}, or in {cure}"
        )


class Session:
    def __init__(self, recording: ctypes.c_void_p, device: torch.device) -> None:
        self.recording, self.device = recording, device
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
        """What a warm-up makes and keeps, such as a table that is cached, becomes a constant."""
        pool = _capture.new_pool("megaaot_constant_alloc")
        with _capture.allocating_from(pool, self.device):
            yield
        _capture.drop_caches()
        # That may have been an earlier recording's warm-up, such as the layer before's.
        for address, size in _capture.live_blocks():
            if address in _CONSTANTS and size:
                library().megaaot_record_constant(self.recording, address, size)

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
        self, note: object, make_inputs: Callable[[Any], None], run_plain: Callable[[Any], None]
    ) -> None:
        library().megaaot_record_note(self.recording, NOTE.encode(), json.dumps(note).encode())
        callbacks = self._callback(make_inputs), self._callback(run_plain)
        try:
            library().megaaot_record_finish(self.recording, *callbacks, None)
        finally:
            if self.failure is not None:
                raise self.failure from self.failure.__cause__
