"""Benchmark: what cuBLASLt adds to start-up, whether it compiles, and what its epilogues cost."""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RUNS, STEPS = int(sys.argv[1]) if sys.argv[1:] else 11, 50
COMMAND = os.path.abspath("tools/command/megaaot")
HEAD = """
name: program
dims: {rows: 8192, width: 768}
buffers:
  state:
    x: bf16[rows, width]
    y: bf16[rows, width]
    h: bf16[rows, 4 * width]
    pre: bf16[rows, 4 * width]
    w: bf16[4 * width, width]
    v: bf16[width, 4 * width]
    b: bf16[4 * width]
    dw: f32[4 * width, width]
    db: f32[4 * width]
graphs:
  step:
"""
# Those of GPT-2's MLP.
MATMULS = [
    "matmul: h = x @ w^T, bias: b",
    "matmul: h = x @ w^T, bias: b, activation: gelu, pre_activation: pre",
    "matmul: y = h @ v^T",
    "matmul: h = y @ v",
    "matmul: h = y @ v, activation: gelu_backward, pre_activation: pre",
    "matmul: y = h @ w",
    "matmul: dw = h^T @ x",
    "matmul: dw += h^T @ x",
    "matmul: dw += h^T @ x, bias_gradient: db",
]
OPEN = """
import ctypes, time
start = time.perf_counter()
ctypes.CDLL("libcublasLt.so.13")
print(time.perf_counter() - start)
"""


def megaaot(*words, **env):
    env = os.environ | {"MEGAAOT_CACHE": "cache", "MEGAAOT_EVENTS": "events"} | env
    result = subprocess.run([COMMAND, *words], env=env, text=True, capture_output=True)
    if result.returncode:
        sys.exit(result.stderr)
    return result


def build(steps):
    Path("program.yaml").write_text(HEAD + "".join(f"    - {{{step}}}\n" for step in steps))
    megaaot("build", "program.yaml")


def time_start(label, steps):
    build(steps)
    Path("events").unlink()
    walls = []
    for _ in range(RUNS):
        start = time.perf_counter()
        megaaot("run", "program.lock")
        walls.append(1000 * (time.perf_counter() - start))
    events = map(json.loads, Path("events").read_text().splitlines())
    loads = [event["attributes"] for event in events if event["name"] == "after_load"]
    phases = {n: statistics.median(e[n] for e in loads) for n in loads[0] if n.endswith("_ms")}
    print(f"{label}: process {statistics.median(walls):.0f} ms (first {walls[0]:.0f}); {phases}")


def report_compiles():
    """The driver keeps whatever it compiles from PTX, and NVRTC is a library that is opened."""
    log = megaaot("run", "program.lock", LD_DEBUG="files", CUDA_CACHE_PATH="jit").stderr
    opened = set(re.findall(r"calling init: \S*/(lib(?:nv|cu)\S+)", log))
    kept = [str(path) for path in Path("jit").rglob("*") if path.is_file()]
    print(f"NVIDIA's libraries in the process: {sorted(opened)}")
    print(f"files in the driver's cache of compiled code: {kept}")
    megaaot("run", "program.lock", CUDA_DISABLE_PTX_JIT="1")
    print("it also runs with CUDA_DISABLE_PTX_JIT=1")


with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    opens = [float(subprocess.check_output([sys.executable, "-c", OPEN])) for _ in range(RUNS)]
    print(f"dlopen alone: {1000 * statistics.median(opens):.0f} ms (first {1000 * opens[0]:.0f})")
    time_start("no matmul", ["zero: y"])
    time_start("1 matmul", MATMULS[:1])
    time_start("150 matmuls", (MATMULS * 17)[:150])
    report_compiles()
    for step in MATMULS:
        build([step] * 20)
        result = json.loads(megaaot("run", "program.lock", f"--steps={STEPS}", "--json").stdout)
        print(f"{1000 * result['run_ms'] / STEPS / 20:6.1f} us  {step}")
