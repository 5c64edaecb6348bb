"""`blocks_speed.py [SIZE...]`: gpt.py with each Block compiled, on one rank, in three ways.

Each has a process of its own, on the same few cores, and they take turns at short laps. A small
model's step is bound by the host, whose speed can change by a third from one minute to the next.
"""

import contextlib
import faulthandler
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
CORES, LAPS, STEPS = 4, 20, 20
MOST_SECONDS = 240  # of one process


def keep_to_few_cores():
    cores = sorted(os.sched_getaffinity(0))[-CORES:]
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cores)


def serve(way, size):
    """Prints how it started, and then the time of a lap for each line that it is sent."""
    faulthandler.dump_traceback_later(MOST_SECONDS, exit=True)
    if way == "megaaot":
        import megaaot.torch
    import gpt
    import torch

    free = torch.cuda.mem_get_info()[0]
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
    graphs = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == 0
    assert graphs, "PyTorch skipped its own graphs, so this is not the baseline"
    gib = (free - torch.cuda.mem_get_info()[0]) / 2**30
    keep_to_few_cores()
    print(json.dumps({"first_ms": first, "gib": gib}), flush=True)
    for _ in sys.stdin:
        timed(2)
        print(timed(STEPS), flush=True)


def words(way, size):
    return [sys.executable, __file__, "--serve", way, size]


def fill_caches(sizes, env):
    """Returns the sizes for which it could."""
    failed = set()

    def run(way, size):
        quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
        if size not in failed and subprocess.call(words(way, size), env=env, **quiet):
            print(f"{size:6}{way} failed to fill its cache", flush=True)
            failed.add(size)

    # Inductor tunes its kernels on an idle GPU, and the other ways find its choices cached.
    for size in sizes:
        run(WAYS[0], size)
    with ThreadPoolExecutor(len(WAYS) * len(sizes)) as pool:
        for job in [pool.submit(run, way, size) for way in WAYS[1:] for size in sizes]:
            job.result()
    return [size for size in sizes if size not in failed]


def answer(process):
    line = process.stdout.readline()
    if not line:
        raise ChildProcessError(f"{process.args[-2]} ended early")
    return json.loads(line)


def race(size, env):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    processes, found = {}, {}
    with contextlib.ExitStack() as stack:
        for way in WAYS:
            processes[way] = stack.enter_context(
                subprocess.Popen(words(way, size), env=env, **pipes)
            )
            found[way] = answer(processes[way]) | {"laps": []}
        # There and back, so that none always follows the same other, in heat or in clock speed.
        for way in (WAYS + WAYS[::-1]) * (LAPS // 2):
            print(file=processes[way].stdin, flush=True)
            found[way]["laps"].append(answer(processes[way]))
    return found


def spread(values):
    return f"{statistics.median(values):.3f} ({min(values):.3f} to {max(values):.3f})"


def show(size, found):
    for way, one in found.items():
        print(
            f"{size:6}{way:16} step {spread(one['laps'])} ms  {one['gib']:5.2f} GiB beyond a "
            f"context  first step {one['first_ms']:.0f} ms"
        )
    turns = list(zip(*(found[way]["laps"] for way in WAYS), strict=True))
    print(
        f"{size:6}{spread([ours / theirs for _, theirs, ours in turns])} of reduce-overhead's time "
        f"(target {TARGET}), {spread([plain / ours for plain, _, ours in turns])} times as fast as "
        "no graphs",
        flush=True,
    )


def main(sizes):
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | {
            "PYTHONPATH": "python:examples/pytorch",
            "MEGAAOT_LIBRARY": os.path.abspath("aot/record/libmegaaot_aot.so"),
            "MEGAAOT_COMMAND": os.path.abspath("tools/command/megaaot"),
            "MEGAAOT_CACHE": cache,
        }
        shown = 0
        for size in fill_caches(sizes, env):
            try:
                show(size, race(size, env | {"MEGAAOT_ON_MISS": "error"}))
                shown += 1
            except (ChildProcessError, BrokenPipeError) as error:
                print(f"{size:6}failed: {error}", flush=True)
    return shown < len(sizes)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--serve"]:
        serve(*sys.argv[2:])
    else:
        sys.exit(main(sys.argv[1:] or ["small", "124m"]))
