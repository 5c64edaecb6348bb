"""Recording a step: warm it up, capture it, and let the library verify and store it."""

import contextlib
import ctypes
import json
import random
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from megaaot._errors import UsageError
from megaaot._handles import Request
from megaaot._library import CallFunction, CTensor, c_tensors, library
from megaaot.torch import _capture, _tensors, _trees
from megaaot.torch._call import Call, dense_like, vary
from megaaot.torch._key import Survey
from megaaot.torch._state import Inventory, Residence

GRAPH, OUTPUT, NOTE = "step", "output", "torch"
_CONSTANTS = range(0x4800_0000_0000, 0x5000_0000_0000)


@dataclass
class Subject:
    function: Callable[..., Any]
    call: Call
    inventory: Inventory
    residence: Residence
    survey: Survey
    survey_again: Callable[[], Survey]


def _host_random() -> dict[str, Any]:
    states = {
        "Python's random": random.getstate(),
        "PyTorch's CPU generator": torch.get_rng_state(),
    }
    if "numpy" in sys.modules:
        states["NumPy's random"] = sys.modules["numpy"].random.get_state()
    return states


def _host_random_text() -> dict[str, str]:
    def text(state: Any) -> str:
        if isinstance(state, tuple):
            return repr([text(part) for part in state])
        return repr(state.tolist() if hasattr(state, "tolist") else state)

    return {name: text(state) for name, state in _host_random().items()}


@contextlib.contextmanager
def _leaving_no_trace(subject: Subject) -> Iterator[None]:
    """The library puts the state's values back. This does the same for all that is on the host."""
    python, pytorch, *numpy = _host_random().values()
    parameters = [slot.tensor for slot in subject.inventory.parameters()]
    gradients = [parameter.grad for parameter in parameters]
    subject.survey.watch.save()
    try:
        yield
    finally:
        subject.survey.watch.restore()
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        random.setstate(python)
        torch.set_rng_state(pytorch)
        for state in numpy:
            sys.modules["numpy"].random.set_state(state)


@contextlib.contextmanager
def _pointing(tensors: dict[str, torch.Tensor], at: dict[str, torch.Tensor]) -> Iterator[None]:
    """Tensors that the step reaches by itself are inputs too, so they lie in scratch meanwhile."""
    own = {name: tensor.data for name, tensor in tensors.items()}
    try:
        for name, tensor in tensors.items():
            tensor.data = at[name]
        yield
    finally:
        for name, tensor in tensors.items():
            tensor.data = own[name]


class _Recorder:
    def __init__(self, subject: Subject, recording: ctypes.c_void_p) -> None:
        self.subject, self.recording = subject, recording
        self.device = subject.residence.device
        self.generator = torch.cuda.default_generators[self.device.index]
        self.parameters = subject.inventory.parameters()
        self.extras = subject.survey.extras
        self.extra_values = {name: tensor.clone() for name, tensor in self.extras.items()}
        self.inputs: dict[str, torch.Tensor] = {}
        self.outputs: dict[str, torch.Tensor] = {}
        self.shape: Any = None
        self.leaves_gradients = False
        self.failure: BaseException | None = None

    def declare(self, name: str, role: str, tensor: torch.Tensor) -> torch.Tensor:
        """The library places a tensor that is on the meta device."""
        layout = _tensors.layout_of(name, role, tensor)
        described = c_tensors([layout._replace(address=layout.address if tensor.numel() else 0)])
        library().megaaot_record_tensor(self.recording, described, ctypes.sizeof(CTensor))
        return _tensors.view_of(described[0].layout(), self.device, self.subject.residence)

    def drop_gradients(self) -> None:
        for slot in self.parameters:
            slot.tensor.grad = None

    def fill_inputs(self, round_: int) -> None:
        with torch.no_grad():
            for name, value in (
                vary(self.subject.call.tensors, round_) | self.extra_values
            ).items():
                self.inputs[name].copy_(value)

    def run(self) -> Any:
        args, kwargs = self.subject.call.with_tensors(self.inputs)
        return self.subject.function(*args, **kwargs)

    def check_inputs_unchanged(self) -> None:
        for name, value in (self.subject.call.tensors | self.extra_values).items():
            held = self.inputs[name]
            if not bool(((held == value) | ((held != held) & (value != value))).all()):
                cure = "add it to `state`" if name in self.extras else "clone it in the step first"
                raise UsageError(f"the step changes {name}, of which it gets only a copy; {cure}")

    def warm_up(self) -> None:
        """The first call compiles and initialises. The second shows what every later call does."""
        optimizers = self.subject.inventory.optimizers.values()
        stepped: set[int] = set()

        def on_step(optimizer: Any, *_: Any) -> None:
            stepped.update(id(p) for group in optimizer.param_groups for p in group["params"])

        self.fill_inputs(0)
        self.drop_gradients()
        with contextlib.ExitStack() as hooks:
            for optimizer in optimizers:
                hooks.callback(optimizer.register_step_post_hook(on_step).remove)
            versions = [slot.tensor._version for slot in self.parameters]
            self.run()
        self.check_inputs_unchanged()
        left = [slot for slot in self.parameters if slot.tensor.grad is not None]
        self.leaves_gradients = bool(left)
        is_applied = [
            id(slot.tensor) in stepped or slot.tensor._version > version
            for slot, version in zip(self.parameters, versions, strict=True)
        ]
        # Gradients live in scratch, so nothing outside the step could ever use them.
        if left and not any(is_applied):
            raise UsageError(
                f"the step leaves a gradient in {left[0].name} without applying it, and gradients "
                "don't outlive a step; call the optimizer inside the step, and add it to `state`"
            )
        before, host_random = self.subject.survey_again(), _host_random_text()
        self.drop_gradients()
        with _capture.refusing_waits():
            self.run()
        self.drop_gradients()
        for name, state in _host_random_text().items():
            if state != host_random.get(name, state):
                raise UsageError(
                    f"the step draws from {name}, and a graph would keep one draw for ever; "
                    "draw on the GPU, or outside the step and pass the result as a tensor"
                )
        changed = before.differences(self.subject.survey_again())
        if changed:
            raise UsageError(
                f"the step changes {', '.join(changed[:4])} at every call, which a graph can't "
                "do; keep that outside the step, or in a tensor in `state`"
            )

    def run_to_copies(self) -> dict[str, torch.Tensor]:
        result = self.run()
        tensors: dict[str, torch.Tensor] = {}
        _trees.flatten(result, OUTPUT, tensors)
        self.shape = _trees.encode(result, OUTPUT)
        for name, tensor in tensors.items():
            if tensor.device != self.device:
                raise UsageError(f"the step returns {name} on {tensor.device}; leave it on the GPU")
        # An output may be part of the state or of an input, and has to have a place of its own.
        return {name: tensor.detach().clone() for name, tensor in tensors.items()}

    def capture(self) -> None:
        pool = _capture.new_pool("megaaot_scratch_alloc")
        graph, outputs = _capture.capture(self.run_to_copies, pool, self.generator)
        try:
            library().megaaot_record_graph(self.recording, GRAPH.encode(), graph.raw_cuda_graph())
            self.outputs = {
                name: self.declare(name, "output", out) for name, out in outputs.items()
            }
            counter = _capture.find_random(graph, self.generator)
            if counter:
                library().megaaot_record_random(self.recording, *counter)
        finally:
            outputs.clear()
            self.drop_gradients()
            torch.cuda.synchronize()
            graph.reset()

    def make_inputs(self, call: Any) -> None:
        if call.is_first:
            self.subject.survey.watch.restore()
            self.drop_gradients()
            self.generator.manual_seed(call.seed)
        self.fill_inputs(call.round)

    def run_plain(self, call: Any) -> None:
        recorded = self.shape
        for name, tensor in self.run_to_copies().items():
            if name in self.outputs and tensor.shape == self.outputs[name].shape:
                self.outputs[name].copy_(tensor)
        if json.dumps(self.shape) != json.dumps(recorded):
            raise UsageError(
                f"the step returned {recorded} and then {self.shape}, and only tensors can differ "
                "between calls; return a tensor"
            )

    def callback(self, method: Callable[[Any], None]) -> Any:
        def guarded(call: Any, _: object) -> int:
            try:
                method(call.contents)
            except BaseException as error:
                self.failure = error
            return int(self.failure is not None)

        return CallFunction(guarded)

    def prepare(self) -> None:
        """What the warm-up makes and keeps, such as a table that is cached, becomes a constant."""
        pool = _capture.new_pool("megaaot_constant_alloc")
        with _capture.allocating_from(pool, self.device):
            self.warm_up()
        _capture.drop_caches()
        for address, size in _capture.live_blocks(pool):
            if address in _CONSTANTS and size:
                library().megaaot_record_constant(self.recording, address, size)

    def record(self) -> None:
        for name, tensor in (self.subject.call.tensors | self.extras).items():
            self.inputs[name] = self.declare(name, "input", dense_like(tensor, "meta"))
        with _pointing(self.extras, self.inputs):
            self.prepare()
            _capture.drop_caches()
            with _capture.own_generator(self.generator):
                self.capture()
            self.subject.survey.watch.restore()
            _capture.drop_caches()
            note = {"outputs": self.shape, "leaves_gradients": self.leaves_gradients}
            library().megaaot_record_note(self.recording, NOTE.encode(), json.dumps(note).encode())
            callbacks = self.callback(self.make_inputs), self.callback(self.run_plain)
            try:
                library().megaaot_record_finish(self.recording, *callbacks, None)
            finally:
                if self.failure is not None:
                    raise self.failure from self.failure.__cause__


def record(request: Request, subject: Subject) -> None:
    """Whatever happens, the state, the random numbers and Python's objects end as they began."""
    recording = ctypes.c_void_p()
    library().megaaot_record_begin(request.pointer, request.arena.pointer, recording)
    if not recording:
        return
    try:
        recorder = _Recorder(subject, recording)
        torch.cuda.synchronize()
        with (
            _leaving_no_trace(subject),
            _capture.own_generator(recorder.generator),
            torch.cuda.stream(torch.cuda.Stream()),
        ):
            recorder.record()
    finally:
        library().megaaot_record_free(recording)
        _capture.drop_caches()
