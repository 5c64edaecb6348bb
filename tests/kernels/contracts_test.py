"""A launch of a built-in kernel is held to its contract."""

import json
from dataclasses import replace

from cases import CASES, null_arguments
from trial import Tensor, Trial

from tests.aot.checks import build

ENTRIES = {
    "adamw": ("adamw", "adamw<f32>"),
    "attend": ("attention", "attention<2, 32, 64>"),
    "entropy": ("cross_entropy", "cross_entropy<60, 64>"),
    "gelu": ("gelu", "gelu"),
    "gelu_backward": ("gelu", "gelu_backward<64>"),
    "norm": ("layer_norm", "layer_norm<32 * 2, f32>"),
    "norm_backward": ("layer_norm", "layer_norm_backward<64, f32>"),
    "sum": ("bias", "sum_partials<64>"),
    "bias": ("bias", "bias_backward<64>"),
    "to_bf16": ("compress", "to_bf16"),
}
KERNELS = {k: {"source": f"megaaot/{file}.cu", "entry": e} for k, (file, e) in ENTRIES.items()}
TENSORS = {
    **dict.fromkeys("abc", "bf16[32, 64]"),
    **dict.fromkeys("wxyz", "f32[32, 64]"),
    **{"wide": "bf16[32, 128]", "qkv": "bf16[2, 16, 192]", "row": "f32[64]", "flat": "f32[4096]"},
    **{"narrow": "bf16[128, 16]", "heads": "bf16[32, 3, 2, 32]"},
    **{"ids": "i32[32]", "labels": "i64[32]", "parts": "f32[3, 4, 64]", "one": "f32[]"},
}
ADAMW = "adamw(inout w, null, in x, inout y, inout z, in ids[1], in one, null, i64 2048, "
ADAMW += "f32 0.9, f32 0.999, f32 1e-8, f32 0)"
ATTEND = "attend(in qkv, out a, out row, i32 16)"
ENTROPY = "entropy(in a, in ids, out row[1:33])"
GELU = "gelu(in a, out b, i64 2048)"
NORM = "norm(in x, in a, out x, in row, in row, out b, null, i32 32, f32 1e-5)"
BACKWARD = "norm_backward(in a, in x, in row, in row, null, out y, null, out parts, i32 32)"
SUM = "sum(in x, out row, i32 32, bool false)"
TO_BF16 = "to_bf16(in x, out a, u64 2048)"


def test_the_grid_and_the_block_may_be_left_out(megaaot):
    shapes = [
        (ADAMW, {}, [1, 1], 256),
        (ATTEND, {}, [4, 1], 128),
        (ATTEND.replace("qkv", "heads"), {}, [4, 1], 128),
        (NORM.replace("in a", "in narrow as bf16"), {}, [4, 1], 256),
        (ENTROPY, {}, [32, 1], 512),
        (NORM, {}, [4, 1], 256),
        (NORM, {"grid": 3}, [3, 1], 256),
        (NORM.replace("i32 32", "i32 9"), {}, [2, 1], 256),
        (BACKWARD, {}, [4, 1], 256),
        (SUM, {}, [2, 1], 256),
        (GELU, {"block": 64}, [1, 1], 64),
        (TO_BF16, {"block": 32}, [16, 1], 32),
        ("gelu(in x as bf16, out y as bf16, i64 4096)", {}, [1, 1], 256),
        ("gelu_backward(in a, in b, out a, out x[:5], i32 32)", {}, [1, 5], 256),
        ("gelu_backward(in a, in b, out a, null, i32 32)", {}, [1, 128], 256),
    ]
    steps = [{"launch": call} | given for call, given, _, _ in shapes]
    nodes = build(megaaot, KERNELS, TENSORS, steps)["graphs"][0]["nodes"]
    assert [(n["grid"][:2], n["block"][0]) for n in nodes] == [shape[2:] for shape in shapes]
    revisions = {
        build(megaaot, KERNELS, TENSORS, [{"launch": NORM} | given])["revision"]
        for given in ({}, {"grid": 1})
    }
    assert len(revisions) == 2


# The launch, a replacement in it or keys to add, and what the error says.
BREACHES = [
    (ENTROPY, ("in ids", "in labels"), "points to i32, and 'labels' is i64"),
    (TO_BF16, ("out a", "out y"), "points to bf16, and 'y' is f32"),
    (GELU, ("2048", "2049"), "[count] (count is 2049), which is 2049 elements, and 'a' has 2048"),
    (GELU, ("2048", "-1"), "can't take a negative size"),
    (NORM, ("in row, in row", "in row, in row[:56]"), "takes `bias` as [Width] (Width is 64)"),
    (NORM, ("out b", "out wide"), "'wide' has 4096 here; correct the sizes"),
    (ENTROPY, ("in a", "in narrow"), "in rows of another length"),
    (ENTROPY, ("in a", "in wide[:16]"), "in rows of another length"),
    (ATTEND, ("i32 16", "i32 8"), "in rows of another length"),
    (NORM, ("in a", "in wide[:16]"), "in rows of another length"),
    (ATTEND, ("i32 16", "i32 0"), "attention needs sequence > 0"),
    (GELU, ("in a, out b, i64 2048", "in a[0, 4:], out b, i64 8"), "`x` aligned to 16 bytes"),
    (NORM, ("null", "out flat[1:]"), "must be aligned to 8 bytes"),
    (GELU, ("in a", "in wide[:, :64]"), "this slice of 'wide' has gaps"),
    (NORM, ("in row, in row", "in row, null"), "needs a tensor for `bias`"),
    (ADAMW, ("in one", "null"), "needs a tensor for `rate`"),
    (ADAMW, ("inout w", "in w"), "check the order of the arguments"),
    (ADAMW, ("inout y", "out y"), "adamw reads and writes `mean`"),
    (SUM, ("false", "true"), "reads and writes `dbias` when it is told to accumulate"),
    (ADAMW, ("inout z", "inout y"), "`mean` and `variance` overlap in 'y'"),
    (GELU, ("out b, i64 2048", "out a[1:], i64 128"), "`x` and `y` overlap"),
    (NORM, {"block": 128}, "the block's x size is 128, and layer_norm needs 256"),
    (GELU, {"block": "16, 16"}, "the block's y size is 16"),
    (GELU, {"grid": "1, 2"}, "the grid's y size is 2"),
    (SUM, {"grid": 1}, "needs grid_x * 32 >= Width (grid_x is 1, Width is 64)"),
    (TO_BF16, {"grid": 1}, "leave `grid` out"),
    (ENTROPY, {"grid": 16}, "takes `logits` as [grid_x, Width]"),
    (ENTROPY, {"grid": 33}, "takes `logits` as [grid_x, Width]"),
    (BACKWARD, {"grid": 2}, "takes `partials` as [3, grid_x, Width]"),
    (ATTEND, {"grid": 3}, "needs grid_x % Heads == 0"),
    (ATTEND, {"grid": 2}, "takes `qkv` as"),
    (ATTEND, {"grid": "4, 2"}, "the grid's y size is 2, and attention needs 1"),
]


def test_each_kind_of_breach_is_refused(megaaot):
    for call, change, message in BREACHES:
        is_edit = isinstance(change, tuple)
        step = {"launch": call.replace(*change)} if is_edit else {"launch": call} | change
        assert message in build(megaaot, KERNELS, TENSORS, [step], code=2), step


def test_scratch_is_written_only_as_far_as_the_contract_says(megaaot):
    kernels = {name: KERNELS[name] for name in ("bias", "sum")}
    buffers = {"state": TENSORS, "scratch": {"s": "f32[256]"}}
    steps = [{"launch": "bias(in a, out s, i32 32)", "grid": "1, 2"}]
    build(megaaot, kernels, buffers, [*steps, {"launch": "sum(in s, out row, i32 2, bool false)"}])
    steps.append({"launch": "sum(in s, out row, i32 4, bool false)"})
    assert "part of 's' is read before" in build(megaaot, kernels, buffers, steps, code=2)


def test_what_the_cases_leave_null_may_be(megaaot):
    megaaot("build", Trial(null_arguments).write_manifest(megaaot.directory))


def test_no_tensor_can_be_shorter_than_the_cases_have_it(megaaot):
    """The cases' sizes are proven by running the kernels, so this proves the contracts'."""
    seen = set()
    for case in CASES:
        trial = Trial(case)
        for launch in list(trial.launches):
            name = launch.entry.split("<")[0]
            if name in seen:
                continue
            seen.add(name)
            for place, tensor in enumerate(launch.arguments):
                if not isinstance(tensor, Tensor) or tensor.value.size == 1:
                    continue
                arguments = list(launch.arguments)
                arguments[place] = "inout short"
                trial.launches = [replace(launch, arguments=arguments)]
                path = trial.write_manifest(megaaot.directory)
                manifest = json.loads(path.read_text())
                manifest["buffers"]["state"]["short"] = f"{tensor.type}[{tensor.value.size - 1}]"
                path.write_text(json.dumps(manifest))
                error = megaaot("build", path, code=2).stderr
                assert f"which is {tensor.value.size} elements" in error
