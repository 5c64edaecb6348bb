"""Benchmark: each kernel of the library at GPT-2 124M's shapes, against the GPU's limits.

A kernel takes turns on several copies of its tensors, so that they don't come from the L2 cache.
Each time includes the gap between two launches, which `count_step` shows by itself.
"""

import ctypes
import json
import math
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import cuda_driver as cuda
import numpy as np

BATCH, SEQUENCE, HEADS, SIZE, VOCABULARY, WEIGHTS = 8, 1024, 12, 64, 50304, 124_475_904
ROWS, WIDTH, PARTS, COPIES = BATCH * SEQUENCE, HEADS * SIZE, 128, 4
STREAM = ROWS * WIDTH

# Dense bf16 operations for each multiprocessor and cycle.
TENSOR_CORES = {"sm_80": 2048, "sm_90": 4096}

COPIED = {
    **{name: ("f32", STREAM) for name in ("x", "sum", "dsum")},
    **{name: ("bf16", STREAM) for name in ("branch", "y", "dy", "mixed")},
    **{name: ("bf16", 3 * STREAM) for name in ("qkv", "dqkv")},
    **{name: ("bf16", 4 * STREAM) for name in ("up", "dup", "active")},
    **{name: ("f32", ROWS * HEADS) for name in ("log_sums", "deltas")},
    "statistics": ("f32", ROWS * 2),
}
SINGLE = {
    **{name: ("f32", WEIGHTS) for name in ("weights", "gradient", "mean", "variance")},
    **{name: ("f32", 4 * WIDTH) for name in ("weight", "bias", "dweight", "dbias", "dother")},
    **{name: ("f32", 1) for name in ("rate", "factor")},
    **{name: ("i32", ROWS) for name in ("ids", "letters")},
    "copy": ("bf16", WEIGHTS),
    "logits": ("bf16", ROWS * VOCABULARY),
    "noise": ("f32", ROWS * VOCABULARY),
    "losses": ("f32", ROWS),
    "partials": ("f32", 512 * 4 * WIDTH),
    "step": ("i32", 1),
    "seed": ("u64", 1),
}


class Kernel(NamedTuple):
    source: str
    call: str
    grid: int | list[int]
    # The least bytes that it could move, or the least operations that it could do.
    moved: int = 0
    operations: int = 0
    block: int = 256


def norms():
    for norm, bias, dbias in (("layer_norm", "bias, ", "dbias, "), ("rms_norm", "", "")):
        arguments = f"x, branch, sum, weight, {bias}y, statistics, i32 {ROWS}, f32 1e-5"
        yield Kernel(norm, f"{norm}<{WIDTH}, f32>({arguments})", ROWS // 8, 12 * STREAM)
        arguments = f"dy, sum, weight, statistics, dsum, x, y, partials, i32 {ROWS}"
        yield Kernel(norm, f"{norm}_backward<{WIDTH}, f32>({arguments})", PARTS, 16 * STREAM)
        arguments = f"partials, dweight, {dbias}dother, i32 {PARTS}, bool false"
        yield Kernel(norm, f"{norm}_gradients<{WIDTH}>({arguments})", WIDTH // 32)


def pointwise():
    rows, grid = f"i32 {ROWS}", STREAM // 1024
    call = f"residual_add<f32>(x, branch, sum, i64 {STREAM})"
    yield Kernel("residual", call, grid // 2, 10 * STREAM)
    call = f"residual_add_backward<f32>(dsum, y, i64 {STREAM})"
    yield Kernel("residual", call, grid // 2, 6 * STREAM)
    yield Kernel("gelu", f"gelu(up, active, i64 {4 * STREAM})", grid, 16 * STREAM)
    call = f"gelu_backward<{4 * WIDTH}>(dup, up, active, partials, {rows})"
    yield Kernel("gelu", call, [4 * WIDTH // 256, PARTS], 24 * STREAM)
    yield Kernel("swiglu", f"swiglu<{2 * WIDTH}>(up, active, {rows})", grid, 12 * STREAM)
    call = f"swiglu_backward<{2 * WIDTH}>(dup, up, active, {rows})"
    yield Kernel("swiglu", call, grid, 20 * STREAM)
    call = f"bias_backward<{3 * WIDTH}>(qkv, partials, {rows})"
    yield Kernel("bias", call, [3 * WIDTH // 256, PARTS], 6 * STREAM)
    call = f"sum_partials<{3 * WIDTH}>(partials, dbias, i32 {PARTS}, bool false)"
    yield Kernel("bias", call, 3 * WIDTH // 32)
    call = f"rotary<{HEADS}, {SIZE}>(qkv, {rows}, i32 {SEQUENCE}, f32 1e4)"
    yield Kernel("rotary", call, ROWS, 8 * STREAM, block=128)


def attention():
    # Of the backward's seven matmuls only five count, because it does two of them twice.
    matmul = BATCH * HEADS * SEQUENCE * SEQUENCE * SIZE
    for name, tensors, matmuls in (
        ("attention", "qkv, mixed, log_sums", 2),
        ("attention_backward_q", "dy, qkv, mixed, log_sums, deltas, dqkv", 1),
        ("attention_backward_kv", "dy, qkv, log_sums, deltas, dqkv", 4),
    ):
        call = f"{name}<{HEADS}, {SIZE}, 64>({tensors}, i32 {SEQUENCE})"
        grid = [BATCH * HEADS, SEQUENCE // 64]
        yield Kernel("attention", call, grid, operations=matmuls * matmul, block=128)


def vocabulary():
    table, sizes = f"<{VOCABULARY}, {WIDTH}, f32>", f"i32 {ROWS}, i32 {SEQUENCE}"
    call = f"embedding{table}(ids, weights, mean, x, {sizes})"
    yield Kernel("embedding", call, ROWS // 8, 8 * STREAM)
    for ids, moved in (("ids", 12), ("letters", 4)):
        call = f"embedding_backward{table}(dsum, {ids}, gradient, mean, {sizes}, bool false)"
        yield Kernel("embedding", call, ROWS, moved * STREAM)
    for name, scale, moved in (("cross_entropy", "", 2), ("cross_entropy_backward", ", f32 1", 4)):
        call = f"{name}<{VOCABULARY}, {VOCABULARY}>(logits, ids, losses{scale})"
        yield Kernel("cross_entropy", call, ROWS, moved * ROWS * VOCABULARY, block=512)


def optimizer():
    count, grid = f"i64 {WEIGHTS}", math.ceil(WEIGHTS / 1024)
    call = f"fill_normal(variance, copy, seed, u32 0, {count}, f32 1, f32 0.1)"
    yield Kernel("random", call, grid, 6 * WEIGHTS)
    yield Kernel("clip", f"sum_squares<f32>(gradient, partials, {count})", 1024, 4 * WEIGHTS)
    yield Kernel("clip", f"clip<f32>(gradient, factor, {count})", grid, 8 * WEIGHTS)
    yield Kernel("adamw", "count_step(step)", 1, block=1)
    tensors = "weights, copy, gradient, mean, variance, step, rate, factor"
    call = f"adamw<f32>({tensors}, {count}, f32 0.9, f32 0.999, f32 1e-8, f32 0.01)"
    yield Kernel("adamw", call, grid // 2, 30 * WEIGHTS)


def manifest(kernels):
    tensors = {f"{name}{copy}": kind for name, kind in COPIED.items() for copy in range(COPIES)}
    tensors |= SINGLE
    entries, graphs = (
        {"fill": {"source": "megaaot/random.cu", "entry": "fill_normal"}},
        {"fill": []},
    )
    for stream, (name, (type, count)) in enumerate(tensors.items()):
        if type in ("f32", "bf16") and name != "noise":
            pair = f"out {name}, out copy" if type == "f32" else f"out noise, out {name}"
            call = f"fill({pair}, in seed, u32 {stream}, i64 {count}, f32 0, f32 1)"
            graphs["fill"].append({"launch": call, "grid": 1024, "block": 256})
    for i, (source, launch, grid, _, _, block) in enumerate(kernels):
        entry, arguments = launch.rstrip(")").split("(")
        entries[f"k{i}"] = {"source": f"megaaot/{source}.cu", "entry": entry}
        for copy in range(COPIES):
            words = [f"{word}{copy}" if word in COPIED else word for word in arguments.split(", ")]
            call = ", ".join(f"inout {word}" if word in tensors else word for word in words)
            graphs[f"k{i}_{copy}"] = [{"launch": f"k{i}({call})", "grid": grid, "block": block}]
    state = {name: f"{type}[{count}]" for name, (type, count) in tensors.items()}
    return {"name": "speed", "kernels": entries, "buffers": {"state": state}, "graphs": graphs}


class Bundle:
    def __init__(self, folder):
        self.library = ctypes.CDLL("aot/record/libmegaaot_aot.so")
        self.library.megaaot_last_error.restype = ctypes.c_char_p
        context, request, self.bundle = (ctypes.c_void_p() for _ in range(3))
        cuda.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        cuda.call("cuCtxSetCurrent", context)
        self.call("request_from_lock", bytes(folder / "speed.lock"), ctypes.byref(request))
        self.call("request_option", request, b"cache", bytes(folder / "cache"))
        self.call("load", request, ctypes.byref(self.bundle))

    def call(self, name, *arguments):
        if getattr(self.library, f"megaaot_{name}")(*arguments):
            raise RuntimeError(self.library.megaaot_last_error().decode())

    def write(self, name, values):
        size = ctypes.c_size_t(values.nbytes)
        self.call("write_tensor", self.bundle, name.encode(), values.tobytes(), size, None)
        cuda.call("cuCtxSynchronize")

    def seconds(self, names, rounds):
        """The time for each launch, when the graphs of these names take turns."""
        graphs = [ctypes.c_void_p() for _ in names]
        for name, graph in zip(names, graphs, strict=True):
            self.call("find_graph", self.bundle, name.encode(), ctypes.byref(graph))
        start = time.perf_counter()
        for graph in graphs * rounds:
            self.call("launch", graph, None)
        cuda.call("cuCtxSynchronize")
        return (time.perf_counter() - start) / rounds / len(graphs)


def report(bundle, kernels):
    bandwidth = 2e3 * cuda.attribute(cuda.MEMORY_CLOCK_KHZ) * cuda.attribute(cuda.BUS_BITS) / 8
    cycles = 1e3 * cuda.attribute(cuda.CLOCK_KHZ) * cuda.attribute(cuda.MULTIPROCESSORS)
    peak = cycles * TENSOR_CORES.get(cuda.target(), math.nan)
    print(f"limits at the highest clocks: {bandwidth / 1e9:.0f} GB/s, {peak / 1e12:.0f} TFLOP/s")
    for i, (_, call, _, moved, operations, _) in enumerate(kernels):
        names = [f"k{i}_{copy}" for copy in range(COPIES)]
        bundle.seconds(names, 1)
        rounds = math.ceil(0.01 / COPIES / bundle.seconds(names, 1))
        seconds = statistics.median(bundle.seconds(names, rounds) for _ in range(5))
        line = f"{call.split('(')[0] + ' on text' * ('letters' in call):44} {seconds * 1e6:7.1f} us"
        if moved:
            line += f" {moved / seconds / 1e9:6.0f} GB/s    {moved / seconds / bandwidth:4.0%}"
        if operations:
            line += (
                f" {operations / seconds / 1e12:6.0f} TFLOP/s {operations / seconds / peak:4.0%}"
            )
        print(line, flush=True)


def measure(arch, kernels):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "speed.json").write_text(json.dumps(manifest(kernels)))
        command = [Path("tools/command/megaaot").absolute(), "build", "speed.json", "--cache=cache"]
        subprocess.run([*command, f"--arch={arch}"], cwd=folder, check=True)
        bundle = Bundle(folder)
    bundle.seconds(["fill"], 1)
    generator = np.random.default_rng(0)
    bundle.write("ids", generator.integers(VOCABULARY, size=ROWS, dtype=np.int32))
    # As in text that is read by the byte, one id is a sixth of all.
    bundle.write("letters", generator.geometric(1 / 6, ROWS).astype(np.int32))
    bundle.write("rate", np.float32([3e-4]))
    bundle.write("factor", np.float32([1]))
    report(bundle, kernels)
    bundle.library.megaaot_unload(bundle.bundle)


def main():
    measure(cuda.target(), [*norms(), *pointwise(), *attention(), *vocabulary(), *optimizer()])
    if cuda.target() == "sm_90":
        measure("sm_90a", list(attention()))


if __name__ == "__main__":
    main()
