"""Times a training step, and makes the receipt that `megaaot bench` does."""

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

from megaaot import _history
from megaaot._errors import MachineError, UsageError
from megaaot.torch import _observe
from megaaot.torch._call import Call, parameter_names
from megaaot.torch._sharing import objects_of
from megaaot.torch._step import Step

RECEIPT_VERSION, LAPS = 1, 5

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
        """In milliseconds, until the GPU has done them."""
        torch.cuda.synchronize(self.device)
        start = time.perf_counter()
        for _ in range(steps):
            self.function(*self.args)
        torch.cuda.synchronize(self.device)
        return 1e3 * (time.perf_counter() - start)

    def warm_up(self, steps: int) -> None:
        """It leaves the state as it was. The copy is on the host, where it isn't counted."""
        tensors = {id(tensor): tensor for tensor in _tensors_of(self.state)}.values()
        saved = [(tensor, tensor.detach().to("cpu", copy=True)) for tensor in tensors]
        generators = torch.get_rng_state(), torch.cuda.get_rng_state(self.device)
        # What compiling and tuning have left in PyTorch's cache is not the step's.
        torch.cuda.empty_cache()
        self.time(steps)
        with torch.no_grad():
            for tensor, value in saved:
                tensor.copy_(value)
        torch.set_rng_state(generators[0])
        torch.cuda.set_rng_state(generators[1], self.device)


def _measure(trial: _Trial, warmup: int, steps: int, tokens: int | None) -> Receipt:
    before = _observe.compile_counts()
    first_ms, first_at = trial.time(1), time.time()
    trial.warm_up(warmup)
    warm = _observe.compile_counts()
    elapsed, laps, peak = 0.0, [], 0
    for lap in range(LAPS):
        count = steps // LAPS + (lap < steps % LAPS)
        milliseconds = trial.time(count)
        elapsed += milliseconds
        laps.append(round(milliseconds / count, 6))
        peak = max(peak, _observe.memory_in_use(trial.device))
    after = _observe.compile_counts()
    return {
        "elapsed_ms": round(elapsed, 6),
        "step_ms": round(elapsed / steps, 6),
        "lap_step_ms": laps,
        "tokens_per_second": tokens and round(1e3 * tokens * steps / elapsed, 6),
        "peak_memory_bytes": peak,
        "startup_ms": {"first_step": round(first_ms, 6)},
        "load_ms": {},
        "first_step_at": round(first_at, 6),
        "gpu": _observe.gpu(trial.device),
        "driver": _observe.driver(),
        "observed": {
            "graphs": None,
            "kernels": {},
            "compiled": bool(after - before),
            "compiled_while_timed": bool(after - warm),
            "compilers": sorted(after - before),
        },
    }


def _observe_path(trial: _Trial, receipt: Receipt, started: float) -> None:
    requested, observed = receipt["requested"], receipt["observed"]
    key = receipt["key"] = trial.function.key if isinstance(trial.function, Step) else None
    if load := key and _history.last_load(key):
        attributes = load["attributes"]
        observed["graphs"] = attributes["graphs"]
        if load["time"] >= started:
            receipt["load_ms"] = {n[:-3]: ms for n, ms in attributes.items() if n.endswith("_ms")}
    if requested["kernels"] or (requested["graphs"] and not observed["graphs"]):
        trace = _observe.trace(functools.partial(trial.function, *trial.args), trial.device)
        observed["graphs"] = observed["graphs"] or trace.graphs
        for pattern in requested["kernels"]:
            observed["kernels"][pattern] = sum(fnmatchcase(n, pattern) for n in trace.kernels)


def _unmet(requested: Mapping[str, Any], observed: Mapping[str, Any]) -> Iterator[str]:
    for name, wanted in requested.items():
        if name == "kernels":
            yield from (f"no kernel named '{k}' ran" for k in wanted if not observed[name][k])
        elif wanted is not None and wanted != observed[name]:
            yield f"{name} was requested as {wanted}, and observed as {observed[name]}"


def _check_count(name: str, value: object, least: int) -> None:
    if type(value) is not int or value < least:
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


def _write(path: Path | None, receipt: Receipt) -> None:
    if path is not None:
        text = json.dumps(receipt, indent=2, ensure_ascii=False) + "\n"
        path.write_text(text, encoding="utf-8", errors="replace")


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
    head: Receipt = {"receipt": RECEIPT_VERSION, "label": label, "status": "ok"}
    made: Receipt = head | {"key": None, "shapes": shapes, "warmup": warmup, "steps": steps}
    made["ranks"] = torch.distributed.get_world_size() if has_ranks else 1
    made["requested"] = {
        "graphs": graphs,
        "kernels": list(dict.fromkeys(kernels)),
        "compiled": compiled,
        "compiled_while_timed": False,
    }
    trial, started = _Trial(function, args, state, _device_of(state, args)), time.time()
    try:
        made |= _measure(trial, warmup, steps, tokens)
        _observe_path(trial, made, started)
    except Exception as error:
        # An earlier run's receipt must not pass for this one's.
        _write(path, head | {"status": "failed", "error": f"{type(error).__name__}: {error}"})
        raise
    unmet = "; ".join(_unmet(made["requested"], made["observed"]))
    made["status"] = "unmet" if unmet else "ok"
    _write(path, made)
    if unmet:
        warnings.warn(f"megaaot: {label}: {unmet}", stacklevel=2)
    return made
