"""`blocks_speed.py [SIZE...]`: gpt.py with each Block compiled, on one rank, in three ways.

Each runs in a process of its own, one after another, after all have filled their caches.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

WAYS = ("no graphs", "reduce-overhead", "megaaot")
TARGET = 1.05


def measure(way, size, steps):
    if way == "megaaot":
        import megaaot.torch
    import gpt
    import torch

    step, model, *_ = gpt.make_step(size, "eager")
    for index, layer in enumerate(list(model.blocks)):
        layer = torch.compile(layer, mode=way if way == "reduce-overhead" else None)
        model.blocks[index] = megaaot.torch.block(layer, name="gpt") if way == "megaaot" else layer

    def timed(count):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            if way == "reduce-overhead":
                torch.compiler.cudagraph_mark_step_begin()
            step()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / count * 1e3

    first = timed(1)
    timed(5)
    step_ms = statistics.median(timed(steps) for _ in range(5))
    free, total = torch.cuda.mem_get_info()
    graphs = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == 0
    assert graphs, "PyTorch skipped its own graphs, so this is not the baseline"
    return {"first_ms": first, "step_ms": step_ms, "gib": (total - free) / 2**30}


def main(sizes):
    """A way that fails shows as nan, and the others go on."""
    failures = []
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | {
            "PYTHONPATH": "python:examples/pytorch",
            "MEGAAOT_LIBRARY": os.path.abspath("aot/record/libmegaaot_aot.so"),
            "MEGAAOT_COMMAND": os.path.abspath("tools/command/megaaot"),
            "MEGAAOT_CACHE": cache,
        }

        def run(way, size, steps, **more):
            words = [sys.executable, __file__, "--measure", way, size, str(steps)]
            try:
                return json.loads(subprocess.check_output(words, env=env | more, timeout=300))
            except subprocess.SubprocessError as error:
                failures.append(str(error))
                return dict.fromkeys(["first_ms", "step_ms", "gib"], float("nan"))

        # Inductor tunes its kernels on an idle GPU, and the other ways find its choices cached.
        for size in sizes:
            run(WAYS[0], size, 1)
        with ThreadPoolExecutor(len(WAYS) * len(sizes)) as pool:
            for job in [pool.submit(run, way, size, 1) for way in WAYS[1:] for size in sizes]:
                job.result()
        for size in sizes:
            found = {way: run(way, size, 20, MEGAAOT_ON_MISS="error") for way in WAYS}
            for way, one in found.items():
                print(
                    f"{size:6}{way:16} step {one['step_ms']:7.2f} ms  {one['gib']:5.2f} GiB  "
                    f"first step {one['first_ms']:6.0f} ms"
                )
            plain, theirs, ours = (found[way]["step_ms"] for way in WAYS)
            print(
                f"{size:6}{ours / theirs:.3f} of reduce-overhead's time (target {TARGET}), "
                f"{plain / ours:.2f} times as fast as no graphs"
            )
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        print(json.dumps(measure(sys.argv[2], sys.argv[3], int(sys.argv[4]))))
    else:
        main(sys.argv[1:] or ["small", "124m"])
