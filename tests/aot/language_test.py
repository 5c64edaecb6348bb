"""What slices, layers and launch attributes become in a bundle, and how examples/gpt2 builds."""

import json
import random
import resource
import shutil

import pytest

SMALL = [f"--set={v}" for v in ("depth=2", "heads=1", "vocabulary=256", "sequence=64")]


def build(megaaot, steps, buffers, source="__global__ void k(const float *, float *) {}", **rest):
    """The bundle of a manifest with one graph."""
    (megaaot.directory / "k.cu").write_text(source)
    manifest = {"name": "m", "kernels": {"k": {"source": "k.cu"}}, "buffers": buffers}
    (megaaot.directory / "m.json").write_text(
        json.dumps(manifest | rest | {"graphs": {"g": steps}})
    )
    megaaot("build", "m.json")
    return megaaot.json("inspect", "m.lock")["bundles"][0]


def k(source, target, **rest):
    return {"launch": f"k(in {source}, out {target})", "grid": 1, "block": 1} | rest


def ancestors(graph):
    found = [set() for _ in graph["nodes"]]
    for edge in graph["edges"]:
        found[edge["to"]] |= found[edge["from"]] | {edge["from"]}
    return found


def test_steps_are_ordered_exactly_where_their_ranges_conflict(megaaot):
    chance = random.Random(0)

    def stretch():
        row, first = chance.randrange(6), chance.randrange(8)
        end = chance.randint(first + 1, 8)
        return f"x[{row}, {first}:{end}]", set(range(8 * row + first, 8 * row + end))

    uses = [(stretch(), stretch()) for _ in range(60)]
    bundle = build(megaaot, [k(a[0], b[0]) for a, b in uses], {"state": {"x": "f32[6, 8]"}})
    expected = []
    for (_, reads), (_, writes) in uses:
        earlier = list(enumerate(uses[: len(expected)]))
        direct = [i for i, (a, b) in earlier if b[1] & (reads | writes) or a[1] & writes]
        expected.append(set(direct).union(*(expected[i] for i in direct)))
    assert ancestors(bundle["graphs"][0]) == expected


def test_scratch_must_be_written_wherever_it_is_read(megaaot):
    buffers = {"state": {"x": "f32[4]"}, "scratch": {"s": "f32[2, 4]"}}
    build(megaaot, [k("x", "s[0]"), k("x", "s[1]"), k("s", "x")], buffers)
    with pytest.raises(AssertionError, match="part of 's' is read before this graph writes it"):
        build(megaaot, [k("x", "s[0]"), k("s", "x")], buffers)
    with pytest.raises(AssertionError, match="'s' is read before"):
        build(megaaot, [k("x", "s[0]"), k("s[1]", "s[1]")], buffers)


@pytest.mark.parametrize(
    ("written", "read", "is_right"),
    [
        (["s[:, :2]"], "s[:, :2]", True),
        (["s[:, :2]", "s[:, 2:]"], "s", True),
        (["s[0]", "s[1:, 1:]"], "s[:, 1:3]", True),
        (["s[:, :2]"], "s[:, 2:]", False),
        (["s[:, :2]"], "s[:, :3]", False),
        (["s[:, :2]"], "s[1]", False),
        (["s[0]"], "s[:, :2]", False),
        (["s[:, 0]", "s[:, 3]"], "s", False),
        (["s[:, 0]", "s[:, 0]", "s[:, 2:]"], "s", False),
        (["s[:, :2]", "s[:, 1:3]", "s[:2, 3]"], "s[:, 1:]", False),
        (["s[:, :2]", "s[:, 1:3]", "s[:2, 3]", "s[1:, 2:]"], "s[:, 1:]", True),
        (["s[0]", "s[2]", "s[:, 0]", "s[:, 3]", "s[1, 1]"], "s", False),
        (["s[0]", "s[2]", "s[:, 0]", "s[:, 3]", "s[1, 1:3]"], "s", True),
    ],
)
def test_the_gaps_of_a_slice_of_scratch_are_neither_written_nor_read(
    megaaot, written, read, is_right
):
    buffers = {"state": {"x": "f32[4]"}, "scratch": {"s": "f32[3, 4]"}}
    steps = [*(k("x", name) for name in written), k(read, "x")]
    if is_right:
        build(megaaot, steps, buffers)
    else:
        with pytest.raises(AssertionError, match="'s' is read before this graph writes it"):
            build(megaaot, steps, buffers)


def test_many_slices_with_gaps_are_checked_in_linear_time(megaaot):
    """A search of all the earlier steps for each read takes over a minute."""
    count, part = 40_000, "s[i, :, :2]"
    buffers = {"state": {"x": "f32[4]"}, "scratch": {"s": f"f32[{count}, 3, 4]"}}
    steps = [{"repeat": count, "as": "i", "steps": [one]} for one in (k("x", part), k(part, "x"))]
    manifest = {"name": "m", "kernels": {"k": {"source": "k.cu"}}, "buffers": buffers}
    (megaaot.directory / "k.cu").write_text("__global__ void k(const float *, float *) {}")
    (megaaot.directory / "m.json").write_text(json.dumps(manifest | {"graphs": {"step": steps}}))
    megaaot("build", "m.json", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_CPU, (40, 40)))


@pytest.mark.parametrize(("source", "copies"), [("x[i]", 1), ("x[0]", 4)])
def test_a_layers_scratch_is_shared_along_a_chain_but_not_across_branches(megaaot, source, copies):
    layer = {
        "buffers": {"scratch": {"t": "f32[1024]"}},
        "routines": {"go(in a, out b)": [k("a", "t"), k("t", "b")]},
    }
    steps = [{"repeat": 4, "as": "i", "steps": [{"run": f"p[i].go(in {source}, out x[i + 1])"}]}]
    parts = {"layers": {"l": layer}, "parts": {"p": "l[4]"}}
    bundle = build(megaaot, steps, {"state": {"x": "f32[5, 4]"}}, **parts)
    (graph,) = bundle["graphs"]
    assert bundle["memory_bytes"] == 80 + 4096 * copies
    assert len(graph["edges"]) == (7 if copies == 1 else 4)
    assert graph["blocks"] == [{"name": f"p.{i}.go", "first": 2 * i, "count": 2} for i in range(4)]


def test_collectives_take_slices_and_marks_follow_the_schedule(megaaot):
    steps = [k("x[0]", "x[1]"), k("x[1]", "x[2]", programmatic=True), {"all_reduce": "inout x[3]"}]
    (graph,) = build(megaaot, steps, {"state": {"x": "f32[4, 8]"}})["graphs"]
    assert graph["nodes"][0]["collective"]["count"] == 8, "it should have moved to the start"
    assert graph["edges"] == [{"from": 1, "to": 2, "kind": "programmatic"}]


@pytest.fixture
def launches(megaaot):
    shutil.copytree(
        megaaot.top / "tests/programs/launches",
        megaaot.directory,
        dirs_exist_ok=True,
        copy_function=shutil.copyfile,
    )
    return megaaot.directory / "launches.yaml"


def test_launch_attributes_and_their_mistakes(megaaot, launches):
    megaaot("build", launches)
    bundles = megaaot.json("inspect", "launches.lock")["bundles"]
    graphs = {bundle["config"]["feature"]: bundle["graphs"][0] for bundle in bundles}
    assert graphs["cluster"]["nodes"][0]["cluster"] == [4, 1, 1]
    assert graphs["cooperative"]["nodes"][0]["cooperative"]
    assert ancestors(graphs["globals"]) == [set(), {0}, {0, 1}, {0, 1, 2}]

    text = launches.read_text()
    for old, new, message in [
        ("i32 60}", "i32 60, i64 0}", "argument 2 of 'line' is 64 bytes, and this struct is 72"),
        ("f32 0.25", "{f32 0.25}", "argument 3 of 'line' is a float, and this is a struct"),
        ("i8 100", "null", "argument 1 of 'line' is 1 byte, and this null pointer is 8"),
        ("cluster: blocks", "cluster: 3", "this cluster needs a multiple of 3"),
        ("cluster: 16", "cluster: 16, 2", "the cluster has 32 blocks"),
        ("symbol: coefficients", "symbol: coeficients", "did you mean 'coefficients'?"),
        ('"f32[3]"', '"f32[4]"', "the variable 'coefficients' has 12 bytes, and f32[4] has 16"),
        ("[1, 0.5, blocks]", "[1, 2]", "'terms' has 3 elements, and this gives 2"),
        ("in x[0], out y[1]", "in x[0], out terms", "'terms' is __constant__"),
        ("as plain", "as plane", "did you mean 'plain'?"),
        ("x[1:, 8:48]", "x[1]", "this is f32[64], and the box of 'plain' has 2 sizes"),
        ("x[1:, 8:48]", "x[:, 1:]", "it must start at a multiple of 16 bytes"),
        ("{box: [8, 32]}", "{box: [8, 30]}", "a row of the box has 120 bytes"),
        ("swizzle: 128", "swizzle: 64", "more than the swizzle's 64"),
        ("swizzle: 128", "swizzle: 100", "it must be 0, 32, 64 or 128"),
        ("out y[9]", "out y[9, 1:]", "this copies f32[8, 8] to f32[63]"),
        ("in x[i], out y[15 - i]", "in y[i], out y[2]", "both sides are in one stretch of 'y'"),
        ("out y[9]", "out y[:4, :16]", "their rows differ in length"),
    ]:
        assert old in text
        launches.write_text(text.replace(old, new))
        assert message in megaaot("build", launches, code=2).stderr


def test_what_an_older_target_lacks_is_refused(megaaot):
    for key, value in {"cluster": 2, "programmatic": True}.items():
        steps = [k("x", "x", grid=2, **{key: value})]
        with pytest.raises(AssertionError, match="needs sm_90 or later; take sm_80 out"):
            build(megaaot, steps, {"state": {"x": "f32[4]"}}, arch="sm_80")


def test_gpt2_compiles_nothing_again_for_other_batch_sizes(megaaot):
    manifest = megaaot.top / "examples/gpt2/gpt2.yaml"
    first = megaaot.json("build", manifest, *SMALL, "--set=batch=17")
    (bundle,) = megaaot.json("inspect", "gpt2.lock")["bundles"]
    assert first["compiled"] == len(bundle["modules"])
    graphs = {graph["name"]: graph for graph in bundle["graphs"]}
    assert list(graphs) == ["accumulate", "eval", "init", "train"]
    assert [block["name"] for block in graphs["accumulate"]["blocks"]] == [
        *("first_norm.forward", "blocks.0.forward", "blocks.1.forward"),
        *("blocks.1.backward", "blocks.0.backward", "first_norm.backward"),
    ]
    (group,) = bundle["schedule"]["gradients"]
    weights = [t["name"] for t in bundle["tensors"] if t["role"] == "parameter"]
    shared = [name for bucket in group["buckets"] for name in bucket["tensors"]]
    assert sorted(shared) == sorted(name.replace(".value", ".gradient") for name in weights)
    assert (len(weights), group["unused"]) == (28, [])

    batches = "--set=batch=" + ",".join(map(str, range(1, 17)))
    others = megaaot.json("build", manifest, *SMALL, batches)
    assert [bundle["status"] for bundle in others["bundles"]] == 16 * ["built"]
    assert others["compiled"] == 0

    # With one kernel that does depend on the batch, that one is compiled for each.
    edited = megaaot.directory / "edited.yaml"
    old = "count_step: {source: megaaot/adamw.cu"
    edited.write_text(
        manifest.read_text().replace(old, "count_step: {source: count.cu, defines: {N: rows}")
    )
    (megaaot.directory / "count.cu").write_text("__global__ void count_step(int *n) { *n += N; }")
    # What is left of its old module is compiled once.
    assert megaaot.json("build", edited, *SMALL, batches)["compiled"] == 16 + 1


def test_the_trainer_refuses_what_it_cannot_train_on(megaaot):
    """On the fake driver, since each is found before the first launch."""
    bundles = megaaot.top / "tests/programs/gpt2_small"
    megaaot.program = megaaot.top / "examples/gpt2/train"
    megaaot.env |= {
        "LD_LIBRARY_PATH": megaaot.top / "tests/fake",
        "MEGAAOT_SHARED": bundles / "shared",
    }
    first = "blocks.0.attention.proj.bias.half"
    files = {"text": 258 * "a", "short": 257 * "a", "empty": ""}
    start = f"gpt2 with 4 heads\n{first} bf16 1"
    files |= {"wider": f"{start} 768\n", "cut": f"{start} 256\nab", "split": "gpt2 with 2 heads\n"}
    for name, text in files.items():
        (megaaot.directory / name).write_text(text)
    for words, message in [
        ("absent", "cannot read absent"),
        ("empty", "empty is empty"),
        ("short", "short has 257 tokens, and this sequence length needs 258"),
        ("text --steps=1e3", "--steps takes an integer"),
        ("text --rate=0,1", "--rate takes a number"),
        ("text --micro-batches=3", "micro_batches"),
        ("text --resume", "--resume needs --checkpoint"),
        ("text --checkpoint=cut", "cut exists; add --resume"),
        ("text --checkpoint=nowhere/saved", "cannot write nowhere/saved.partial"),
        ("text --checkpoint=cut --resume", f"cut ends inside '{first}'"),
        ("text --checkpoint=split --resume", "expected 'gpt2 with 4 heads'"),
        ("text --checkpoint=wider --resume", "wider is not a checkpoint of this model"),
    ]:
        assert message in megaaot(bundles / "plain.lock", *words.split(), code=1).stderr


SQUARES = {"a": "f32[2, 3, 8, 8]", "b": "f32[3, 2, 8, 8]", "c": "f32[2, 3, 8, 8]", "d": "f32[8, 8]"}
HOOKED = {"launch": "k(in bucket, out bucket)", "grid": 1, "block": 1}
SCALE = {"scale": {"kernel": "k", "type": "f32[]"}}


@pytest.mark.parametrize(
    ("steps", "rest", "cause"),
    [
        ([{"matmul": "c = a @ b"}], {}, "must have the same leading axes"),
        (
            [{"matmul": "d = w @ w"}, {"matmul": "w += d @ d"}, {"sync": "g"}],
            {"gradients": {"g": {"tensors": "d"}}},
            "this updates 'w' from 'd' before its sync",
        ),
        (
            [{"matmul": "d = w @ w"}, {"copy": "in w[0, 0], out scale"}, {"sync": "g"}],
            {"gradients": {"g": {"tensors": "d", "before": HOOKED}}, "globals": SCALE},
            "has set a variable of its module",
        ),
        (
            [k("w", "d")],
            {
                "kernels": {
                    "k": {"source": "k.cu"},
                    "twin": {"source": "k.cu", "entry": "k", "defines": {"A": 1}},
                },
                "globals": SCALE,
            },
            "'twin' has other defines or options than 'k'",
        ),
        (
            [{"launch": "count_step(inout n)", "grid": 1, "block": 1, "programmatic": True}],
            {"kernels": {"count_step": {"source": "megaaot/adamw.cu"}}},
            "the library's kernels don't wait",
        ),
    ],
)
def test_what_would_run_and_be_wrong_is_refused(megaaot, steps, rest, cause):
    source = "__constant__ float scale;\n__global__ void k(const float *, float *y) { *y = scale; }"
    buffers = {"state": SQUARES | {"n": "i32[]"}, "parameter": {"w": "f32[8, 8]"}}
    with pytest.raises(AssertionError, match=cause):
        build(megaaot, steps, buffers, source, **rest)
