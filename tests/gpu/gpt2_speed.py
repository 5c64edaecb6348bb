"""Benchmark: examples/gpt2 at 124M, beside gpt.py under torch.compile, on a GPU that is idle."""

import contextlib
import io
import json
import os
import subprocess
import sys
import tempfile
import time
from pydoc_data.topics import topics

TOP = os.getcwd()
BUNDLES = f"{TOP}/tests/programs/gpt2_124m"
# gpt.py doesn't clip, so `unclipped` is the one to compare.
LOCKS = ["unclipped", "unfused", "clipped", "sm_90a"]


def used_gib():
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "--id=0"]
    return int(subprocess.check_output(query)) / 1024


def pytorch():
    """In a process of its own."""
    sys.path.insert(0, f"{TOP}/examples/pytorch")
    sys.argv[1:] = ["compile", "124m"]
    import gpt

    with contextlib.redirect_stdout(io.StringIO()) as printed:
        gpt.main()
    print(json.dumps(json.loads(printed.getvalue()) | {"device_gib": used_gib()}))


def ours(lock, folder):
    events = f"{folder}/events"
    env = {"MEGAAOT_SHARED": f"{BUNDLES}/shared", "MEGAAOT_CACHE": folder, "MEGAAOT_EVENTS": events}
    command = [f"{TOP}/examples/gpt2/train", f"{BUNDLES}/{lock}.lock", f"{folder}/text"]
    command += ["--steps=120", "--report=60"]
    start = time.perf_counter()
    with subprocess.Popen(
        command, env=os.environ | env, stdout=subprocess.PIPE, text=True
    ) as train:
        train.stdout.readline()
        figures = {"start_to_first_step_s": time.perf_counter() - start, "device_gib": used_gib()}
        lines = train.stdout.readlines()
    if train.returncode:
        return None
    with open(events) as file:
        load = json.loads(file.readlines()[-1])["attributes"]
    figures["step_ms"] = float(lines[1].split()[-1])
    return figures | {f"load_{name}": ms for name, ms in load.items() if name.endswith("_ms")}


def show(name, figures):
    print(name, *(f"{k}={v:.3f}" for k, v in figures.items() if isinstance(v, float)), flush=True)


def main():
    print(f"in use before: {used_gib():.3f} GiB")
    with tempfile.TemporaryDirectory() as folder:
        with open(f"{folder}/text", "w", encoding="utf-8") as text:
            text.writelines(topics.values())
        results = {}
        for lock in [LOCKS[0], *LOCKS]:
            label = lock if results else f"{lock}, with a cold local cache"
            results[lock] = ours(lock, folder)
            show(label if results[lock] else f"{label} FAILED", results[lock] or {})
    theirs = json.loads(subprocess.check_output([sys.executable, __file__, "pytorch"]))
    show("gpt.py compile", theirs)
    for lock, figures in results.items():
        if figures:
            show(
                f"{lock} / PyTorch", {k: figures[k] / theirs[k] for k in ("step_ms", "device_gib")}
            )
    sys.exit(None if all(results.values()) else "the trainer failed")


if __name__ == "__main__":
    pytorch() if len(sys.argv) > 1 else main()
