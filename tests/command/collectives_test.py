"""What `build` makes of collectives and gradients, as `inspect` shows it."""

import json
import os

import numpy as np
import pytest
from helpers import edit, write

from tests.gpu.ranks import run_ranks

BUNDLES = os.path.abspath("tests/programs/bundles")
SOURCE = """
__global__ void one(void *) {}
__global__ void two(void *, void *) {}
"""
MIB = 1 << 18  # floats


def launch(arguments, **more):
    kernel = "two" if "," in arguments else "one"
    return {"launch": f"{kernel}({arguments})", "grid": 1, "block": 1} | more


def manifest(directory, sizes, graphs, group=None, role="scratch", **rest):
    """The tensors of `sizes` are the group `g`; p and q are spare. Nothing moves unless asked."""
    write(directory / "k.cu", SOURCE)
    program = {
        "name": "m",
        "kernels": {name: {"source": "k.cu"} for name in ("one", "two")},
        "buffers": {
            role: {name: f"f32[{size}]" for name, size in sizes.items()},
            "output": {"p": "f32[8]", "q": "f32[8]"},
        },
        "gradients": {"g": {"tensors": list(sizes)} | (group or {})} if sizes else {},
        "graphs": graphs if isinstance(graphs, dict) else {"step": graphs},
        "schedule": {"enabled": False},
    }
    return write(directory / "m.json", json.dumps(program | rest))


def built(megaaot, *arguments, **options):
    megaaot("build", manifest(megaaot.directory, *arguments, **options))
    return megaaot.json("inspect", "m.lock")["bundles"][0]


def labels(bundle, graph=0):
    return [node["label"].replace("all_reduce ", "") for node in bundle["graphs"][graph]["nodes"]]


def edges(bundle):
    return {(edge["from"], edge["to"]) for edge in bundle["graphs"][0]["edges"]}


def buckets(bundle):
    return bundle["schedule"]["gradients"][0]["buckets"]


@pytest.mark.parametrize(
    ("sizes", "cap", "before", "after"),
    [
        ([1] * 8, 4, [4, 4], [4, 4]),
        ([4] * 4, 4, [4] * 4, [4] * 4),
        ([4] * 4, 16, [16], [16]),
        ([8, 1], 4, [8, 1], [8, 1]),
        ([3, 3, 3], 4, [3, 3, 3], [6, 3]),
        ([1, 8], 4, [1, 8], [9]),
        ([20, 5, 1], None, [25, 1], [25, 1]),
    ],
)
def test_buckets_close_by_either_rule(megaaot, sizes, cap, before, after):
    # Names, and the list, are in the opposite order to readiness.
    names = [f"g{9 - i}" for i in range(len(sizes))]
    tensors = dict(sorted(zip(names, [size * MIB for size in sizes], strict=True)))
    steps = [launch(f"out {name}") for name in names] + [{"sync": "g"}]
    group = {"bucket_bytes": cap << 20} if cap else {}
    for rule, expected in [({}, before), ({"close": "after_cap"}, after)]:
        bundle = built(megaaot, tensors, steps, group | rule)
        assert [bucket["bytes"] / (1 << 20) for bucket in buckets(bundle)] == expected
        assert [name for bucket in buckets(bundle) for name in bucket["tensors"]] == names
        # The gradients are views, and take no memory of their own.
        assert bundle["memory_bytes"] == (sum(sizes) << 20) + 64


@pytest.mark.parametrize(("pending", "launched"), [("b", 1), ("c", 2), ("a", 0), ("", 3)])
def test_buckets_launch_in_order_as_soon_as_they_can(megaaot, pending, launched):
    first = [launch(f"out {name}") for name in "abc"] + [{"sync": "g"}]
    second = [launch(f"out {name}") for name in "cba" if name != pending]
    second += [{"zero": "p"}, *(launch(f"out {name}") for name in pending), {"sync": "g"}]
    graphs = {"first": first, "second": second}
    bundle = built(megaaot, dict.fromkeys("abc", 4), graphs, {"bucket_bytes": 16})
    assert labels(bundle) == ["one", "bucket 0", "one", "bucket 1", "one", "bucket 2"]
    order = labels(bundle, 1)
    all_buckets = ["bucket 0", "bucket 1", "bucket 2"]
    assert [label for label in order if "bucket" in label] == all_buckets
    assert [b for b in order[: order.index("memset p")] if "bucket" in b] == all_buckets[:launched]


def test_a_gradient_is_ready_after_its_last_use_and_its_reader_waits_for_its_bucket(megaaot):
    backward = [launch("out tied"), launch("out b"), launch("inout tied"), launch("in tied")]
    steps = [*backward, {"sync": "g"}, launch("inout b"), launch("in tied")]
    bundle = built(megaaot, {"tied": 4, "b": 4}, steps, {"bucket_bytes": 16})
    assert [bucket["tensors"] for bucket in buckets(bundle)] == [["b"], ["tied"]]
    assert labels(bundle) == ["one", "one", "bucket 0", "one", "one", "bucket 1", "one", "one"]
    assert edges(bundle) == {(1, 2), (0, 3), (3, 4), (2, 5), (4, 5), (2, 6), (5, 7)}


def test_unused_gradients_are_named_and_hold_nothing_up(megaaot):
    steps = [launch("out a"), {"sync": "g"}, launch("in idle")]
    bundle = built(megaaot, {"a": 4, "idle": 4}, steps)
    assert bundle["schedule"]["gradients"][0]["unused"] == ["idle"]
    assert [bucket["tensors"] for bucket in buckets(bundle)] == [["a"]]
    assert labels(bundle) == ["one", "bucket 0", "memset idle", "one"]
    assert "\n  unused: idle\n" in megaaot("inspect", "m.lock").stdout
    # The trainer may have filled one that lasts, so that is reduced as it is.
    bundle = built(megaaot, {"a": 4, "idle": 4}, steps, role="state")
    assert [bucket["tensors"] for bucket in buckets(bundle)] == [["idle", "a"]]
    assert labels(bundle) == ["one", "bucket 0", "one"]


def test_a_gradient_that_one_graph_lacks_is_zero_there(megaaot):
    whole = [launch("out b"), launch("out a"), {"sync": "g"}]
    bundle = built(megaaot, {"a": 4, "b": 4}, {"part": whole[1:], "whole": whole})
    assert [bucket["tensors"] for bucket in buckets(bundle)] == [["b", "a"]]
    assert labels(bundle) == ["memset b", "one", "bucket 0"]


@pytest.mark.parametrize(
    ("hook", "order", "type_", "reduction"),
    [
        ("average", ["one", "bucket 0"], "f32", "average"),
        ("sum", ["one", "bucket 0"], "f32", "sum"),
        ("bf16", ["one", "~to_bf16", "~wire0", "~from_bf16"], "bf16", "average"),
    ],
)
def test_built_in_hooks(megaaot, hook, order, type_, reduction):
    bundle = built(megaaot, {"a": 2000}, [launch("out a"), {"sync": "g"}], {"hook": hook})
    assert labels(bundle) == order
    assert edges(bundle) == {(i, i + 1) for i in range(len(order) - 1)}
    [found] = [node["collective"] for node in bundle["graphs"][0]["nodes"] if "collective" in node]
    wanted = {"kind": "all_reduce", "communicator": "world", "count": 2000, "ranks": 0}
    assert found == wanted | {"type": type_, "reduction": reduction}


def test_a_users_hook_runs_on_each_bucket_once_its_other_tensors_are_ready(megaaot):
    group = {
        "bucket_bytes": 1,
        "before": launch("inout bucket, in p", grid="bucket_length"),
        "after": launch("inout bucket"),
    }
    steps = [launch("out a"), {"zero": "p"}, {"zero": "q"}, launch("out b"), {"sync": "g"}]
    bundle = built(megaaot, {"a": 5, "b": 7}, steps, group)
    early, late = ["one", "memset p", "two", "bucket 0"], ["memset q", "one", "two", "bucket 1"]
    assert labels(bundle) == [*early, *late, "one", "one"]
    assert [bundle["graphs"][0]["nodes"][i]["grid"][0] for i in (2, 6)] == [5, 7]
    assert {(2, 3), (6, 7), (3, 8), (7, 9)} <= edges(bundle)


def test_no_sync_makes_a_graph_of_the_backward(megaaot):
    steps = [launch("inout a"), {"sync": "g", "no_sync": "add"}, launch("in a"), {"zero": "a"}]
    bundle = built(megaaot, {"a": 4}, steps, role="state")
    assert [graph["name"] for graph in bundle["graphs"]] == ["add", "step"]
    assert labels(bundle, 0) == ["one"]
    assert labels(bundle, 1) == ["one", "bucket 0", "one", "memset a"]


def test_collectives_have_one_order_across_communicators(megaaot):
    steps = [{"all_reduce": "inout p"}, {"broadcast": "inout q", "communicator": "row", "root": 3}]
    bundle = built(megaaot, {}, steps, dims={"row_size": 4})
    assert edges(bundle) == {(0, 1)}
    found = [node["collective"] for node in bundle["graphs"][0]["nodes"]]
    assert [(one["communicator"], one["ranks"], one.get("root")) for one in found] == [
        ("world", 0, None),
        ("row", 4, 3),
    ]


def test_even_reordering_keeps_buckets_in_order(megaaot):
    steps = [launch("out p", flops=6e11), launch("out a"), launch("out q", flops=6e11)]
    steps += [launch("out b"), {"sync": "g"}]
    schedule = {"reorder_collectives": True, "group_collectives": True}
    bundle = built(megaaot, {"a": 4, "b": 1 << 28}, steps, schedule=schedule)
    assert labels(bundle) == ["one", "bucket 0", "one", "bucket 1", "one", "one"]


def test_inspect_shows_the_schedule(megaaot):
    steps = [launch("out q", flops=6e10), {"all_reduce": "inout p"}, launch("in p")]
    bundle = built(megaaot, {}, steps, schedule={})
    assert labels(bundle) == ["p", "one", "one"]
    # Twice (6.6 us, 14 hops of 0.6 us, and next to no bytes), against 2 us and 6e10 operations.
    assert bundle["schedule"]["graphs"] == [
        {
            "name": "step",
            "compute_us": 104,
            "exposed_us": {"before": 30, "after": 0},
            "peak_bytes": {"before": 64, "after": 64},
            "collectives": [
                {
                    "node": 0,
                    "ranks": 8,
                    "source": "model",
                    "us": 30,
                    "cover_us": {"before": 0, "after": 102},
                    "launch": {"passed": 1, "stop": "covered"},
                    "wait": {"passed": 0, "stop": "covered"},
                }
            ],
        }
    ]
    text = " ".join(megaaot("inspect", "m.lock").stdout.split())
    assert "0 all_reduce p (sum) of f32[8] on 'world'" in text
    assert "exposed 30.0 before, 0.0 after peak memory 64 B before, 64 B after" in text
    assert "0 8 model 30.0 0.0 102.0 1 covered 0 covered" in text


@pytest.mark.parametrize(
    ("kind", "ranks", "microseconds"),
    [
        ("all_reduce", 4, 6.6 + 6 * 0.6 + 1.5 * 400),
        ("all_reduce", 16, 6.6 + 30 * 2.7 + 30 / 16 * 2400),
        ("all_gather", 4, 6.6 + 3 * 0.6 + 0.75 * 400),
        ("reduce_scatter", 4, 6.6 + 3 * 0.6 + 0.75 * 400),
        ("broadcast", 4, 6.6 + 3 * 0.6 + 400),
    ],
)
def test_the_model_is_a_ring(megaaot, kind, ranks, microseconds):
    # 120 MB take 400 us on the bus, and 2,400 on the network.
    tensors = {"state": {"all": "f32[30_000_000]", "part": "f32[30_000_000 / world_size]"}}
    sides = {"all_gather": "in part, out all", "reduce_scatter": "in all, out part"}
    steps = [{kind: sides.get(kind, "inout all")}]
    rest = {"dims": {"world_size": ranks}, "schedule": {"collective_multiplier": 1}}
    graph = built(megaaot, {}, steps, buffers=tensors, **rest)["schedule"]["graphs"][0]
    assert graph["collectives"][0]["us"] == pytest.approx(microseconds)


def test_a_profile_replaces_the_model_and_is_in_the_revision(megaaot, tmp_path):
    timings = {"format": 1, "kernels": [{"name": "one", "us": 7}]}
    timings["collectives"] = [{"kind": "all_reduce", "ranks": 8, "bytes": 32, "us": 50}]
    profile = write(tmp_path / "times.json", json.dumps(timings))
    steps = [launch("out p"), {"all_reduce": "inout p"}, {"broadcast": "inout p"}]
    bundle = built(megaaot, {}, steps, schedule={"profile": "times.json"})
    graph = bundle["schedule"]["graphs"][0]
    assert graph["compute_us"] == 7
    assert [(one["source"], one["us"]) for one in graph["collectives"]] == [
        ("profile", 100),
        ("model", 21.6),
    ]
    profile.write_text(json.dumps(timings, indent=2, sort_keys=True))
    assert megaaot.json("build", "m.json")["revision"] == bundle["revision"]
    edit(profile, "50", "51")
    assert megaaot.json("build", "m.json")["revision"] != bundle["revision"]
    edit(profile, '"ranks": 8', '"ranks": 16')
    assert "set `ranks: 16` under `schedule`" in megaaot("build", "m.json", code=2).stderr


def test_every_option_is_in_the_revision(megaaot, tmp_path):
    schedules = {"enabled": False, "ranks": 2, "move_limit": 1, "sink_limit": 1}
    switches = ["reorder_collectives", "group_collectives", "sink_past_collectives", "recheck"]
    factors = ["memory_budget", "extra_cover", "collective_multiplier", "compute_multiplier"]
    rates = ["bus_bandwidth", "network_bandwidth", "memory_bandwidth", "flop_rate"]
    schedules |= dict.fromkeys(switches, True) | dict.fromkeys(factors, 3)
    schedules |= dict.fromkeys(rates, 1e9)
    wired = {"before": launch("in bucket, out wire"), "after": launch("in wire, out bucket")}
    groups = [{"hook": "sum"}, {"hook": "bf16"}, {"close": "after_cap"}, {"bucket_bytes": 9}]
    groups += [{"communicator": "c"}, {"before": launch("in bucket")}]
    groups += [{"after": launch("in bucket")}, wired | {"wire": "f16"}, wired | {"wire": "bf16"}]
    lasts = [{"all_reduce": "inout p"}, {"all_reduce": "inout p", "reduction": "max"}]
    lasts += [{"all_reduce": "inout p", "communicator": "c"}, {"all_reduce": "in p, out q"}]
    lasts += [{"broadcast": "inout p"}, {"broadcast": "inout p", "root": 1}]
    lasts += [launch("in a"), launch("in a", flops=1)]
    cases = [({name: value}, {}, lasts[0]) for name, value in schedules.items()]
    cases += [({}, group, lasts[0]) for group in groups] + [({}, {}, last) for last in lasts]
    revisions = set()
    for schedule, group, last in cases:
        steps = [launch("out a"), {"sync": "g"}, last]
        path = manifest(tmp_path, {"a": 4}, steps, group, schedule=schedule)
        revisions.add(megaaot.json("build", path)["revision"])
    assert len(revisions) == len(cases)


SYNC = [launch("out a"), {"sync": "g"}]
GATHER = {"all_gather": "in a, out p"}


@pytest.mark.parametrize(
    ("steps", "options", "message"),
    [
        ([*SYNC, GATHER], {"dims": {"world_size": 4}}, "must have exactly 4 times the elements"),
        ([*SYNC, GATHER], {"dims": {"world_size": 0}}, "world_size is 0; a communicator has"),
        ([*SYNC, {"all_reduce": "in a, out p"}], {}, "all_reduce needs as many elements in each"),
        (
            [*SYNC, {"broadcast": "inout p", "root": 2}],
            {"dims": {"world_size": 2}},
            "root is 2; it must be from 0 to 1",
        ),
        (SYNC, {"buffers": {"state": {"a": "i16[4]"}}}, "all_reduce can't reduce i16"),
        (SYNC[::-1], {}, "no step before this makes a gradient of 'g'"),
        (SYNC[::-1], {"role": "state"}, "'a' is first written after its sync"),
        (
            [SYNC[0], launch("inout w, in a"), SYNC[1]],
            {"buffers": {"scratch": {"a": "f32[4]"}, "parameter": {"w": "f32[4]"}}},
            "this updates 'w' from 'a' before its sync",
        ),
        ([launch("inout a"), SYNC[1]], {}, "'a' is read before this graph writes it"),
        (SYNC, {"group": {"bucket_bytes": 0}}, "bucket_bytes is 0"),
        (SYNC, {"group": {"after": launch("i32 1")}}, "argument 1 of 'one' is 8 bytes"),
        (SYNC, {"schedule": {"memory_budget": 20}}, "is a fraction, such as 0.2 for 20%"),
        (SYNC, {"schedule": {"bus_bandwidth": 300}}, "such as 300e9"),
        (SYNC, {"schedule": {"recheck": 1}}, "recheck must be true or false"),
        ([launch("out a", flops=-1), SYNC[1]], {}, "flops is -1"),
    ],
)
def test_mistakes_that_show_with_the_values(megaaot, tmp_path, steps, options, message):
    error = megaaot("build", manifest(tmp_path, {"a": 4}, steps, **options), code=2).stderr
    assert message in error
    assert "m.json:1:" in error


def test_the_example_loads_on_ranks_and_starts_them_alike(megaaot, tmp_path):
    """On the fake driver, which moves data but runs no kernel."""
    megaaot.env["LD_LIBRARY_PATH"] = str(megaaot.top / "tests/fake")
    weights = np.arange(3 * 640, dtype=np.float32).reshape(3, 10, 64)
    inputs = {"x": np.zeros((448, 64), "f4"), "labels": np.zeros(448, "i4"), "rate": np.float32(0)}
    for name, value in (inputs | {f"w{rank}": weights[rank] for rank in range(3)}).items():
        np.save(tmp_path / f"{name}.npy", value)
    files = [f"--in={name}={name}.npy" for name in inputs] + ["--in=w=w%r.npy", "--out=w=w%r.npy"]
    options = [f"--shared={BUNDLES}/shared", "--set=batch=448", "--graph=start", "--id-file=id"]
    run_ranks(megaaot, 3, "run", f"{BUNDLES}/parallel.lock", *options, *files)
    assert all((np.load(tmp_path / f"w{rank}.npy") == weights[0]).all() for rank in range(3))


END = {"sync": "g"}
MAKE_BOTH = [launch("out a"), launch("out b")]
HANDOVER = {"before": [launch("in bucket, out p")], "after": [launch("in p, inout bucket")]}


@pytest.mark.parametrize(
    ("graphs", "options", "cause"),
    [
        ([{"zero": "a, b"}, launch("inout a"), END, launch("out b")], {}, "nothing makes 'b'"),
        ([END, launch("inout a")], {"role": "state"}, "nothing makes 'a' before its sync"),
        (
            {"step": [*MAKE_BOTH, END], "other": [launch("out a"), launch("in a, inout w")]},
            {},
            "which this graph makes and never shares",
        ),
        (
            {"first": [launch("out a")], "step": [launch("out b"), END, launch("in a, inout w")]},
            {},
            "another graph syncs and reads 'a'",
        ),
        (
            [launch("inout a[:4]"), launch("out a[4:]"), END | {"no_sync": "add"}],
            {"role": "state"},
            "this overwrites what graph 'add' has accumulated",
        ),
        ([*MAKE_BOTH, END, {"all_reduce": "inout a"}], {}, "`sync: g` already reduces 'a'"),
        ([*MAKE_BOTH, END], {"group": HANDOVER | {"bucket_bytes": 32}}, "the last one's 'p'"),
        (
            [launch("inout a"), END | {"no_sync": "add"}, launch("inout b"), {"sync": "h"}],
            {"role": "state", "gradients": {"g": {"tensors": "a"}, "h": {"tensors": "b"}}},
            "no_sync goes on a graph's only sync step",
        ),
    ],
)
def test_what_would_leave_the_ranks_unlike_is_refused(megaaot, graphs, options, cause):
    path = manifest(megaaot.directory, {"a": 8, "b": 8}, graphs, **options)
    program = json.loads(path.read_text())
    program["buffers"]["parameter"] = {"w": "f32[8]"}
    assert cause in megaaot("build", write(path, json.dumps(program)), code=2).stderr


def test_a_hook_may_hand_a_value_over_in_one_bucket_but_not_through_a_variable(megaaot):
    path = manifest(megaaot.directory, {"a": 8, "b": 8}, [*MAKE_BOTH, END], HANDOVER)
    megaaot("build", path)
    variable = "__device__ float scale;\n" + SOURCE.replace("{}", "{ scale += 1; }")
    write(megaaot.directory / "k.cu", variable)
    assert "could run before the step on line 1 has set" in megaaot("build", path, code=2).stderr
