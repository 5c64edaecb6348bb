"""Benchmark: compiled GPT-2 124M as a recording, against PyTorch's own whole graph."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

RUNS = 3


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

        print(f"recording: {run('megaaot')['model_to_first_launch_ms'] / 1e3:.1f} s")
        subprocess.run([env["MEGAAOT_COMMAND"], "cache", "list"], env=env | {"MEGAAOT_EVENTS": ""})
        rounds = [{way: run(way) for way in ("whole-graph", "megaaot")} for _ in range(RUNS)]
    for way, figures in rounds[0].items():
        for name in figures:
            values = [one[way][name] for one in rounds]
            spread = f"{min(values):.3f} to {max(values):.3f}"
            print(f"{way} {name}: {statistics.median(values):.3f} ({spread})")


if __name__ == "__main__":
    measure(sys.argv[1]) if len(sys.argv) > 1 else main()
