"""What goes into a key, and that one key always gives the same bytes."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import KERNEL, digests, edit, keys, small, use_scripted_nvrtc, write

# As the NVRTC that ./dev installs builds them. The second goes through every pass.
GOLDEN_COMPILER = "nvrtc 13.0 4b2ee653c9eaa4d1ca9a2c1630448577"
GOLDEN = {
    "regression": {
        "revision": "6bc6ebb3259944d6354fd99b4751ee30",
        "digests": ["9f35553e34bbf6841f3dc7bf72f73877", "89939319760e124975f40a72f3cac70a"],
    },
    "collectives": {
        "revision": "ded7c672f0b124814f58f364e07550b1",
        "digests": ["157ec441bc3efb9e86bce95ea2b252d1", "128259aaab8411b86b7de3c1ae270d58"],
    },
}

FULL = {
    "name": "full",
    "arch": "sm_90",
    "dims": {"n": 4, "unused": 1},
    "config": {"rate": 0.5, "label": "1"},
    "include": ["one", "two"],
    "kernels": {
        "k": {
            "source": "k.cu",
            "entry": "k<{n}>",
            "defines": {"ONE": "n + 1", "TWO": 2},
            "options": ["--std=c++17"],
        },
        "other": {"source": "k.cu", "entry": "k<1>"},
    },
    "buffers": {"input": {"x": "f32[n, 2]"}, "state": {"y": "f32[n]", "spare": "i32[]"}},
    "graphs": {
        "step": [
            {"zero": "y"},
            {"launch": "k(in x, f32 rate, i32 7)", "grid": [1, 2, 3], "block": "32, 2, 1"},
        ]
    },
}


def write_full(directory):
    write(directory / "one/h.h", '#include "deep.h"')
    write(directory / "one/deep.h", "// one")
    write(directory / "two/h.h", "// two")
    source = "#include <h.h>\ntemplate <int> __global__ void k(float *, float, int) {}"
    write(directory / "k.cu", source)
    write(directory / "copy.cu", source)
    return write(directory / "full.json", json.dumps(FULL))


def test_every_part_of_a_program_changes_its_key(megaaot, tmp_path):
    zero, launch = map(json.dumps, FULL["graphs"]["step"])
    changes = [
        ("k.cu", "{}", "{ }"),
        ("one/h.h", "#", " #"),
        ("one/deep.h", "one", "1"),
    ] + [
        ("full.json", old, new)
        for old, new in [
            ('"full"', '"renamed"'),
            ("sm_90", "sm_90a"),
            ('"n": 4', '"n": 5'),
            ('"unused": 1', '"unused": 2'),
            ('"unused"', '"idle"'),
            (', "unused": 1}, "config": {', '}, "config": {"unused": 1, '),
            ("0.5", "0.5000000000000001"),
            ('"label": "1"', '"label": 1'),
            ('"label": "1"', '"label": 1.0'),
            ('"label": "1"', '"label": true'),
            ('"one", "two"', '"two", "one"'),
            ('"entry": "k<1>"', '"entry": "k<1>", "include": "two"'),
            ('"k.cu", "entry": "k<1>"', '"copy.cu", "entry": "k<1>"'),
            ('"other"', '"another"'),
            ("k<1>", "k<2>"),
            ("k<{n}>", "k<{unused}>"),
            ("n + 1", "n - 1"),
            ("TWO", "DOS"),
            ("c++17", "c++20"),
            ('"input"', '"parameter"'),
            ('"spare"', '"extra"'),
            ("i32[]", "u32[]"),
            ("i32[]", "i32[1]"),
            ("[n, 2]", "[2, n]"),
            ('"step"', '"train"'),
            ('"zero": "y"', '"zero": "spare"'),
            (f"{zero}, {launch}", f"{launch}, {zero}"),
            (f"{zero}, {launch}", f'{zero}], "then": [{launch}'),
            ('"k(', '"other('),
            ("in x", "inout x"),
            ("in x", "out x"),
            ("in x", "in y"),
            ("f32 rate", "f32 -rate"),
            ("i32 7", "u32 7"),
            ("i32 7", "i32 8"),
            ("[1, 2, 3]", "[2, 2, 3]"),
            ("[1, 2, 3]", "[1, 1, 3]"),
            ("[1, 2, 3]", "[1, 2]"),
            ("32, 2, 1", "64, 2, 1"),
            ("32, 2, 1", "32"),
            ("32, 2, 1", "32, 2, 2"),
            ('"grid"', '"shared": 8, "grid"'),
        ]
    ]
    seen = {keys(megaaot.json("build", write_full(tmp_path)))[0]: "the original"}
    for change in changes:
        manifest = write_full(tmp_path)
        edit(tmp_path / change[0], *change[1:])
        (key,) = keys(megaaot.json("build", manifest))
        assert key not in seen, f"{change} has the key of {seen[key]}"
        seen[key] = change


def test_the_way_a_manifest_is_written_does_not(megaaot, tmp_path):
    first = megaaot.json("build", write_full(tmp_path / "first"))
    yaml = """
        # Another order, and other spellings.
        graphs:
          step:
          - zero: [y]
          - block: [0x20, 2]
            shared: 0
            grid: 1, 2, 3  # a comment
            launch: k( in x,f32 (rate),
                       i32 7 )
        buffers:
          state: {spare: "i32[ ]", y: "f32[n]"}
          input:
            x: f32[n,2]
        kernels:
          other: &other {entry: k<1>, source: ../k.cu}
          k: {<<: *other, options: --std=c++17, defines: {TWO: 2, ONE: n+1}, entry: "k<{ n }>"}
        include: [../one/, ./../two]
        config: {label: '1', rate: 5e-1}
        dims: {unused: [1], n: 4}
        name: 'full'
    """
    write_full(tmp_path / "second place")
    write(tmp_path / "second place/two/h.h", "// nothing includes this one")
    manifest = write(tmp_path / "second place/sub/other.yml", yaml)
    for encoding, newline in [("utf-8", "\n"), ("utf-16", "\r\n")]:
        manifest.write_text(yaml, encoding=encoding, newline=newline)
        again = megaaot.json("build", manifest.name, cwd=manifest.parent)
        assert (keys(again), again["compiled"]) == (keys(first), 0)


def test_the_compiler_and_its_headers_change_the_key(megaaot, tmp_path):
    usual = megaaot.json("build", small(tmp_path))
    toolkit = use_scripted_nvrtc(megaaot)
    other = megaaot.json("build", small(tmp_path))
    assert (other["compiled"], keys(other) != keys(usual)) == (1, True)
    manifest = small(tmp_path, "#include <cuda_extra.h>\n" + KERNEL)
    write(toolkit / "include/cuda_extra.h", "#include <cuda/inner>")
    write(toolkit / "include/cccl/cuda/inner", "// one")
    before = megaaot.json("build", manifest)
    edit(toolkit / "include/cccl/cuda/inner", "one", "two")
    after = megaaot.json("build", manifest)
    assert (after["compiled"], keys(after) != keys(before)) == (1, True)
    moved = shutil.copytree(toolkit, tmp_path / "moved")
    assert keys(megaaot.json("build", manifest, env={"MEGAAOT_TOOLKIT": moved})) == keys(after)


@pytest.mark.parametrize("options", ["[]", "[-lineinfo]", "[-G]"])
def test_the_bytes_do_not_depend_on_the_directory(megaaot, tmp_path, options):
    source = """#include <h.h>
        namespace { __device__ int n; __global__ void k(float *x) { *x = f(n++); } }"""
    header = "static __device__ int f(int i) { assert(i); return __FILE__[i]; }"
    results = []
    for place in (tmp_path / "a", tmp_path / "a longer/name"):
        write(place / "lib/h.h", header)
        manifest = small(place, source, kernel=f"options: {options}", rest="include: lib")
        results.append(megaaot.json("build", manifest, "--cache", place / "cache", cwd=place))
    assert results[0] == results[1]


def test_check_compiles_afresh_and_compares_with_the_lock(megaaot, tmp_path):
    manifest, lock = small(tmp_path), tmp_path / "small.lock"
    (digest,) = digests(megaaot.json("build", manifest))
    assert "1 compile, all reproduced" in megaaot("build", manifest, "--check").stdout
    edit(lock, digest, "0" * 32)
    error = megaaot("build", manifest, "--check", "--cache", "elsewhere", code=4).stderr
    assert f"its content is {digest}, and small.lock has {'0' * 32}" in error
    assert "0" * 32 in lock.read_text()


def test_check_finds_a_source_that_is_not_reproducible(megaaot, tmp_path):
    manifest = small(tmp_path, "__global__ void k(char *x) { *x = __TIME__[threadIdx.x]; }")
    megaaot("build", manifest, env={"TZ": "AAA0"})
    (tmp_path / "small.lock").unlink()
    error = megaaot("build", manifest, "--check", env={"TZ": "BBB5"}, code=4).stderr
    assert "is not reproducible" in error
    assert "the cache has" in error


@pytest.mark.parametrize("name", GOLDEN)
def test_the_golden_bundles(megaaot, regression, tmp_path, name):
    golden = GOLDEN[name]
    is_example = name == "regression"
    manifest = regression if is_example else megaaot.top / f"tests/programs/{name}/{name}.yaml"
    result = megaaot.json("build", manifest, env={"MEGAAOT_EVENT_FILES": tmp_path / "files"})
    recipe = Path(megaaot.events("before_build")[0]["attributes"]["source_file"]).read_text()
    compiler = recipe.splitlines()[1].removeprefix("compiler ")
    if compiler != GOLDEN_COMPILER:
        pytest.skip(f"the golden bundles are from {GOLDEN_COMPILER}, and this is {compiler}")
    assert result["revision"] == golden["revision"], (
        f"the revision has changed; if that is meant, record it with {digests(result)}"
    )
    assert digests(result) == golden["digests"], (
        "one key now has other bytes: raise RECIPE_VERSION in aot/recipe.c, and UNIT_VERSION in "
        "aot/compile/unit.c if the machine code changed"
    )
