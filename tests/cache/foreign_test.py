"""Another program's data.mdb in the cache's directory is never changed, collected or renamed."""

import os
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import pytest

ENVIRONMENT = 5
REFUSAL = "doesn't look like megaaot's database"
MANIFEST = 'name: z\nbuffers: {output: {y: "f32[4]"}}\ngraphs: {step: [{zero: y}]}\n'
ROWS = ["image-000000001", "num-samples", "sample_0001", "utt_1"]


def load(directory, keys, *options, header="", value="value"):
    rows = "".join(f" {key}\n {value}\n" for key in keys)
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


def load_many_and_cut(directory):
    """As a copy that is still under way: the leaves are there, and the root is not."""
    load(directory, [f"{n:08}" for n in range(2000)], value="x" * 100)
    os.truncate(directory / "data.mdb", (directory / "data.mdb").stat().st_size // 2)


NUMBERS = [f"\\{n:02x}" + "\\00" * 7 for n in range(9)]
MAKERS = {
    "flat": lambda directory: load(directory, ROWS),
    "named": lambda directory: load(directory, ROWS, "-s", "train"),
    "keys_like_ours": lambda directory: load(directory, [f"sample_{n:010}" for n in range(9)]),
    "duplicates": lambda directory: load(directory, ROWS, header="dupsort=1\n"),
    "letters": lambda directory: load(directory, "abcd", value="x" * 100),
    "only_c": lambda directory: load(directory, "c"),
    "numbers": lambda directory: load(directory, NUMBERS),
    "integer_keys": lambda directory: load(directory, NUMBERS, header="integerkey=1\n"),
    "half_copied": load_many_and_cut,
    "no_rows": lambda directory: load(directory, []),
    "cut_short": load_and_cut,
    "directory": load_beneath,
    "not_lmdb": lambda directory: (directory / "data.mdb").write_text("Standard Jet DB" * 900),
}


def contents(directory):
    paths = directory.rglob("*")
    return {path: path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns) for path in paths}


@pytest.fixture
def manifest(megaaot, tmp_path):
    megaaot.cache.mkdir()
    megaaot.env["MEGAAOT_CACHE_SIZE"] = "1K"
    (tmp_path / "z.yaml").write_text(MANIFEST)
    return tmp_path / "z.yaml"


def assert_left_alone(megaaot, manifest):
    megaaot("build", manifest, "--cache", "ci", "--shared", "shared")
    before = contents(megaaot.cache)
    for words in (
        ["build", manifest],
        ["fetch", "z.lock"],
        ["fetch", "z.lock", "--shared", "shared"],
        ["inspect", "z.lock"],
        ["cache", "stats"],
        ["cache", "pin", "z.lock"],
        ["cache", "push", "--shared", "shared"],
        ["cache", "list"],
        ["cache", "gc", "--max-size", "1"],
        ["cache", "verify", "--repair"],
        ["build", manifest],
        ["doctor"],
    ):
        result = megaaot(*words, code=ENVIRONMENT)
        assert REFUSAL in " ".join((result.stdout + result.stderr).split()), words
    megaaot("cache", "unpin", "z.lock")
    assert before and contents(megaaot.cache) == before


@pytest.mark.parametrize("kind", MAKERS)
def test_every_command_refuses_it(megaaot, manifest, kind):
    MAKERS[kind](megaaot.cache)
    (megaaot.cache / "lock.mdb").unlink(missing_ok=True)
    assert_left_alone(megaaot, manifest)
    assert not (megaaot.cache / "gate").exists()


# With nothing in them to go by, these are told from a damaged cache only by LMDB's lock file.
NAMELESS = ("no_rows", "cut_short", "not_lmdb")


@pytest.mark.parametrize("kind", MAKERS)
@pytest.mark.parametrize("checks", [b"", struct.pack("q", 1)], ids=["no_checks", "first_checks"])
def test_it_is_refused_where_megaaot_has_worked_before(megaaot, manifest, kind, checks):
    MAKERS[kind](megaaot.cache)
    if kind in NAMELESS:
        (megaaot.cache / "lock.mdb").touch()
    else:
        (megaaot.cache / "lock.mdb").unlink(missing_ok=True)
    # The stamps of earlier releases, which checked less.
    info = (megaaot.cache / "data.mdb").stat()
    times = (*divmod(info.st_mtime_ns, 10**9), *divmod(info.st_ctime_ns, 10**9))
    (megaaot.cache / "gate").write_bytes(
        struct.pack("6q", info.st_ino, info.st_size, *times) + checks
    )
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


def test_it_is_refused_with_rows_of_ours_in_it(megaaot, manifest):
    megaaot("build", manifest)
    load(megaaot.cache, ROWS)
    (megaaot.cache / "lock.mdb").unlink()
    assert_left_alone(megaaot, manifest)


def test_one_that_an_earlier_release_set_aside_is_kept(megaaot, manifest, tmp_path):
    load(tmp_path, ROWS)
    megaaot("build", manifest)
    aside = shutil.copy(tmp_path / "data.mdb", megaaot.cache / "data.mdb.damaged")
    os.truncate(megaaot.cache / "data.mdb", 100)
    assert "starts afresh" in megaaot("build", manifest).stderr
    megaaot("cache", "gc")
    assert aside.read_bytes() == (tmp_path / "data.mdb").read_bytes()
    assert list(megaaot.cache.glob("*.damaged*")) == [aside]


@pytest.mark.parametrize("kind", ["flat", "named", "keys_like_ours", "numbers", "half_copied"])
def test_it_is_kept_under_a_bundles_name_in_a_shared_cache(megaaot, manifest, tmp_path, kind):
    MAKERS[kind](tmp_path)
    megaaot.env["MEGAAOT_SHARED"] = tmp_path / "shared"
    megaaot("build", manifest)
    (file,) = tmp_path.glob("shared/v1/z/*.mdb")
    shutil.copy(file, file.with_stem("f" * 32))
    shutil.copy(tmp_path / "data.mdb", file)
    for words in (
        ["cache", "gc", "--tier", "shared", "--max-size", 0],
        ["cache", "verify", "--repair"],
        ["cache", "push"],
        ["build", manifest],
    ):
        result = megaaot(*words, code=None)
        assert result.returncode and REFUSAL in result.stderr, words
        assert list(file.parent.iterdir()) == [file]
        assert file.read_bytes() == (tmp_path / "data.mdb").read_bytes()
