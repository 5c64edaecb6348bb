"""A gradient must be zeroed between updates, and not before one has read it."""

import pytest
from checks import build, launch

SOURCE = """
__global__ void sgd(float *w, const float *g) { *w -= *g; }
__global__ void borrowed(float *w, float *g) { *w -= *g; }
__global__ void fused(float *w, float *g) { *w -= *g; *g = 0; }
__global__ void add(const float *x, float *g) { *g += *x; }
__global__ void clear(float *g) { *g = 0; }
__global__ void atomic(const float *x, float *g) { atomicAdd(g, *x); }
__global__ void optional(const float *x, float *g, bool adds) { *g = *x + (adds ? *g : 0); }
__global__ void momentum(float *w, const float *g, float *m) { *m = *m / 2 + *g; *w -= *m; }
__global__ void decay(const float *x, float *m) { *m = *m * *x + 1; }
"""
NAMES = ("sgd", "borrowed", "fused", "add", "clear", "atomic", "optional", "momentum", "decay")
KERNELS = {name: {"source": "k.cu"} for name in NAMES}
KERNELS["sum"] = {"source": "megaaot/bias.cu", "entry": "sum_partials<64>"}
KERNELS["clip"] = {"source": "megaaot/clip.cu", "entry": "clip<f32>"}
SQUARE = "f32[8, 8]"
BUFFERS = {
    "input": {"x": SQUARE},
    "parameter": {"w": SQUARE, "teacher": SQUARE},
    "state": {"g": SQUARE, "h": SQUARE, "m": SQUARE, "norm": "f32[]"},
}

ADD, MAKE, SYNC = {"matmul": "g += x^T @ x"}, {"matmul": "g = x^T @ x"}, {"sync": "model"}
ACCUMULATE, ZERO = SYNC | {"no_sync": "accumulate"}, {"zero": "g"}
UPDATE, NORM = launch("sgd(inout w, in g)"), launch("add(in g, inout norm)")
CLIP = {"launch": "clip(inout g, in norm, i64 64)"}
INIT = [launch("clear(out w)"), ZERO]


def zero(text):
    return {"zero": text}


RIGHT = {
    "after the update": [ADD, ACCUMULATE, CLIP, UPDATE, ZERO],
    "at the start": [ZERO, ADD, SYNC, UPDATE],
    "replaced": [MAKE, ADD, SYNC, UPDATE],
    "by the optimizer": [ADD, ACCUMULATE, launch("fused(inout w, inout g)")],
    "by a kernel": [ADD, SYNC, UPDATE, launch("clear(out g)")],
    "by a kernel that is marked inout": [launch("clear(inout g)"), ADD, SYNC, UPDATE],
    "by one in its own graph": {"step": [ADD, SYNC, UPDATE], "clear": [launch("clear(inout g)")]},
    "by a kernel that needn't add": [launch("optional(in x, out g, bool false)"), SYNC, UPDATE],
    "by a built-in one": [{"launch": "sum(in x, inout g, i32 1, bool false)"}, SYNC, UPDATE],
    "before additions marked out": [ZERO, *2 * [launch("atomic(in x, out g)")], SYNC, UPDATE],
    "in rows": [ADD, SYNC, UPDATE, zero("g[:3], g[3:]")],
    "in columns": [ADD, SYNC, UPDATE, zero("g[:, :3], g[:, 3:]")],
    "with frozen weights": [ADD, SYNC, zero("g[0], g[:, 0], g[:, 7]"), UPDATE, ZERO],
    "in its own graph": {"step": [ADD, SYNC, UPDATE], "clear": [ZERO], "init": INIT},
    "where other weights are fed in": {
        "begin": [{"copy": "in x, out teacher"}, ZERO],
        "step": [ADD, SYNC, UPDATE],
    },
    "with a part set after additions by slices": [
        *({"matmul": f"g[{rows}] += x[{rows}] @ x"} for rows in (":4", "4:")),
        *(launch("clear(inout g)"), ACCUMULATE, UPDATE, ZERO),
    ],
    "with the update": {"backward": [ADD, SYNC], "update": [CLIP, UPDATE, ZERO]},
    "by the first micro-batch": {"first": [MAKE], "last": [ADD, SYNC, UPDATE]},
    "by the trainer, which alone reads it": [ADD, ACCUMULATE],
    "in a branch that is skipped": {
        "both": [ZERO, ADD, SYNC, UPDATE],
        "one": [ZERO, {"matmul": "h = x @ x"}, SYNC, UPDATE, launch("sgd(inout w, in h)")],
    },
}
NEVER = {
    "at all": [ADD, ACCUMULATE, UPDATE],
    "with no accumulation": [launch("add(in x, inout g)"), SYNC, UPDATE],
    "as in and out": [launch("add(in g, out g)"), SYNC, UPDATE],
    "as out": [launch("add(in x, out g)"), SYNC, UPDATE],
    "as out, with atomics": [launch("atomic(in x, out g)"), SYNC, UPDATE],
    "by a built-in kernel": [{"launch": "sum(in x, inout g, i32 1, bool true)"}, SYNC, UPDATE],
    "but added to after the update": [ADD, SYNC, UPDATE, launch("add(in x, inout g)")],
    "but set in part by the backward": [ADD, launch("clear(inout g)"), SYNC, UPDATE],
    "but clipped": {"backward": [ADD, SYNC, CLIP], "update": [UPDATE]},
    "by an optimizer that only could": [ADD, SYNC, launch("borrowed(inout w, inout g)")],
    "in some rows": [ADD, SYNC, UPDATE, zero("g[:7]")],
    "in some columns": [ADD, SYNC, UPDATE, zero("g[:, 0], g[:, 7]")],
    "but another is": [ADD, SYNC, UPDATE, zero("h")],
    "in this bundle": [ADD, SYNC, UPDATE, ZERO | {"if": "1 > 2"}],
    "after the start": {"init": INIT, "step": [ADD, SYNC, UPDATE]},
    "after weights are copied in": {
        "init": [{"copy": "in x, out w"}, ZERO],
        "step": [ADD, SYNC, UPDATE],
    },
    "after the moments start": {
        "init": [zero("g, m")],
        "step": [ADD, SYNC, launch("momentum(inout w, in g, inout m)")],
    },
    "in one of two steps": {"a": [ADD, SYNC, UPDATE, ZERO], "b": [ADD, SYNC, UPDATE]},
}
EARLY = {
    "after the sync": [ADD, ACCUMULATE, ZERO, UPDATE],
    "before the sync": [ADD, ZERO, SYNC, UPDATE],
    "in the backward": [ADD, ZERO, ADD, SYNC, UPDATE],
    "after its norm": [ADD, SYNC, NORM, CLIP, ZERO, UPDATE],
    "in rows": [ADD, SYNC, zero("g[:3], g[3:]"), UPDATE],
    "by a kernel": [ADD, SYNC, launch("clear(out g)"), UPDATE],
    "in the update's graph": {"backward": [ADD, SYNC], "update": [NORM, ZERO, UPDATE]},
    "in the backward's graph": {"backward": [ADD, SYNC, NORM, ZERO], "update": [UPDATE]},
}


def attempt(megaaot, graphs, code):
    (megaaot.directory / "k.cu").write_text(SOURCE)
    return build(megaaot, KERNELS, BUFFERS, graphs, code, gradients={"model": {"tensors": "g, h"}})


def test_each_right_way_builds(megaaot):
    for name, graphs in RIGHT.items():
        assert attempt(megaaot, graphs, 0)["graphs"], name


@pytest.mark.parametrize(
    ("cases", "message"),
    [(NEVER, "is never zeroed between updates"), (EARLY, "'g' before ")],
    ids=["never", "early"],
)
def test_each_wrong_way_is_refused(megaaot, cases, message):
    for name, graphs in cases.items():
        assert message in attempt(megaaot, graphs, 2), name


def on_one_gpu(megaaot, graphs, code):
    """With no `gradients` and no sync."""
    (megaaot.directory / "k.cu").write_text(SOURCE)
    graphs = graphs if isinstance(graphs, dict) else {"step": graphs}
    graphs = {name: [s for s in steps if "sync" not in s] for name, steps in graphs.items()}
    return build(megaaot, KERNELS, BUFFERS, graphs, code)


def test_a_gradient_in_no_group_is_known_by_the_update_that_reads_it(megaaot):
    for name in ("at all", "as out", "by a built-in kernel", "in some rows", "after the start"):
        assert "is never zeroed between updates" in on_one_gpu(megaaot, NEVER[name], 2), name
    for name in ("after the sync", "in rows", "in the update's graph"):
        assert "'g' before " in on_one_gpu(megaaot, EARLY[name], 2), name
    for name, graphs in RIGHT.items():
        assert on_one_gpu(megaaot, graphs, 0)["graphs"], name


def test_an_optimizer_in_two_kernels_keeps_its_own_state(megaaot):
    shampoo = {"matmul": "m += g @ g^T"}
    for first in (launch("add(in g, inout m)"), launch("decay(in x, inout m)"), shampoo):
        assert on_one_gpu(megaaot, [MAKE, first, launch("sgd(inout w, inout m)")], 0)["graphs"]
        error = on_one_gpu(megaaot, [MAKE, first, launch("sgd(inout w, in m)")], 2)
        assert "If it is the optimizer's own state, mark it inout" in error


def test_a_gradient_in_no_group_is_checked_whatever_kernel_adds_to_it(megaaot):
    steps = [{"matmul": "h = x^T @ x"}, launch("add(in h, inout g)"), UPDATE]
    assert "is never zeroed between updates" in on_one_gpu(megaaot, steps, 2)


def test_inout_does_not_hide_that_a_kernel_overwrites_what_has_accumulated(megaaot):
    for step in (launch("clear(inout g)"), {"launch": "sum(in x, inout g, i32 1, bool false)"}):
        error = attempt(megaaot, [step, ACCUMULATE, UPDATE, ZERO], 2)
        assert "overwrites what graph 'accumulate' has accumulated" in error
    assert attempt(megaaot, [launch("atomic(in x, out g)"), ACCUMULATE, UPDATE, ZERO], 0)["graphs"]
