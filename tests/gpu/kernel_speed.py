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

import cuda_driver as cuda
import numpy as np

BATCH, SEQUENCE, HEADS, SIZE, VOCABULARY, WEIGHTS = 8, 1024, 12, 64, 50304, 124_475_904
ROWS, WIDTH, PARTS, COPIES = BATCH * SEQUENCE, HEADS * SIZE, 128, 4

# Dense bf16 operations for each multiprocessor and cycle.
TENSOR_CORES = {"sm_80": 2048, "sm_90": 4096}

COPIED = {
    **{name: ("f32", ROWS * WIDTH) for name in ("x", "sum", "dsum")},
    **{name: ("bf16", ROWS * WIDTH) for name in ("branch", "y", "dy", "mixed")},
    **{name: ("bf16", ROWS * 3 * WIDTH) for name in ("qkv", "dqkv")},
    **{name: ("bf16", ROWS * 4 * WIDTH) for name in ("up", "dup", "active")},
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


def kernels():
    """Yields source, entry, arguments, grid, block, the least bytes moved, and operations."""
    stream, rows, table = ROWS * WIDTH, f"i32 {ROWS}", f"<{VOCABULARY}, {WIDTH}, f32>"
    yield "adamw", "count_step", "step", 1, 1, 0, 0
    sizes = f"{rows}, i32 {SEQUENCE}"
    yield (
        "embedding",
        f"embedding{table}",
        f"ids, weights, mean, x, {sizes}",
        ROWS // 8,
        256,
        8 * stream,
        0,
    )
    for ids, moved in (("ids", 12), ("letters", 4)):
        arguments = f"dsum, {ids}, gradient, mean, {sizes}, bool false"
        yield "embedding", f"embedding_backward{table}", arguments, ROWS, 256, moved * stream, 0
    for norm, bias, dbias in (("layer_norm", "bias, ", "dbias, "), ("rms_norm", "", "")):
        arguments = f"x, branch, sum, weight, {bias}y, statistics, {rows}, f32 1e-5"
        yield norm, f"{norm}<{WIDTH}, f32>", arguments, ROWS // 8, 256, 12 * stream, 0
        arguments = f"dy, sum, weight, statistics, dsum, x, y, partials, {rows}"
        yield norm, f"{norm}_backward<{WIDTH}, f32>", arguments, PARTS, 256, 16 * stream, 0
        arguments = f"partials, dweight, {dbias}dother, i32 {PARTS}, bool false"
        yield norm, f"{norm}_gradients<{WIDTH}>", arguments, WIDTH // 32, 256, 0, 0
    yield (
        "residual",
        "residual_add<f32>",
        f"x, branch, sum, i64 {stream}",
        stream // 2048,
        256,
        10 * stream,
        0,
    )
    yield (
        "residual",
        "residual_add_backward<f32>",
        f"dsum, y, i64 {stream}",
        stream // 2048,
        256,
        6 * stream,
        0,
    )
    yield "gelu", "gelu", f"up, active, i64 {4 * stream}", stream // 1024, 256, 16 * stream, 0
    arguments = f"dup, up, active, partials, {rows}"
    yield (
        "gelu",
        f"gelu_backward<{4 * WIDTH}>",
        arguments,
        [WIDTH // 64, PARTS],
        256,
        24 * stream,
        0,
    )
    yield (
        "swiglu",
        f"swiglu<{2 * WIDTH}>",
        f"up, active, {rows}",
        stream // 1024,
        256,
        12 * stream,
        0,
    )
    yield (
        "swiglu",
        f"swiglu_backward<{2 * WIDTH}>",
        f"dup, up, active, {rows}",
        stream // 1024,
        256,
        20 * stream,
        0,
    )
    yield (
        "bias",
        f"bias_backward<{3 * WIDTH}>",
        f"qkv, partials, {rows}",
        [9, PARTS],
        256,
        6 * stream,
        0,
    )
    yield (
        "bias",
        f"sum_partials<{3 * WIDTH}>",
        f"partials, dbias, i32 {PARTS}, bool false",
        72,
        256,
        0,
        0,
    )
    yield "rotary", f"rotary<{HEADS}, {SIZE}>", f"qkv, {sizes}, f32 1e4", ROWS, 128, 8 * stream, 0
    # Only the matmuls that attention can't do without count: two forward, and five backward.
    matmul = BATCH * HEADS * SEQUENCE * SEQUENCE * SIZE
    for name, tensors, matmuls in (
        ("attention", "qkv, mixed, log_sums", 2),
        ("attention_backward_q", "dy, qkv, mixed, log_sums, deltas, dqkv", 1),
        ("attention_backward_kv", "dy, qkv, log_sums, deltas, dqkv", 4),
    ):
        for tile in (64, 128):
            entry, grid = f"{name}<{HEADS}, {SIZE}, {tile}>", [BATCH * HEADS, SEQUENCE // tile]
            yield "attention", entry, f"{tensors}, i32 {SEQUENCE}", grid, 128, 0, matmuls * matmul
    logits, shape = ROWS * VOCABULARY, f"<{VOCABULARY}, {VOCABULARY}>"
    yield "cross_entropy", f"cross_entropy{shape}", "logits, ids, losses", ROWS, 512, 2 * logits, 0
    yield (
        "cross_entropy",
        f"cross_entropy_backward{shape}",
        "logits, ids, losses, f32 1",
        ROWS,
        512,
        4 * logits,
        0,
    )
    count, grid = f"i64 {WEIGHTS}", math.ceil(WEIGHTS / 1024)
    arguments = f"variance, copy, seed, u32 0, {count}, f32 1, f32 0.1"
    yield "random", "fill_normal", arguments, grid, 256, 6 * WEIGHTS, 0
    yield "clip", "sum_squares<f32>", f"gradient, partials, {count}", 1024, 256, 4 * WEIGHTS, 0
    yield "clip", "clip<f32>", f"gradient, factor, {count}", grid, 256, 8 * WEIGHTS, 0
    arguments = f"weights, copy, gradient, mean, variance, step, rate, factor, {count}"
    arguments += ", f32 0.9, f32 0.999, f32 1e-8, f32 0.01"
    yield "adamw", "adamw<f32>", arguments, grid // 2, 256, 30 * WEIGHTS, 0


def manifest():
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
    for i, (source, entry, arguments, grid, block, *_) in enumerate(kernels()):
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


def report(bundle):
    bandwidth = 2e3 * cuda.attribute(cuda.MEMORY_CLOCK_KHZ) * cuda.attribute(cuda.BUS_BITS) / 8
    cycles = 1e3 * cuda.attribute(cuda.CLOCK_KHZ) * cuda.attribute(cuda.MULTIPROCESSORS)
    peak = cycles * TENSOR_CORES.get(cuda.target(), math.nan)
    print(f"limits at the highest clocks: {bandwidth / 1e9:.0f} GB/s, {peak / 1e12:.0f} TFLOP/s")
    for i, (_, entry, arguments, _, _, moved, operations) in enumerate(kernels()):
        names = [f"k{i}_{copy}" for copy in range(COPIES)]
        bundle.seconds(names, 1)
        rounds = math.ceil(0.01 / COPIES / bundle.seconds(names, 1))
        seconds = statistics.median(bundle.seconds(names, rounds) for _ in range(5))
        line = f"{entry + ' on text' * ('letters' in arguments):44} {seconds * 1e6:7.1f} us"
        if moved:
            line += f" {moved / seconds / 1e9:6.0f} GB/s    {moved / seconds / bandwidth:4.0%}"
        if operations:
            line += (
                f" {operations / seconds / 1e12:6.0f} TFLOP/s {operations / seconds / peak:4.0%}"
            )
        print(line)


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "speed.json").write_text(json.dumps(manifest()))
        command = [Path("tools/command/megaaot").absolute(), "build", "speed.json", "--cache=cache"]
        subprocess.run([*command, f"--arch={cuda.target()}"], cwd=folder, check=True)
        bundle = Bundle(folder)
    bundle.seconds(["fill"], 1)
    generator = np.random.default_rng(0)
    bundle.write("ids", generator.integers(VOCABULARY, size=ROWS, dtype=np.int32))
    # As in text that is read by the byte, one id is a sixth of all.
    bundle.write("letters", generator.geometric(1 / 6, ROWS).astype(np.int32))
    bundle.write("rate", np.float32([3e-4]))
    bundle.write("factor", np.float32([1]))
    report(bundle)


if __name__ == "__main__":
    main()
