"""Another program's data.mdb in the cache's directory is never changed, collected or renamed."""

import struct
import subprocess
import sys
from pathlib import Path

import pytest

ENVIRONMENT = 5
REFUSAL = "doesn't look like megaaot's database"
MANIFEST = 'name: z\nbuffers: {output: {y: "f32[4]"}}\ngraphs: {step: [{zero: y}]}\n'
ROWS = ["image-000000001", "num-samples", "sample_0001", "utt_1"]


def load(directory, keys, *options, header=""):
    rows = "".join(f" {key}\n value\n" for key in keys)
    text = f"VERSION=3\nformat=print\ntype=btree\n{header}HEADER=END\n{rows}DATA=END\n"
    program = Path(sys.executable).with_name("mdb_load")
    subprocess.run([program, *options, directory], input=text, text=True, check=True)


def load_beneath(directory):
    (directory / "data.mdb").mkdir()
    load(directory / "data.mdb", ROWS)


def load_and_cut(directory):
    load(directory, ROWS)
    with (directory / "data.mdb").open("r+b") as file:
        file.truncate(9000)


MAKERS = {
    "flat": lambda directory: load(directory, ROWS),
    "named": lambda directory: load(directory, ROWS, "-s", "train"),
    "keys_like_ours": lambda directory: load(directory, [f"sample_{n:010}" for n in range(9)]),
    "duplicates": lambda directory: load(directory, ROWS, header="dupsort=1\n"),
    "no_rows": lambda directory: load(directory, []),
    "cut_short": load_and_cut,
    "directory": load_beneath,
    "not_lmdb": lambda directory: (directory / "data.mdb").write_text("Standard Jet DB" * 900),
}


def contents(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    kept = (path for path in files if "data.mdb" in str(path.relative_to(directory)))
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in kept}


@pytest.fixture
def manifest(megaaot, tmp_path):
    megaaot.cache.mkdir()
    megaaot.env["MEGAAOT_CACHE_SIZE"] = "1K"
    (tmp_path / "z.yaml").write_text(MANIFEST)
    return tmp_path / "z.yaml"


def assert_left_alone(megaaot, manifest):
    before = contents(megaaot.cache)
    for words in (
        ["build", manifest],
        ["cache", "list"],
        ["cache", "gc", "--max-size", "1"],
        ["cache", "verify", "--repair"],
        ["build", manifest],
        ["doctor"],
    ):
        result = megaaot(*words, code=ENVIRONMENT)
        assert REFUSAL in " ".join((result.stdout + result.stderr).split()), words
    assert before and contents(megaaot.cache) == before


@pytest.mark.parametrize("kind", MAKERS)
def test_every_command_refuses_it(megaaot, manifest, kind):
    MAKERS[kind](megaaot.cache)
    (megaaot.cache / "lock.mdb").unlink(missing_ok=True)
    assert_left_alone(megaaot, manifest)
    assert not (megaaot.cache / "gate").exists()


@pytest.mark.parametrize(
    ("kind", "has_lock"),
    [("flat", False), ("named", False), ("keys_like_ours", False), ("duplicates", True)],
)
def test_it_is_refused_where_megaaot_has_worked_before(megaaot, manifest, kind, has_lock):
    MAKERS[kind](megaaot.cache)
    if not has_lock:
        (megaaot.cache / "lock.mdb").unlink()
    # The stamp that says only that the pages are sound.
    info = (megaaot.cache / "data.mdb").stat()
    times = (*divmod(info.st_mtime_ns, 10**9), *divmod(info.st_ctime_ns, 10**9))
    (megaaot.cache / "gate").write_bytes(struct.pack("6q", info.st_ino, info.st_size, *times))
    assert_left_alone(megaaot, manifest)


def test_a_load_goes_on_to_the_shared_tier(megaaot, manifest, tmp_path):
    megaaot.env |= {"MEGAAOT_SHARED": tmp_path / "shared"}
    megaaot("build", manifest, "--cache", tmp_path / "ci")
    load(megaaot.cache, ROWS)
    before = contents(megaaot.cache)
    megaaot("run", "z.lock", env={"LD_LIBRARY_PATH": megaaot.top / "tests/fake"})
    assert REFUSAL in str(megaaot.events("aot_cache_fault"))
    assert contents(megaaot.cache) == before


def test_our_own_is_recognised_alone_and_beside_a_lock_file(megaaot, manifest):
    del megaaot.env["MEGAAOT_CACHE_SIZE"]
    megaaot("build", manifest)
    (megaaot.cache / "gate").unlink()
    (megaaot.cache / "lock.mdb").touch()
    manifest.write_text(MANIFEST.replace("[4]", "[8]"))
    megaaot("build", manifest)
    assert len(megaaot.json("cache", "list")["tiers"][0]["bundles"]) == 2
