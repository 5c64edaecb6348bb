"""Runs the scheduler on the outline of a GPT-2 step. It needs no GPU.

    gpt_schedule.py estimate   the model's estimate for GPT-2 124M on 8 and 64 GPUs
    gpt_schedule.py scaling    how long the passes take, as the model gets deeper

The outline has the real tensors, dependencies and operation counts, but its kernels are empty.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

COMMAND = os.path.abspath("tools/command/megaaot")
WIDTH, SEQUENCE, TOKENS, VOCABULARY = 768, 1024, 8 * 1024, 50304
KERNEL = "template <class... Pointers> __global__ void stand_in(Pointers...) {}"


class Outline:
    """Mixed precision: bf16 activations, with f32 weights, gradients and moments.

    With `sharded`, each rank keeps a part of each weight, gathers it for every use, and
    reduce-scatters its gradient.
    """

    def __init__(self, layers: int, sharded: bool = False) -> None:
        self.sharded = sharded
        self.buffers: dict[str, dict[str, str]] = {"parameter": {}, "state": {}, "scratch": {}}
        self.steps: list[dict[str, Any]] = []
        self.weights: dict[str, int] = {}
        # For each step of the forward: what it read, its weights, its result and its operations.
        self.tape: list[tuple[list[str], list[str], str, int]] = []
        self.gradients: dict[str, str] = {}
        tokens = self.weight(VOCABULARY * WIDTH)
        x = self.forward([], [tokens, self.weight(SEQUENCE * WIDTH)], WIDTH)
        for _ in range(layers):
            qkv = self.linear(self.norm(x), WIDTH, 3 * WIDTH)
            mixed = self.forward([qkv], [], WIDTH, 2 * TOKENS * SEQUENCE * WIDTH)
            x = self.forward([x, self.linear(mixed, WIDTH, WIDTH)], [], WIDTH)
            hidden = self.forward([self.linear(self.norm(x), WIDTH, 4 * WIDTH)], [], 4 * WIDTH)
            x = self.forward([x, self.linear(hidden, 4 * WIDTH, WIDTH)], [], WIDTH)
        logits = self.forward([self.norm(x)], [tokens], VOCABULARY, 2 * TOKENS * WIDTH * VOCABULARY)
        self.launch([f"in {logits}", self.into_gradient(logits)])
        self.backward()
        self.update()

    def tensor(self, role: str, shape: str) -> str:
        name = f"{role[0]}{sum(map(len, self.buffers.values()))}"
        self.buffers[role][name] = shape
        return name

    def own_part(self, size: int) -> str:
        return f"f32[{size} / world_size]" if self.sharded else f"f32[{size}]"

    def weight(self, size: int) -> str:
        name = self.tensor("parameter", self.own_part(size))
        self.weights[name] = size
        return name

    def whole(self, weight: str) -> str:
        if not self.sharded:
            return weight
        gathered = self.tensor("scratch", f"f32[{self.weights[weight]}]")
        self.steps.append({"all_gather": f"in {weight}, out {gathered}"})
        return gathered

    def launch(self, arguments: list[str], flops: int = 0) -> None:
        call = f"k{len(arguments)}({', '.join(arguments)})"
        self.steps.append({"launch": call, "grid": 1, "block": 1, "flops": flops})

    def forward(self, inputs: list[str], weights: list[str], width: int, flops: int = 0) -> str:
        result = self.tensor("scratch", f"bf16[{TOKENS}, {width}]")
        read = inputs + [self.whole(weight) for weight in weights]
        self.launch([f"in {name}" for name in read] + [f"out {result}"], flops)
        self.tape.append((inputs, weights, result, flops))
        return result

    def norm(self, x: str) -> str:
        return self.forward([x], [self.weight(WIDTH), self.weight(WIDTH)], WIDTH)

    def linear(self, x: str, inputs: int, outputs: int) -> str:
        weights = [self.weight(inputs * outputs), self.weight(outputs)]
        return self.forward([x], weights, outputs, 2 * TOKENS * inputs * outputs)

    def into_gradient(self, name: str) -> str:
        """The argument that writes a tensor's gradient or, the second time, adds to it."""
        if name in self.gradients:
            return f"inout {self.gradients[name]}"
        shape = self.buffers["scratch"].get(name) or f"f32[{self.weights[name]}]"
        self.gradients[name] = self.tensor("scratch", shape)
        return f"out {self.gradients[name]}"

    def backward(self) -> None:
        first_use = {w: result for _, weights, result, _ in self.tape[::-1] for w in weights}
        for inputs, weights, result, flops in self.tape[::-1]:
            read = [f"in {self.gradients[result]}"]
            # A sum is the only step with two inputs, and doesn't need them again.
            saved = [f"in {name}" for name in inputs] if len(inputs) == 1 else []
            if inputs:
                needed = [f"in {self.whole(weights[0])}"] if weights else saved
                written = [self.into_gradient(name) for name in inputs]
                self.launch(read + needed + written, flops if weights else 5 * flops // 2)
            if weights:
                self.launch(read + saved + [self.into_gradient(w) for w in weights], flops)
            for weight in weights:
                if self.sharded and first_use[weight] == result:
                    part = self.tensor("scratch", self.own_part(self.weights[weight]))
                    sides = f"in {self.gradients[weight]}, out {part}"
                    self.steps.append({"reduce_scatter": sides, "reduction": "average"})
                    self.gradients[weight] = part

    def update(self) -> None:
        if not self.sharded:
            self.steps.append({"sync": "model"})
        for weight, size in self.weights.items():
            kept = [weight] + [self.tensor("state", self.own_part(size)) for _ in range(2)]
            self.launch([f"in {self.gradients[weight]}"] + [f"inout {name}" for name in kept])

    def manifest(self, ranks: int, hook: str = "average", **schedule: float) -> dict[str, Any]:
        entries = {count: f"stand_in<{', '.join(['void *'] * count)}>" for count in range(2, 6)}
        group = {"tensors": [self.gradients[weight] for weight in self.weights], "hook": hook}
        return {
            "name": "outline",
            "dims": {"world_size": ranks},
            "kernels": {f"k{n}": {"source": "k.cu", "entry": e} for n, e in entries.items()},
            "buffers": self.buffers,
            "gradients": {} if self.sharded else {"model": group},
            "graphs": {"step": self.steps},
            "schedule": schedule,
        }


def megaaot(directory: Path, *arguments: str) -> Any:
    env = os.environ | {
        "MEGAAOT_CACHE": str(directory / "cache"),
        "MEGAAOT_SHARED": "",
        "MEGAAOT_EVENTS": str(directory / "events.jsonl"),
    }
    command = [COMMAND, *arguments, "--json"]
    return json.loads(subprocess.check_output(command, cwd=directory, env=env))


def build(directory: Path, manifest: dict[str, Any]) -> Any:
    """Returns the bundle as `inspect` shows it."""
    (directory / "k.cu").write_text(KERNEL)
    (directory / "outline.json").write_text(json.dumps(manifest))
    megaaot(directory, "build", "outline.json")
    return megaaot(directory, "inspect", "outline.lock")["bundles"][0]


def estimate(directory: Path) -> None:
    outline = Outline(12)
    print(f"{sum(outline.weights.values()):,} parameters. Every time is an estimate, in ms.\n")
    print("| GPUs | Ring, GB/s | Hook | Compute | Collectives | Exposed before | After | Step |")
    print("|---|---|---|---|---|---|---|---|")
    for ranks, speed in [(8, 300), (64, 50), (64, 300)]:
        for hook in ("average", "bf16"):
            rates = {"bus_bandwidth": speed * 1e9, "network_bandwidth": speed * 1e9}
            manifest = outline.manifest(ranks, hook, collective_multiplier=1, **rates)
            graph = build(directory, manifest)["schedule"]["graphs"][0]
            compute, exposed = graph["compute_us"], graph["exposed_us"]
            times = [compute, sum(one["us"] for one in graph["collectives"])]
            times += [exposed["before"], exposed["after"], compute + exposed["after"]]
            cells = [ranks, speed, hook] + [f"{time / 1000:.1f}" for time in times]
            print("| " + " | ".join(map(str, cells)) + " |")


def time_passes(directory: Path, manifest: dict[str, Any]) -> tuple[Any, float]:
    """The best of three. It includes lowering, which is where gradients are bucketed."""
    best = float("inf")
    for attempt in range(3):
        # A new key each time, with its kernels already compiled.
        bundle = build(directory, manifest | {"config": {"attempt": attempt}})
        events = map(json.loads, (directory / "events.jsonl").read_text().splitlines())
        last = {event["name"]: event["time"] for event in events}
        best = min(best, last["after_schedule"] - last["before_build"])
    return bundle, best


def scaling(directory: Path) -> None:
    print("| Step | Nodes | Collectives | Passes, ms | For each node, us |\n|---|---|---|---|---|")
    freedoms = ["reorder_collectives", "group_collectives", "sink_past_collectives"]
    for name, least, schedule in [
        ("Bucketed", 64, {}),
        ("Sharded", 37, {}),
        ("Sharded, all moves allowed", 37, dict.fromkeys(freedoms, True)),
    ]:
        for layers in (least, 4 * least, 16 * least):
            outline = Outline(layers, sharded=name != "Bucketed")
            bundle, seconds = time_passes(directory, outline.manifest(8, "average", **schedule))
            nodes = len(bundle["graphs"][0]["nodes"])
            collectives = len(bundle["schedule"]["graphs"][0]["collectives"])
            times = f"{1e3 * seconds:.0f} | {1e6 * seconds / nodes:.1f}"
            print(f"| {name} | {nodes:,} | {collectives:,} | {times} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:] not in (["estimate"], ["scaling"]):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as temporary:
        (estimate if sys.argv[1] == "estimate" else scaling)(Path(temporary))
