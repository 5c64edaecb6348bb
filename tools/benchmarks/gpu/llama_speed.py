"""Times examples/llama at 1.2B beside the same model from transformers under torch.compile.

It gives the bundle's load, a steady step and the GPU's memory, on a GPU that is idle. Neither side
clips its gradients. Each run is a new process, and the two take turns.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

from targets import at_most, detail
from workshop import TOP, Failure, Workshop, open_workshop

SIZE, UNSTEADY, STEPS = "llama-1b", 10, 20
LOAD_MS, STEP_SHARE = 30, 0.88
LIBRARIES = ("libcublasLt", "libnvrtc")

Figures = dict[str, float]


def used_gib() -> float:
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "--id=0"]
    return int(subprocess.check_output(query)) / 1024


def train_compiled() -> Figures:
    import llama_step
    import torch

    work = llama_step.make(SIZE, torch.compile)
    for count in (UNSTEADY, STEPS):
        started = time.perf_counter()
        for _ in range(count):
            work.function(*work.batch)
        torch.cuda.synchronize()
    return {"step_ms": 1e3 * (time.perf_counter() - started) / STEPS, "memory_gib": used_gib()}


def train_manifest(shop: Workshop, lock: Path) -> Figures:
    """The trainer reports its first step, and then the mean of each STEPS."""
    (text := shop.folder / "text").write_text("a line of text\n" * 10_000)
    events = shop.emptied("events") / "events.jsonl"
    events.parent.mkdir()
    words = [TOP / "examples/llama/train", lock, text, f"--steps={2 * STEPS}", f"--report={STEPS}"]
    env = shop.env | {"MEGAAOT_EVENTS": str(events)}
    with subprocess.Popen(list(map(str, words)), env=env, stdout=subprocess.PIPE) as trainer:
        assert trainer.stdout
        trainer.stdout.readline()
        mapped, memory = Path(f"/proc/{trainer.pid}/maps").read_text(), used_gib()
        reports = [line.split() for line in trainer.stdout if b" ms " in line]
    if trainer.returncode:
        raise Failure(f"the trainer ended with {trainer.returncode}")
    found = [json.loads(line) for line in events.read_text().splitlines()]
    (load,) = (one["attributes"] for one in found if one["name"] == "after_load")
    figures = {f"load_{name}": ms for name, ms in load.items() if name.endswith("_ms")}
    figures["libraries"] = sum(name in mapped for name in LIBRARIES)
    return figures | {"step_ms": float(reports[-1][-1]), "memory_gib": memory}


def compare(shop: Workshop, runs: int) -> None:
    lock = shop.build(TOP / "examples/llama/llama.yaml", "--set=max_norm=0")
    rival, caches = (sys.executable, __file__, "--compiled"), shop.torch_caches(shop.torch / "warm")
    rounds = [
        (train_manifest(shop, lock), shop.run(*rival, env=caches)[1][-1]) for _ in range(runs)
    ]
    ours, theirs = (
        {name: statistics.median(one[name] for one in side) for name in side[0]}
        for side in zip(*rounds, strict=True)
    )
    for title, figures in (("the manifest", ours), ("torch.compile", theirs)):
        detail(f"{title}: " + ", ".join(f"{name} {one:.2f}" for name, one in figures.items()))
    at_most("the load, ms", ours["load_total_ms"], LOAD_MS)
    at_most("how many of cuBLASLt and NVRTC are in the process", ours["libraries"], 0)
    at_most("a steady step, over torch.compile's", ours["step_ms"] / theirs["step_ms"], STEP_SHARE)
    at_most("memory, over torch.compile's", ours["memory_gib"] / theirs["memory_gib"], 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3, help="3")
    parser.add_argument("--work", type=Path, help="keeps the compiles for the next run")
    parser.add_argument("--compiled", action="store_true", help=argparse.SUPPRESS)
    parser.set_defaults(size=SIZE, shared=None)
    options = parser.parse_args()
    if options.compiled:
        print(json.dumps(train_compiled()))
        return
    with open_workshop(options) as shop:
        compare(shop, options.runs)


if __name__ == "__main__":
    main()
