"""Damage that keeps the local database's size and times, as a failing disk's does.

A load and every command that uses the cache each meet each damage first. DAMAGE_ROUNDS in the
environment sets the number of seeds.
"""

import collections
import json
import os
import random
import shutil
import struct

import pytest

ROUNDS = int(os.environ.get("DAMAGE_ROUNDS", "16"))
PAGE, OVERFLOW_PAGE = 4096, 4
MISS, CORRUPT = 3, 4
MANIFEST = """\
name: tiny
dims: {n: 1}
kernels: {fill: {source: fill.cu}}
buffers: {output: {x: 'f32[n]'}}
graphs: {step: [{launch: fill(out x), grid: 1, block: 1}]}
"""
SIZES = range(1, 41)


def structural_page(data, chance):
    """The offset of a page that LMDB follows. Most other bytes are values, or free."""
    while True:
        at = chance.randrange(len(data) // PAGE) * PAGE
        number, _, flags = struct.unpack_from("QHH", data, at)
        if number == at // PAGE and (flags != OVERFLOW_PAGE or chance.random() < 0.2):
            return at


def spoil(sound, seed):
    chance, data = random.Random(seed), bytearray(sound)
    page = structural_page(data, chance)

    def flip(start, length, count=1):
        for _ in range(count):
            data[start + chance.randrange(length)] ^= 1 << chance.randrange(8)

    def put(at, piece):
        data[at : at + len(piece)] = piece

    [
        lambda: flip(0, len(data), count=20),
        lambda: flip(chance.randrange(2) * PAGE + 16, 136),
        lambda: flip(page, 64),
        lambda: flip(page + PAGE // 2, PAGE // 2, count=8),
        lambda: put(page, bytes(PAGE)),
        lambda: put(page + chance.randrange(8) * 512, chance.randbytes(512)),
        lambda: put(page + 12, chance.randbytes(24)),
        lambda: put(page + 8, sound[structural_page(sound, chance) + 8 :][: PAGE - 8]),
    ][seed % 8]()
    return bytes(data)


def stamp_of(path):
    info = path.stat()
    times = (*divmod(info.st_mtime_ns, 10**9), *divmod(info.st_ctime_ns, 10**9))
    return struct.pack("6q", info.st_ino, info.st_size, *times)


class Victim:
    """A used cache, which can be put back with any contents."""

    def __init__(self, megaaot):
        self.megaaot = megaaot
        self.file = megaaot.cache / "data.mdb"
        self.sound = self.file.read_bytes()
        stamp, gate = stamp_of(self.file), (megaaot.cache / "gate").read_bytes()
        assert gate.startswith(stamp)
        self.rest_of_gate = gate[len(stamp) :]

    def run(self, data, *words):
        """No call can keep a file's change time, so the gate is given the new one."""
        shutil.rmtree(self.megaaot.cache)
        shutil.rmtree(self.megaaot.directory / "pushed", ignore_errors=True)
        self.megaaot.cache.mkdir()
        self.file.write_bytes(data)
        (self.megaaot.cache / "gate").write_bytes(stamp_of(self.file) + self.rest_of_gate)
        result = self.megaaot(*words, "--json", code=None)
        allowed = (0, 5) if words == ("doctor",) else (0, MISS, CORRUPT)
        assert result.returncode in allowed, (words, result.returncode, result.stderr)
        return result


@pytest.fixture
def victim(megaaot, tmp_path):
    megaaot.env |= {"LD_LIBRARY_PATH": megaaot.top / "tests/fake", "MEGAAOT_EVENTS": None}
    (tmp_path / "fill.cu").write_text('extern "C" __global__ void fill(float *x) { *x = 1; }\n')
    (tmp_path / "tiny.yaml").write_text(MANIFEST)
    build = ("build", "tiny.yaml", "--set")
    megaaot(*build, "n=99", "--cache", "ci", "--shared", "shared", "--lock", "absent.lock")
    megaaot(*build, "n=" + ",".join(map(str, SIZES)))
    return Victim(megaaot)


def is_reported(result):
    return any(word in result.stdout + result.stderr for word in ("is damaged", "is refused"))


def test_no_load_or_command_crashes_hangs_or_gives_a_wrong_bundle(victim):
    def inspect(data, size):
        return victim.run(data, "inspect", "tiny.lock", "--set", f"n={size}")

    inspected = {size: inspect(victim.sound, size).stdout for size in SIZES[:ROUNDS]}
    victim.run(victim.sound, "cache", "push", "--shared", "sound")
    published = victim.megaaot.directory / "sound/v1/tiny"
    counts = collections.Counter()
    for seed in range(ROUNDS):
        print("seed", seed)  # shown if the test fails
        data, size = spoil(victim.sound, seed), SIZES[seed % len(SIZES)]

        # Loads: a hit, a miss that is explained, and a shared hit that is stored.
        victim.run(data, "run", "tiny.lock", "--set", f"n={size}")
        missed = victim.run(data, "run", "absent.lock")
        assert "there is no bundle" in missed.stderr or is_reported(missed)
        assert victim.run(data, "run", "absent.lock", "--shared", "shared").returncode == 0

        # What a load accepts is what was stored, to the byte.
        result = inspect(data, size)
        assert result.returncode or result.stdout == inspected[size]
        victim.run(data, "cache", "push", "tiny.lock", "--set", f"n={size}", "--shared", "pushed")
        for file in victim.megaaot.directory.glob("pushed/v1/tiny/*.mdb"):
            assert file.read_bytes() == (published / file.name).read_bytes()

        build = ("build", "tiny.yaml", "--set", f"n={size},77", "--lock", "built.lock")
        assert victim.run(data, *build).returncode == 0
        fetched = victim.run(data, "fetch", "tiny.lock")
        victim.run(data, "cache", "pin", "tiny.lock")

        verified = victim.run(data, "cache", "verify")
        problems = json.loads(verified.stdout)["tiers"][0]["problems"]
        has_bad_pages = [problem["key"] for problem in problems] == [None]
        assert problems or not is_reported(fetched)
        for words in (
            ("cache", "list"),
            ("cache", "stats"),
            ("cache", "gc", "--max-size", "30K"),
            ("doctor",),
        ):
            assert is_reported(victim.run(data, *words)) == has_bad_pages, words
        assert victim.run(data, "cache", "verify", "--repair").returncode == 0
        victim.megaaot("cache", "verify")
        counts["pages" if has_bad_pages else "entries" if problems else "nothing"] += 1
    print(f"{ROUNDS} damages; verify found fault with: {dict(counts)}")
    assert counts["pages"] >= ROUNDS // 4
