"""One PyTorch process of a benchmark: `trainer.py WAY SIZE [FILE]`. It prints a line of JSON."""

import json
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


def captured(workload: gpt_step.Workload) -> Callable[..., None]:
    graphs: list[tuple[torch.cuda.CUDAGraph, torch.Tensor]] = []

    def replay(*batch: torch.Tensor) -> None:
        if not graphs:
            graphs.append(gpt.capture(lambda: workload.function(*batch)))
        graphs[0][0].replay()

    return replay


def contend(way: str, size: str, artifacts: Path | None) -> dict[str, Any]:
    mode = {"eager": None, "reduce-overhead": "reduce-overhead"}.get(way, "default")
    workload = gpt_step.make(size, mode)
    function: Callable[..., object] = workload.function
    requested: dict[str, Any] = {"compiled": way not in ("eager", "megaaot")}
    start = time.perf_counter()
    if way == "megaaot":
        function = megaaot.torch.step(function, name="gpt", state=workload.state)
    elif way == "whole-graph":
        function, requested["graphs"] = captured(workload), "whole"
    elif way == "reduce-overhead":
        # The optimizer stays outside.
        requested["graphs"] = "partial"
    elif way == "load-artifacts" and artifacts:
        torch.compiler.load_cache_artifacts(artifacts.read_bytes())
    preparing_ms = 1e3 * (time.perf_counter() - start)
    tokens = workload.batch[0].numel()
    receipt = megaaot.torch.bench(
        function, workload.batch, label=way, state=workload.state, tokens=tokens, **requested
    )
    if way == "save-artifacts" and artifacts and (saved := torch.compiler.save_cache_artifacts()):
        artifacts.write_bytes(saved[0])
    return {"receipt": receipt, "preparing_ms": preparing_ms, "torch": torch.__version__}


def record(model: str, size: str) -> dict[str, Any]:
    mode = "default" if model == "compiled" else None
    function, state, batch = gpt_step.make("small" if model == "shapes" else size, mode)
    step = megaaot.torch.step(function, name="gpt", state=state)
    if model == "compiled":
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
