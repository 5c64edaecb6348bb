"""Files as people save them give the clean file's keys and bytes, or a message with the cause."""

import json

import pytest

MANIFEST = """\
name: saved
arch: sm_90
dims:
  count: 1000
config:
  rate: 0.0001
  norm: rms
include: headers
kernels:
  first:
    source: k.cu
    entry: k
  second:
    source: k.cu
    entry: k
    defines:
      RATE: rate
buffers:
  output:
    x: f32[count]
graphs:
  step:
    - launch: first(out x, f32 rate)
      grid: 1
      block: 32
    - if: norm == 'rms'
      launch: second(out x, f32 0.5)
      grid: count - 999
      block: 32
"""
SOURCE = '#include "twice.h"\n__global__ void k(float *x, float y) { *x = TWICE(y); }\n'
HEADER = "#define TWICE(x) \\\n    (2 * (x))\n"
FILES = {"m.yaml": MANIFEST, "k.cu": SOURCE, "headers/twice.h": HEADER}
COMMENT = "größer als 1 µs, 学习率 🙂"

ENCODINGS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "powershell": lambda text: ("\ufeff" + text.replace("\n", "\r\n")).encode("utf-16-le"),
    "big-endian": lambda text: ("\ufeff" + text).encode("utf-16-be"),
}


def save(directory, files=None):
    for name, text in (FILES | (files or {})).items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return directory / "m.yaml"


def edited(old, new):
    assert old in MANIFEST
    return {"m.yaml": MANIFEST.replace(old, new)}


@pytest.fixture(scope="module")
def shared_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def build(megaaot, shared_cache):
    """Builds the files, with some replaced, and returns the bundle's key and digest."""
    megaaot.env["MEGAAOT_CACHE"] = shared_cache

    def run(files=None, directory=megaaot.directory):
        (bundle,) = megaaot.json("build", save(directory, files))["bundles"]
        return bundle["key"], bundle["digest"]

    return run


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_no_encoding_changes_the_key(megaaot, build, encoding):
    encode, clean = ENCODINGS[encoding], build()
    assert build({name: encode(text) for name, text in FILES.items()}) == clean
    lock = megaaot.directory / "saved.lock"
    lock.write_bytes(encode(lock.read_text()))
    assert megaaot.json("fetch", lock)["bundles"][0]["key"] == clean[0]


def test_no_spelling_changes_the_key(build):
    clean = build()
    for old, new in [
        ("count: 1000", "count: 1_000"),
        ("count: 1000", 'count: "1000"'),
        ("count: 1000", "count: [0x3e8, +1000]"),
        ("rate: 0.0001", "rate: 1e-4"),
        ("rate: 0.0001", "rate: 1.0E-04"),
        ("rate: 0.0001", "rate: !!float '.000_1'"),
        ("norm: rms", "norm: 'rms'"),
        ("block: 32", "block: '32'"),
        ("f32 0.5", "f32 5e-1"),
        ("999", "9_99"),
        ("sm_90", "SM_90"),
        ("sm_90", "9.0"),
        ("sm_90", '["9.0", 90, sm90]'),
        ("dims:\n", f"dims:  # {COMMENT}\n"),
        ("name: saved\n", "%YAML 1.1\n---\nname: saved  \n"),
        ("source: k.cu\n    entry: k\n  second:", "<<: &k {source: k.cu, entry: k}\n  second:"),
        (
            "first:\n    source: k.cu\n    entry: k\n  second:\n    source: k.cu\n    entry: k\n",
            "first: &k {source: &file k.cu, entry: k}\n  second:\n    <<: [*k, {entry: other}]\n"
            "    source: *file\n",
        ),
    ]:
        assert build(edited(old, new)) == clean, new


def test_letters_of_any_script_need_no_quotes(build):
    keys = {build(edited("norm: rms", f"norm: {word}")) for word in ("größe学", "'größe学'")}
    assert len(keys) == 1


def test_a_directory_with_spaces_does_not(megaaot, build):
    place = megaaot.directory / "My Drive (2)" / "größe #1"
    moved = edited("include: headers", "include: my headers") | {"my headers/twice.h": HEADER}
    key, digest = build(moved, place)
    assert (key, digest) == build()
    lock = (megaaot.directory / "saved.lock").rename(place / "saved copy.lock")
    assert megaaot.json("fetch", lock)["bundles"][0]["key"] == key


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_comment_in_a_source_is_part_of_the_revision(build, encoding):
    comment = f"// {COMMENT}\n".encode(encoding, errors="ignore")
    files = {name: comment + FILES[name].encode() for name in ("k.cu", "headers/twice.h")}
    assert build(files)[0] != build()[0]


def test_a_tool_may_write_a_lock_file_again(megaaot, build):
    key, _ = build()
    lock = megaaot.directory / "saved.lock"
    text = json.dumps(json.loads(lock.read_text()), sort_keys=True, indent="\t")
    for old, new in [("0.0001", "1e-4"), (": 1000", ': "1_000"'), ("sm_90", "9.0")]:
        assert old in text
        text = text.replace(old, new)
    lock.write_text(f"# {COMMENT}\n" + text.replace('"format": 1', '"format": 1.0'))
    assert megaaot.json("fetch", lock)["bundles"][0]["key"] == key


def test_json_from_python_may_hold_any_character(megaaot):
    note = "run \U0001f680 \x85\u2028 é"
    manifest = {"name": "z", "arch": "sm_90", "config": {"note": note}}
    manifest |= {"buffers": {"output": {"y": "f32[4]"}}, "graphs": {"step": [{"zero": "y"}]}}
    keys = set()
    for is_ascii in (True, False):
        save(megaaot.directory, {"m.json": json.dumps(manifest, ensure_ascii=is_ascii)})
        keys.add(megaaot.json("build", "m.json")["bundles"][0]["key"])
        lock = json.loads((megaaot.directory / "z.lock").read_text())
        assert lock["bundles"][0]["config"]["note"] == note
        save(megaaot.directory, {"again.lock": json.dumps(lock, ensure_ascii=is_ascii)})
        keys.add(megaaot.json("fetch", "again.lock")["bundles"][0]["key"])
    assert len(keys) == 1


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("rate: 0.0001", 'rate: "0.0001"', "a string (drop the quotes around its value)"),
        ("rate: 0.0001", "rate: 0,0001", "'0,0001' is not a number"),
        ("count: 1000", "count: 1e3", "dim 'count' must be an integer"),
        ("count: 1000", "count: [1,024]", "or the comma if it ends a number like 1,024"),
        ("RATE: rate", "RATE: \"'True'\"", "which #if takes for false"),
        ("dims:\n", "dims:  # one\u2028two\n", r"one\u2028two"),
        ("source: k.cu", "source: .\\k.cu", "write a path with '/'"),
        ("count: 1000", "count: 01000", "may be octal or decimal"),
        (
            "  norm: rms",
            "  norm: rms\n  rate: 1",
            "8:3: 'rate' is given twice; it is also on line 6",
        ),
        ("graphs:", "name: again\ngraphs:", "'name' is given twice"),
        ("      grid: 1\n", "      grid: 1\n      'grid': 2\n", "'grid' is given twice"),
        ("name: saved", "name:\u00a0saved", r"near 'name:\u00a0saved"),
        ("name: saved\n", "name:\u00a0saved\n\n# größe\n", r"near 'name:\u00a0saved"),
        ("norm: rms", "norm: rms\u00a0", r"the value of 'norm' is 'rms\u00a0'"),
        ("norm: rms", "norm: \u201crms\u201d", r"the value of 'norm' is '\u201crms\u201d'"),
        ("'rms'", "\u2018rms\u2019", r"found '\u2018rms\u2019'"),
        ("count - 999", "count \u2013 999", r"found '\u2013 999'"),
        ("x, f32 rate", "x\uff0cf32 rate", r"found '\uff0cf32"),
        ("buffers:", "buffers\u200b:", r"'buffers\u200b'); did you mean 'buffers'"),
        ("  count", "\tcount", "indent with spaces"),
        ("name: saved", "```yaml\nname: saved", "near '```yaml'"),
        ("name: saved", "// mine\nname: saved", "near '// mine"),
        ("arch: sm_90", "<<<<<<< HEAD\narch: 80\n=======\narch: 90\n>>>>>>> b", "merge conflict"),
    ],
)
def test_what_cannot_be_read_is_named(megaaot, build, old, new, cause):
    assert cause in megaaot("build", save(megaaot.directory, edited(old, new)), code=2).stderr


def test_so_is_a_pasted_character_in_a_source(megaaot):
    pasted = {"k.cu": SOURCE.replace("void k", "void\u00a0k")}
    error = megaaot("build", save(megaaot.directory, pasted), code=1).stderr
    assert r"unrecognized token in '__global__ void\u00a0k(" in error
    assert "add the option" not in error


def test_so_is_an_encoding_that_cannot_be_told(megaaot):
    for name, saved in [
        ("m.yaml", f"# größe\n{MANIFEST}".encode("cp1252")),
        ("m.yaml", MANIFEST.encode("utf-32")),
        ("m.yaml", MANIFEST.encode("utf-16-le")),
        ("headers/twice.h", HEADER.encode("utf-32")),
        ("headers/twice.h", HEADER.encode("utf-16-be")),
    ]:
        error = megaaot("build", save(megaaot.directory, {name: saved}), code=2).stderr
        assert name in error
        assert "as UTF-8" in error


def test_so_is_what_git_did_to_a_lock_file_and_a_build_mends_a_conflict(megaaot, build):
    build()
    lock = megaaot.directory / "saved.lock"
    clean = lock.read_text()
    for text, cause in [
        ("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "git lfs pull"),
        (clean.replace('"name"', '"name": "a",\n"name"'), "'name' is given twice"),
        (clean.replace('"config": {', '"config": {"count": 1, '), "both a dim and a config value"),
        (f"<<<<<<< HEAD\n{clean}=======\n{clean}>>>>>>> theirs\n", "merge conflict"),
    ]:
        lock.write_text(text, encoding="utf-16")
        assert cause in megaaot("fetch", lock, code=2).stderr
    build()
    assert lock.read_text() == clean
