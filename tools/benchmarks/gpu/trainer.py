"""One PyTorch process of a benchmark: `trainer.py WAY SIZE [FILE]`. It prints a line of JSON."""

import functools
import importlib
import json
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import megaaot.torch

# isort: split
import gpt
import gpt_step
import numpy as np
import torch

SHAPES = range(2, 66)
# The ways that load a recording: of a model from torch.compile, and from megaaot.torch.compile.
HITS = ("megaaot", "deferred")


def captured(workload: gpt_step.Workload) -> Callable[..., None]:
    graphs: list[tuple[torch.cuda.CUDAGraph, torch.Tensor]] = []

    def replay(*batch: torch.Tensor) -> None:
        if not graphs:
            graphs.append(gpt.capture(lambda: workload.function(*batch)))
        graphs[0][0].replay()

    return replay


def call_model(model: torch.nn.Module, args: Any, kwargs: Any) -> Any:
    return model(*args, **kwargs)


def at_first_call(obtain: Callable[..., Any], model: Any) -> Callable[..., Any]:
    """Puts off `obtain(model, args, kwargs)`, which gives the compiled model, so that loading that
    counts in the first step and not in making the model."""
    made: list[Callable[..., Any]] = []

    def forward(*args: Any, **kwargs: Any) -> Any:
        if not made:
            made.append(obtain(model, args, kwargs))
        return made[0](*args, **kwargs)

    return forward


def compiled_ahead(file: Path, model: Any, *example: Any) -> Callable[..., Any]:
    """Loads what PyTorch's `aot_compile` has left in the file, or compiles and saves that."""
    if file.exists():
        with file.open("rb") as stream:
            function: Any = torch.compiler.load_compiled_function(stream)
    else:
        settings: Any = importlib.import_module("torch._dynamo.config")
        settings.enable_aot_compile = True
        # Some of the guards on transformers' models can't be stored.
        options: Any = {"guard_filter_fn": lambda guards: [False] * len(guards)}
        compiled: Any = torch.compile(call_model, fullgraph=True, options=options)
        function = compiled.aot_compile(((model, *example), {}))
        function.save_compiled_function(str(file))
    return lambda *args, **kwargs: function(model, args, kwargs)


def compiler_for(way: str, file: Path | None) -> gpt_step.Compiler | None:
    if way == "aot" and file:
        return functools.partial(at_first_call, functools.partial(compiled_ahead, file))
    if way == "precompiled":
        return functools.partial(at_first_call, lambda model, *_: torch.compile(model))
    if way == "reduce-overhead":
        return functools.partial(torch.compile, mode=way)
    return {"eager": None, "deferred": megaaot.torch.compile}.get(way, torch.compile)


def maker_for(size: str) -> Callable[[str, gpt_step.Compiler | None], gpt_step.Workload]:
    """Only a Llama pays for the import of transformers."""
    if size in gpt.SIZES:
        return gpt_step.make
    import llama_step

    return llama_step.make


def contend(way: str, size: str, file: Path | None) -> dict[str, Any]:
    make, imported_at = maker_for(size), time.time()
    workload = make(size, compiler_for(way, file))
    making_ms = 1e3 * (time.time() - imported_at)
    function: Callable[..., object] = workload.function
    # Whether loading what PyTorch compiled ahead needs the driver's compiler is up to PyTorch.
    is_compiled = None if way in ("aot", "precompiled") else way not in ("eager", *HITS)
    requested: dict[str, Any] = {"compiled": is_compiled}
    start = time.perf_counter()
    if way in (*HITS, "miss"):
        function = megaaot.torch.step(function, name=name_of(size), state=workload.state)
    elif way == "whole-graph":
        function, requested["graphs"] = captured(workload), "whole"
    elif way == "reduce-overhead":
        # The optimizer stays outside.
        requested["graphs"] = "partial"
    elif way == "load-artifacts" and file:
        torch.compiler.load_cache_artifacts(file.read_bytes())
    preparing_ms = 1e3 * (time.perf_counter() - start)
    tokens = workload.batch[0].numel()
    # No state is given to reset, since its copy would count in the host's memory.
    receipt = megaaot.torch.bench(
        function, workload.batch, label=way, state={}, tokens=tokens, **requested
    )
    host_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    if way == "save-artifacts" and file and (saved := torch.compiler.save_cache_artifacts()):
        file.write_bytes(saved[0])
    return {
        "receipt": receipt,
        "imported_at": imported_at,
        "making_ms": making_ms,
        "preparing_ms": preparing_ms,
        "host_gib": host_gib,
        "torch": torch.__version__,
    }


def name_of(size: str) -> str:
    return "gpt" if size in gpt.SIZES else "llama"


def record(model: str, size: str) -> dict[str, Any]:
    size = "small" if model == "shapes" else size
    compiler = compiler_for("eager" if model == "shapes" else model, None)
    function, state, batch = maker_for(size)(size, compiler)
    step = megaaot.torch.step(function, name=name_of(size), state=state)
    # Only GPT-2 is also trained from C.
    if model == "compiled" and size in gpt.SIZES:
        Path("state").mkdir(exist_ok=True)
        for name, tensor in (step.tensors() | {"ids": batch[0], "targets": batch[1]}).items():
            np.save(f"state/{name}.npy", tensor.cpu().numpy())
    if model == "shapes":
        for rows in SHAPES:
            step(*torch.randint(gpt.VOCAB, (2, rows, batch[0].shape[1]), device="cuda").unbind())
    else:
        step(*batch)
    torch.cuda.synchronize()
    return {"key": step.key}


def main(way: str, size: str, file: str | None = None) -> None:
    if way.startswith("record-"):
        result = record(way.removeprefix("record-"), size)
    else:
        result = contend(way, size, Path(file) if file else None)
    print(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
