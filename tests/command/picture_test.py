"""`inspect --dot` and `--svg`: what is folded, and what Graphviz makes of it."""

import html
import itertools
import random
import re
import shutil
from xml.etree import ElementTree

import pytest
from helpers import small

from tests.promises.recording import record

needs_graphviz = pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")

ADD = (
    "_ZN2at6native29vectorized_elementwise_kernel"
    "ILi4ENS0_15CUDAFunctor_addIfEESt5arrayIPcLm3EEEEviT0_T1_"
)
NORM = "_ZN2at6native12_GLOBAL__N_128vectorized_layer_norm_kernelIffEEviT0_PKT_"
QKV, OUT, UP, DOWN = (
    f"nvjet_tst_{size}x128_64x4_1x2_h_bz_coopA_TNN" for size in (256, 192, 320, 128)
)
FORWARD = [NORM, QKV, "flash_fwd", OUT, ADD, NORM, UP, "gelu", DOWN, ADD]
BACKWARD = [f"backward_{i}" for i in range(9)] + [ADD, *["reduce"] * 6, ADD]


def model(depth):
    return [
        "embed",
        "cast",
        *FORWARD * depth,
        NORM,
        "head",
        "loss",
        *BACKWARD * depth,
        *["adam"] * 23,
    ]


def words(label):
    return " ".join(html.unescape(re.sub("<.*?>", " ", label.replace("&#215;", "x"))).split())


def rows(dot):
    """The nodes that are shown, by number."""
    shown = [words(row).split(" ", 1) for row in re.findall("<td.*?>(.*?)</td>", dot)]
    return {int(number): text for number, text in shown}


def headings(dot):
    return [words(label) for label in re.findall(r"cluster\d+ {\n.*?label=<(.*)>\n", dot)]


def order(dot):
    """The pairs of nodes that an arrow or a box puts next to each other."""
    boxes = {
        name: list(rows(box))
        for name, box in re.findall(r"(n\d+) \[label=<(.*?)</table>", dot, re.DOTALL)
    }
    pairs = {(boxes[a][-1], boxes[b][0]) for a, b in re.findall(r"(n\d+) -> (n\d+)", dot)}
    return pairs | {pair for box in boxes.values() for pair in itertools.pairwise(box)}


def unfold(dot):
    """The titles of all the nodes that the picture stands for."""
    stack = [[]]
    for line in dot.splitlines():
        if line.startswith("subgraph"):
            stack.append([])
        elif line.startswith("fontsize=") and len(stack) > 1:
            stack[-1].append(int((re.search(r"<b>(\d+) &#215;", line) or [0, 1])[1]))
        elif line == "}" and len(stack) > 1:
            repeats, *inside = stack.pop()
            stack[-1] += inside * repeats
        else:
            stack[-1] += [text.split()[0] for text in rows(line).values()]
    return stack[0]


def test_gpt2_fits_on_a_page(megaaot):
    built = megaaot.top / "tests/programs/gpt2_small"
    lock, megaaot.env["MEGAAOT_SHARED"] = built / "plain.lock", built / "shared"
    dot = megaaot("inspect", lock, "--graph=train", "--dot").stdout
    titles = [heading.split(" nodes ")[0] for heading in headings(dot)]
    assert "6 x blocks.0.forward to blocks.5.forward" in titles
    assert "6 x blocks.5.backward to blocks.0.backward" in titles
    assert "76 x each measure" in titles
    assert len(rows(dot)) < 60
    (graph,) = megaaot.json("inspect", lock, "--graph=train")["bundles"][0]["graphs"]
    compute = [node["label"].split()[0] for node in graph["nodes"]]
    riders = ("empty", "all_reduce")
    assert [w for w in unfold(dot) if w not in riders] == [w for w in compute if w not in riders]
    for first, last, inside in re.findall(r"nodes (\d+) to (\d+)(?:, with (\d+) coll)?", dot):
        assert compute[int(first) : int(last) + 1].count("all_reduce") == int(inside or 0)


def test_a_recording_of_a_thousand_nodes_folds_without_blocks(megaaot):
    record(megaaot, model(36))
    dot = megaaot("inspect", "recorded.lock", "--dot").stdout
    assert headings(dot) == [
        "graph step 1002 nodes",
        "36 x nodes 4 to 363",
        "36 x nodes 367 to 978",
        "6 x nodes 377 to 382",
        "23 x nodes 979 to 1001",
    ]
    assert len(rows(dot)) == 30
    assert (
        rows(dot)[4]
        == "vectorized_layer_norm_kernel<float, float> grid 6,1,1 block 64,1,1 shared 128"
    )
    assert rows(dot)[8].startswith(
        "vectorized_elementwise_kernel<4, CUDAFunctor_add<float>, arra... "
    )
    assert dot.count("style=dashed") == 1
    assert (
        "  vectorized_layer_norm_kernel<float, float>  "
        in megaaot("inspect", "recorded.lock").stdout
    )


@pytest.mark.parametrize("seed", range(4))
def test_folding_loses_and_invents_nothing(megaaot, seed):
    chance = random.Random(seed)

    def stretch(depth):
        if depth == 0:
            return [chance.choice("abc")]
        parts = [stretch(chance.randrange(depth)) for _ in range(chance.randint(2, 4))]
        return [word for part in parts for word in part * chance.randint(1, 4)]

    symbols = [word for _ in range(6) for word in stretch(3)]
    record(megaaot, symbols)
    dot = megaaot("inspect", "recorded.lock", "--dot").stdout
    assert unfold(dot) == ["copy", "copy", *symbols]
    assert len(rows(dot)) < len(symbols) / 2


def test_the_arrows_are_the_edges(megaaot, tmp_path):
    step = "    - {launch: 'k(%s)', grid: 1, block: 1}\n"
    megaaot(
        "build", small(tmp_path, rest=step % "out y" + "    - copy: in x, out y\n    - zero: y")
    )
    (graph,) = megaaot.json("inspect", "small.lock")["bundles"][0]["graphs"]
    edges = {(edge["from"], edge["to"]) for edge in graph["edges"]}
    assert (
        order(megaaot("inspect", "small.lock", "--dot").stdout) == edges == {(0, 2), (1, 2), (2, 3)}
    )


def test_too_much_to_draw_is_refused(megaaot):
    chance = random.Random(0)
    record(megaaot, [f"k{chance.randrange(40)}" for _ in range(10_100)])
    result = megaaot("inspect", "recorded.lock", "--dot", code=2)
    assert (result.stdout, "more than 10000 nodes" in result.stderr) == ("", True)


@needs_graphviz
@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("</b><script>&amp;\"'é", "</b><script>&amp;\"'é"),
        ("]", "]"),
        ("\\N\\G\\l\\", "\\N\\G\\l\\"),
        ("a\x1b[2J\n\uffff\udcff", "a\\u001b[2J\\u000a\\uffff\\xff"),
    ],
)
def test_a_name_stays_text_in_svg(megaaot, name, shown):
    record(megaaot, model(2), name)
    svg = ElementTree.fromstring(megaaot("inspect", "recorded.lock", "--svg").stdout)
    texts = [element.text for element in svg.iter("{http://www.w3.org/2000/svg}text")]
    assert shown in [text.strip() for text in texts]
    assert "vectorized_layer_norm_kernel<float, float>" in [text.strip() for text in texts]


def test_only_svg_needs_graphviz(megaaot, tmp_path):
    megaaot("build", small(tmp_path))
    bare = {"PATH": tmp_path}
    assert megaaot("inspect", "small.lock", "--dot", env=bare).stdout.startswith("digraph")
    result = megaaot("inspect", "small.lock", "--svg", env=bare, code=5)
    assert (result.stdout, "install the package graphviz" in result.stderr) == ("", True)
    (tmp_path / "dot").write_text("#!/bin/sh\necho no layout engine; exit 1\n")
    (tmp_path / "dot").chmod(0o755)
    assert "no layout engine" in megaaot("inspect", "small.lock", "--svg", env=bare, code=5).stderr


def test_a_wrong_call_draws_nothing(megaaot, regression):
    megaaot("build", regression)
    for options, cause in [
        (["--dot"], "choose one with --set"),
        (["--dot", "--json"], "only one of"),
        (["--dot", "--set=batch=256", "--graph=stp"], "did you mean 'step'?"),
    ]:
        result = megaaot("inspect", "regression.lock", *options, code=2)
        assert (result.stdout, cause in result.stderr) == ("", True)


def test_memory_is_split_by_use_and_adds_up(megaaot, regression):
    megaaot("build", regression, "--set=batch=8")
    record(megaaot, model(0))
    (built,), (recorded,) = (
        megaaot.json("inspect", f"{name}.lock")["bundles"] for name in ("regression", "recorded")
    )
    for bundle in (built, recorded):
        assert sum(bundle["memory"].values()) == bundle["memory_bytes"]
    for role in ("input", "parameter", "output"):
        assert (
            built["memory"][role]
            == sum(t["bytes"] for t in built["tensors"] if t["role"] == role)
            > 0
        )
    assert {use for use, size in recorded["memory"].items() if size} == {
        "state",
        "scratch",
        "constant",
    }
    assert re.search(
        r"\nmemory: .* on the GPU\n  input +2.0 KiB\n", megaaot("inspect", "regression.lock").stdout
    )
