"""Times a training step, and makes the receipt that `megaaot bench` does."""

import ctypes
import functools
import json
import os
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal, cast, get_args

import torch

from megaaot._errors import MachineError, UsageError
from megaaot._native import declarations as c
from megaaot._native import history
from megaaot._native.library import library
from megaaot.torch._bench import observe
from megaaot.torch._calls.call import Call, parameter_names
from megaaot.torch._state.sharing import objects_of
from megaaot.torch._step.step import Step

LAPS = c.MEGAAOT_RECEIPT_LAPS

GraphMode = Literal["whole", "block", "partial", "off"]
Receipt = dict[str, Any]


def _tensors_of(state: Mapping[str, object]) -> Iterator[torch.Tensor]:
    for name, value in objects_of(state).items():
        parts: Mapping[str, object]
        if isinstance(value, torch.nn.Module):
            parts = {"": [*value.parameters(), *value.buffers()]}
        elif isinstance(value, torch.optim.Optimizer):
            parts = {"groups": value.param_groups, "state": list(value.state.values())}
        elif isinstance(value, torch.GradScaler | torch.Tensor):
            parts = {"": value if isinstance(value, torch.Tensor) else vars(value)}
        else:
            raise UsageError(
                f"{name} in `state` is a {type(value).__name__}; "
                "it takes modules, optimizers, GradScalers and tensors"
            )
        yield from (t for t in objects_of(parts).values() if isinstance(t, torch.Tensor))


@dataclass
class _Trial:
    function: Callable[..., object]
    args: Sequence[object]
    state: Mapping[str, object]
    device: torch.device

    def time(self, steps: int) -> float:
        """Takes the steps, and returns the milliseconds until the GPU has done them."""
        torch.cuda.synchronize(self.device)
        start = time.perf_counter()
        for _ in range(steps):
            self.function(*self.args)
        torch.cuda.synchronize(self.device)
        return 1e3 * (time.perf_counter() - start)

    def warm_up(self, steps: int) -> None:
        """Takes the steps, then restores the state from a copy on the host."""
        tensors = {id(tensor): tensor for tensor in _tensors_of(self.state)}.values()
        saved = [(tensor, tensor.detach().to("cpu", copy=True)) for tensor in tensors]
        generators = torch.get_rng_state(), torch.cuda.get_rng_state(self.device)
        # Free what compiling left in PyTorch's cache, or it would count as the step's.
        torch.cuda.empty_cache()
        self.time(steps)
        with torch.no_grad():
            for tensor, value in saved:
                tensor.copy_(value)
        torch.set_rng_state(generators[0])
        torch.cuda.set_rng_state(generators[1], self.device)


def _text(text: str | None) -> bytes | None:
    return None if text is None else text.encode(errors="replace")


def _named(kind: Any, values: Mapping[str, float]) -> tuple[Any, int]:
    """Makes a C array of names and numbers, and gives its length."""
    items = [kind(_text(str(name)), value) for name, value in values.items()]
    return (kind * len(items))(*items), len(items)


def _measure(trial: _Trial, made: c.megaaot_receipt) -> None:
    before = observe.compile_counts()
    made.startup, made.startup_count = _named(c.megaaot_phase, {"first_step": trial.time(1)})
    made.first_step_at = time.time()
    trial.warm_up(made.warmup)
    warm = observe.compile_counts()
    for lap in range(LAPS):
        count = made.steps // LAPS + (lap < made.steps % LAPS)
        milliseconds = trial.time(count)
        made.elapsed_ms += milliseconds
        made.lap_step_ms[lap] = milliseconds / count
        made.peak_memory_bytes = max(made.peak_memory_bytes, observe.memory_in_use(trial.device))
    after = observe.compile_counts()
    used = [name.encode() for name in sorted(after - before)]
    made.compilers, made.compiler_count = (ctypes.c_char_p * len(used))(*used), len(used)
    made.compiled_while_timed = bool(after - warm)
    observe.describe_gpu(trial.device, made)


def _observe_graphs_and_kernels(
    trial: _Trial, made: c.megaaot_receipt, patterns: Sequence[str], started: float
) -> None:
    key = trial.function.key if isinstance(trial.function, Step) else None
    made.key = _text(key)
    if load := key and history.last_load(key):
        attributes = load["attributes"]
        made.observed_graphs = _text(attributes["graphs"])
        if load["time"] >= started:
            phases = {name[:-3]: ms for name, ms in attributes.items() if name.endswith("_ms")}
            made.load, made.load_count = _named(c.megaaot_phase, phases)
    if patterns or (made.requested_graphs and not made.observed_graphs):
        trace = observe.trace(functools.partial(trial.function, *trial.args), trial.device)
        made.observed_graphs = made.observed_graphs or _text(trace.graphs)
        runs = {p: sum(fnmatchcase(name, p) for name in trace.kernels) for p in patterns}
        made.kernels, made.kernel_count = _named(c.megaaot_count, runs)


def _check_count(name: str, value: object, least: int) -> None:
    if type(value) is not int or not least <= value < 2**63:
        raise UsageError(f"{name} must be a whole number, {least} or more, not {value!r}")


def _shapes_of(function: Callable[..., object], args: Sequence[object]) -> dict[str, int]:
    names = function._names if isinstance(function, Step) else parameter_names(function)
    try:
        dims = Call(names, tuple(args), {}).dims()
    except UsageError:
        dims = {}
    if not dims:
        raise UsageError("the arguments don't show the step's shape; give `shapes`")
    return dims


def _device_of(state: Mapping[str, object], args: Sequence[object]) -> torch.device:
    held = [*_tensors_of(state), *objects_of({"args": args}).values()]
    devices = {t.device for t in held if isinstance(t, torch.Tensor) and t.is_cuda}
    if len(devices) > 1:
        raise UsageError(f"a receipt is of one GPU, and the step has tensors on {devices}")
    if not torch.cuda.is_available():
        raise MachineError("PyTorch finds no GPU; run this on a machine with one")
    return devices.pop() if devices else torch.device("cuda", torch.cuda.current_device())


def _write(path: Path | None, made: c.megaaot_receipt) -> tuple[Receipt, str]:
    """Returns the receipt, and what was requested and not observed."""
    text, unmet = ctypes.c_char_p(), ctypes.c_char_p()
    library().megaaot_format_receipt(made, ctypes.sizeof(made), text, unmet)
    written, reasons = text.value or b"", unmet.value or b""
    for string in (text, unmet):
        ctypes.CDLL(None).free(string)
    if path is not None:
        path.write_bytes(written)
    return json.loads(written), reasons.decode()


def bench(
    function: Callable[..., object],
    args: Sequence[object] = (),
    *,
    label: str,
    state: Mapping[str, object] | None = None,
    warmup: int = 10,
    steps: int = 50,
    tokens: int | None = None,
    shapes: Mapping[str, int] | None = None,
    graphs: GraphMode | None = None,
    kernels: Sequence[str] = (),
    compiled: bool | None = None,
    receipt: str | os.PathLike[str] | None = None,
) -> Receipt:
    """Times `function(*args)`, a megaaot step or any other, and returns the receipt.

    The calls train the state. Give each receipt a process, and don't call the step beforehand.

    state: what is reset before the timed steps, as for `step`. A megaaot step knows its own.
    tokens: how many this rank trains on in a step.
    shapes: the sizes that two runs must share to be compared. By default, those of `args`.
    graphs, kernels, compiled: what must be observed for the run to count: the graph mode, patterns
        for kernels that must run, and whether anything is compiled. They change nothing. Looking
        for kernels, or for a plain function's graphs, ends recording in this process.
    receipt: a file to write it to.
    """
    if not callable(function) or not isinstance(args, tuple | list):
        raise UsageError("bench takes a function, and a tuple of its arguments")
    if isinstance(function, Step):
        state = function._share.state if state is None else state
        graphs = graphs or cast(GraphMode, os.environ.get("MEGAAOT_GRAPHS") or "whole")
    if state is None:
        raise UsageError("give `state`, the modules and optimizers to reset, or {} for none")
    if graphs not in (None, *get_args(GraphMode)):
        raise UsageError(f"graphs must be whole, block, partial or off, not {graphs!r}")
    if isinstance(kernels, str) or not all(isinstance(pattern, str) for pattern in kernels):
        raise UsageError("kernels must be a list of patterns")
    if not isinstance(label, str) or not isinstance(compiled, bool | None):
        raise UsageError("label must be a string, and compiled True, False or None")
    shapes = _shapes_of(function, args) if shapes is None else dict(shapes)
    for name, size in shapes.items():
        _check_count(f"shapes[{name!r}]", size, 0)
    _check_count("warmup", warmup, 0)
    _check_count("steps", steps, LAPS)
    _check_count("tokens", 1 if tokens is None else tokens, 1)
    path = None if receipt is None else Path(receipt)
    if path and (path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK)):
        raise UsageError(f"cannot write the receipt to {path}")

    has_ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
    made = c.megaaot_receipt(label=_text(label), warmup=warmup, steps=steps, tokens=tokens or 0)
    made.ranks = torch.distributed.get_world_size() if has_ranks else 1
    made.shapes, made.shape_count = _named(c.megaaot_count, shapes)
    made.requested_graphs = _text(graphs)
    made.requested_compiled = -1 if compiled is None else compiled
    trial, started = _Trial(function, args, state, _device_of(state, args)), time.time()
    library()  # If it can't be opened, say so before the run rather than after.
    try:
        _measure(trial, made)
        _observe_graphs_and_kernels(trial, made, kernels, started)
    except Exception as error:
        # An earlier run's receipt must not pass for this one's.
        made.error = _text(f"{type(error).__name__}: {error}")
        _write(path, made)
        raise
    written, unmet = _write(path, made)
    if unmet:
        warnings.warn(f"megaaot: {label}: {unmet}", stacklevel=2)
    return written
