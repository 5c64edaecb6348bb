"""Benchmark: compiled GPT-2 124M as a recording, against PyTorch's own whole graph."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

# Loading varies far more than a step does, so it is measured more often.
WAYS = ["megaaot", "whole-graph", "megaaot", "megaaot", "whole-graph", "megaaot", "megaaot"]


def measure(way):
    if way == "megaaot":
        import megaaot.torch
    import gpt
    import torch
    import trainers

    if way == "megaaot":
        with torch.device("cuda"):
            function, model, optimizer, batches = trainers.language_model("124m", True)
        state, batch = {"model": model, "optimizer": optimizer}, batches[0]
        step = megaaot.torch.step(function, name="gpt", state=state)
    else:
        function, batch = gpt.make_step("124m", "whole-graph")[0], ()
    torch.cuda.synchronize()
    start = time.perf_counter()
    if way != "megaaot":
        step = gpt.capture(function)[0].replay
    step(*batch)
    launched = time.perf_counter()
    for _ in range(10):
        step(*batch)
    torch.cuda.synchronize()
    timed = time.perf_counter()
    for _ in range(50):
        step(*batch)
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    figures = {
        "model_to_first_launch_ms": (launched - start) * 1e3,
        "step_ms": (time.perf_counter() - timed) / 50 * 1e3,
        "device_gib": (total - free) / 2**30,
    }
    print(json.dumps(figures))


def main():
    top = os.getcwd()
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | {
            "PYTHONPATH": f"{top}/python:{top}/examples/pytorch",
            "MEGAAOT_LIBRARY": f"{top}/aot/record/libmegaaot_aot.so",
            "MEGAAOT_COMMAND": f"{top}/tools/command/megaaot",
            "MEGAAOT_CACHE": folder,
            "MEGAAOT_EVENTS": f"{folder}/events",
        }

        def run(way):
            figures = json.loads(subprocess.check_output([sys.executable, __file__, way], env=env))
            if way == "megaaot":
                with open(f"{folder}/events") as events:
                    load = json.loads(events.readlines()[-1])["attributes"]
                figures |= {f"load_{k}": value for k, value in load.items() if k.endswith("_ms")}
            return figures

        # Both compile, which also leaves PyTorch's caches warm.
        with ThreadPoolExecutor() as pool:
            list(pool.map(run, set(WAYS)))
        subprocess.run([env["MEGAAOT_COMMAND"], "cache", "list"], env=env | {"MEGAAOT_EVENTS": ""})
        runs = {way: [] for way in WAYS}
        for way in WAYS:
            runs[way].append(run(way))
            print(way, {name: round(value, 2) for name, value in runs[way][-1].items()}, flush=True)
    for way, figures in runs.items():
        for name in figures[0]:
            values = [one[name] for one in figures]
            spread = f"{min(values):.3f} to {max(values):.3f}"
            print(f"{way} {name}: {statistics.median(values):.3f} ({spread})")


if __name__ == "__main__":
    measure(sys.argv[1]) if len(sys.argv) > 1 else main()
