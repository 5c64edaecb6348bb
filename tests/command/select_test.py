"""`megaaot fetch` and `megaaot inspect`, and how their options choose bundles."""

import json

import pytest
from helpers import edit, keys, small


@pytest.fixture
def built(megaaot, tmp_path):
    """Six bundles, listed in small.lock."""
    values = "dims: {n: [2, 8]}\nconfig: {rate: 0.5}\narch: [sm_80, sm_90, sm_90a]"
    result = megaaot.json("build", small(tmp_path, grid="n", rest=values))
    megaaot.events()
    return result


@pytest.mark.parametrize("command", ["fetch", "inspect"])
def test_options_choose_bundles(megaaot, built, command):
    def chosen(*options):
        bundles = megaaot.json(command, *options)["bundles"]
        return [(bundle["arch"], bundle["dims"]["n"]) for bundle in bundles]

    assert keys(megaaot.json(command, "small.lock")) == keys(built)
    assert chosen("small.lock", "--set", "n=8") == [("sm_80", 8), ("sm_90", 8), ("sm_90a", 8)]
    assert chosen("small.lock", "--arch", "sm_86") == [("sm_80", 2), ("sm_80", 8)]
    assert chosen("small.lock", "--arch", "sm_90a", "--set", "n=2") == [("sm_90a", 2)]
    assert chosen("small.lock", "--set", "rate=5e-1", "--set", "n=2", "--arch=80") == [("sm_80", 2)]
    assert chosen(keys(built)[1]) == [("sm_80", 8)]
    assert "works only with a lock" in megaaot(command, keys(built)[0], "--arch=80", code=2).stderr
    assert "did you mean 'rate'?" in megaaot(command, "small.lock", "--set=rat=1", code=2).stderr


@pytest.mark.parametrize("command", ["fetch", "inspect"])
def test_a_miss_names_the_field_that_differs(megaaot, built, command):
    for options, field, detail in [
        ("--set n=7", "n", "(wanted 7, found 8)"),
        ("--set n=2 --set rate=0.25", "rate", "(wanted 0.25, found 0.5)"),
        ("--set rate=0.25", "rate", "(wanted 0.25, found 0.5)"),
        ("--arch sm_120", "target", "(wanted sm_120, found sm_"),
    ]:
        error = megaaot(command, "small.lock", *options.split(), code=3).stderr
        assert f"differs in {field} {detail}" in error
        assert megaaot.events("aot_cache_miss")[0]["attributes"]["fields"] == [field]
    assert "there is no bundle" in megaaot(command, "0" * 32, code=3).stderr


def test_bundles_from_an_earlier_build_of_the_revision_are_found(megaaot, built):
    megaaot("build", "small.yaml", "--set", "rate=0.25", "--set", "n=2,8", "--arch", "sm_80")
    assert keys(megaaot.json("fetch", "small.lock", "--set", "rate=0.5")) == keys(built)[:2]


def test_a_miss_after_an_edit_names_the_revision(megaaot, built, tmp_path):
    edit(tmp_path / "small.yaml", "block: 32", "block: 64")
    megaaot("build", "small.yaml", "--cache", "other", "--arch", "sm_80")
    error = megaaot("fetch", "small.lock", code=3).stderr
    assert f"found {built['revision']})" in error
    assert "differs in revision" in error


def test_fetch_tells_of_every_bundle(megaaot, built):
    megaaot("build", "small.yaml", "--cache", "other", "--arch", "sm_80", "--lock", "other.lock")
    text = megaaot("fetch", "small.lock", "--cache", "other", code=3)
    statuses = ["cached"] * 2 + ["missing"] * 4
    assert [line.split()[:2] for line in text.stdout.splitlines()] == [
        list(pair) for pair in zip(statuses, keys(built), strict=True)
    ]
    assert "4 of 6 bundles could not be fetched" in text.stderr
    result = json.loads(megaaot("fetch", "small.lock", "--cache", "other", "--json", code=3).stdout)
    assert [bundle["status"] for bundle in result["bundles"]] == statuses
    assert "differs in target" in result["bundles"][-1]["error"]


def test_a_bundle_that_is_not_the_locked_one_is_refused(megaaot, built, tmp_path):
    edit(tmp_path / "small.lock", built["bundles"][0]["digest"], "0" * 32)
    assert megaaot("fetch", "small.lock", code=4).stdout.startswith("refused")
    assert "small.lock expects" in megaaot("inspect", "small.lock", code=4).stderr


def test_inspect_shows_the_plan(megaaot, regression):
    (built,) = megaaot.json("build", regression, "--set", "batch=8")["bundles"]
    no_toolkit = {"MEGAAOT_TOOLKIT": "absent"}
    (bundle,) = megaaot.json("inspect", "regression.lock", env=no_toolkit)["bundles"]
    assert all(bundle[name] == built[name] for name in built if name != "status")
    x = {"name": "x", "role": "input", "type": "f32", "shape": [8, 64], "bytes": 2048}
    assert x in bundle["tensors"]
    (graph,) = bundle["graphs"]
    assert [(node["label"], node.get("grid")) for node in graph["nodes"]] == [
        ("memset loss", None),
        ("forward", [8, 1, 1]),
        ("weight_gradient", [64, 10, 1]),
        ("sgd", [3, 1, 1]),
    ]
    lines = [" ".join(line.split()) for line in megaaot("inspect", built["key"]).stdout.split("\n")]
    assert {
        f"key {built['key']}",
        "dim batch 8",
        "x input f32[8, 64] 2.0 KiB",
        "graph step: 4 nodes, 3 edges",
        "3 sgd grid 3,1,1 block 256,1,1 after 2",
    } <= set(lines)
