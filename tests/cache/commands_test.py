"""megaaot cache list, stats and verify, on both tiers."""

import shutil
import subprocess

import pytest


@pytest.fixture
def shared(megaaot, tmp_path):
    megaaot.env["MEGAAOT_SHARED"] = str(tmp_path / "shared")
    return tmp_path / "shared"


@pytest.fixture
def built(megaaot, regression, shared):
    return megaaot.json("build", regression)["bundles"]


def file_of(shared, bundle):
    return shared / "v1/regression" / f"{bundle['key']}.mdb"


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def damage_local_record(megaaot, batch):
    """Free pages hold old copies of a record, so all are changed."""
    path = megaaot.cache / "data.mdb"
    sound, text = path.read_bytes(), f"dim batch {batch}\n".encode()
    assert text in sound
    path.write_bytes(sound.replace(text, text.upper()))


def problems(result):
    return [[(p["key"], p["status"]) for p in tier["problems"]] for tier in result["tiers"]]


def test_empty_tiers_are_shown_and_not_written_to(megaaot, shared):
    shared.mkdir()
    assert megaaot("cache", "list").stdout == (
        f"local cache {megaaot.cache}\n  no bundles\nshared cache {shared}\n  no bundles\n"
    )
    assert [tier["bundles"] for tier in megaaot.json("cache", "stats")["tiers"]] == [0, 0]
    assert problems(megaaot.json("cache", "verify", "--repair")) == [[], []]
    assert not megaaot.cache.exists() and not list(shared.iterdir())


@pytest.mark.parametrize("command", ["list", "stats", "verify"])
def test_a_wrong_tier_is_a_wrong_call(megaaot, command):
    assert "local, shared or all" in megaaot("cache", command, "--tier", "both", code=2).stderr
    assert "MEGAAOT_SHARED" in megaaot("cache", command, "--tier", "shared", code=2).stderr


def test_list_shows_what_was_built(megaaot, built, shared):
    fields = ("key", "arch", "dims", "config", "bytes")
    tiers = megaaot.json("cache", "list")["tiers"]
    assert [(t["tier"], t["path"]) for t in tiers] == [
        ("local", str(megaaot.cache)),
        ("shared", str(shared)),
    ]
    for tier in tiers:
        listed = sorted(tier["bundles"], key=lambda bundle: bundle["dims"]["batch"])
        assert [[b[f] for f in fields] for b in listed] == [[b[f] for f in fields] for b in built]
        assert {(b["name"], b["readable"], b["pinned"], b["signer"]) for b in listed} == {
            ("regression", True, False, None)
        }
    for batch in (256, 1797):
        megaaot("fetch", "regression.lock", "--set", f"batch={batch}")
        lines = megaaot("cache", "list", "--tier", "local").stdout.splitlines()
        assert len(lines) == 3 and f"batch={batch}" in lines[1]
    megaaot("cache", "pin", "regression.lock", "--tier", "shared")
    assert megaaot("cache", "list", "--tier", "shared").stdout.count("  pinned\n") == 2


def test_stats_count_what_is_stored_and_what_happened(megaaot, built, shared):
    megaaot("fetch", "regression.lock")
    local, remote = megaaot.json("cache", "stats", env={"MEGAAOT_CACHE_SIZE": "5M"})["tiers"]
    expected = {"bundles": 2, "compiled": 2, "modules": 2, "misses": 2, "stored": 2}
    expected |= {"local_hits": 2, "shared_hits": 0, "refused": 0, "limit_bytes": 5 << 20}
    assert {name: local[name] for name in expected} == expected
    assert (
        local["stored_bytes"] < local["file_bytes"] == (megaaot.cache / "data.mdb").stat().st_size
    )
    assert remote["bundles"] == 2
    assert remote["stored_bytes"] == sum(file_of(shared, b).stat().st_size for b in built)
    shutil.rmtree(megaaot.cache)
    megaaot("fetch", "regression.lock")
    assert "  shared_hits     2\n" in megaaot("cache", "stats").stdout


def test_a_corrupt_shared_file_is_refused_reported_and_rebuilt(megaaot, regression, built, shared):
    victim = file_of(shared, built[0])
    sound = victim.read_bytes()
    flip(victim, len(sound) // 2)
    shutil.rmtree(megaaot.cache)
    megaaot.events()
    assert "fails its checksum" in megaaot("fetch", "regression.lock", code=4).stderr
    assert [e["attributes"]["aot_path"] for e in megaaot.events("aot_cache_fault")] == [str(victim)]
    assert f"{built[0]['key']}  refused" in megaaot("cache", "list").stdout
    verified = megaaot("cache", "verify", code=4)
    assert f"damaged: {victim} is refused" in verified.stdout and "--repair" in verified.stderr
    assert [b["status"] for b in megaaot.json("build", regression)["bundles"]] == [
        "built",
        "cached",
    ]
    assert victim.read_bytes() == sound
    assert "2 checked, 0 problems" in megaaot("cache", "verify").stdout


def test_a_corrupt_local_entry_is_refused_reported_and_rebuilt(megaaot, regression):
    key = megaaot.json("build", regression)["bundles"][0]["key"]
    damage_local_record(megaaot, 256)
    assert "`megaaot build` replaces it" in megaaot("fetch", "regression.lock", code=4).stderr
    listed = megaaot.json("cache", "list")["tiers"][0]["bundles"]
    assert [bundle["key"] for bundle in listed if not bundle["readable"]] == [key]
    assert problems(megaaot.json("cache", "verify", code=4)) == [[(key, "damaged")]]
    assert [b["status"] for b in megaaot.json("build", regression)["bundles"]] == [
        "built",
        "cached",
    ]
    assert problems(megaaot.json("cache", "verify")) == [[]]


def test_repair_restores_each_tier_from_the_other(megaaot, built, shared):
    sound = file_of(shared, built[1]).read_bytes()
    damage_local_record(megaaot, 256)
    file_of(shared, built[1]).write_bytes(sound[:5000])
    assert problems(megaaot.json("cache", "verify", "--repair")) == [
        [(built[0]["key"], "restored")],
        [(built[1]["key"], "restored")],
    ]
    assert file_of(shared, built[1]).read_bytes() == sound
    assert problems(megaaot.json("cache", "verify")) == [[], []]


def test_repair_removes_what_no_tier_can_restore_even_if_pinned(megaaot, built, shared):
    megaaot("cache", "pin", "regression.lock", "--tier", "all")
    damage_local_record(megaaot, 256)
    flip(file_of(shared, built[0]), 0)
    assert (
        problems(megaaot.json("cache", "verify", "--repair"))
        == [[(built[0]["key"], "removed")]] * 2
    )
    for tier in megaaot.json("cache", "list")["tiers"]:
        assert [bundle["key"] for bundle in tier["bundles"]] == [built[1]["key"]]


def test_verify_finds_files_in_the_wrong_place(megaaot, built, shared):
    (shared / "v1/other").mkdir()
    shutil.copy(file_of(shared, built[0]), shared / "v1/other")
    shutil.copy(file_of(shared, built[0]), file_of(shared, built[1]))
    text = megaaot("cache", "verify", code=4).stdout
    assert "another program's directory" in text and "belongs to another key" in text
    megaaot("cache", "verify", "--repair")
    assert not list((shared / "v1/other").iterdir())
    assert megaaot.json("cache", "verify")["tiers"][1]["checked"] == 2


def test_verify_reports_a_damaged_database_and_only_repair_moves_it(megaaot, built):
    data = megaaot.cache / "data.mdb"
    data.write_bytes(data.read_bytes()[:10000])
    assert problems(megaaot.json("cache", "verify", code=4)) == [[(None, "damaged")], []]
    assert data.exists()
    assert problems(megaaot.json("cache", "verify", "--repair")) == [[(None, "removed")], []]
    assert not data.exists() and data.with_suffix(".mdb.damaged").stat().st_size == 10000
    fetched = megaaot.json("fetch", "regression.lock")["bundles"]
    assert [bundle["status"] for bundle in fetched] == ["fetched", "fetched"]


def test_a_build_sets_a_garbage_database_aside(megaaot, regression):
    megaaot.cache.mkdir()
    (megaaot.cache / "gate").touch()
    (megaaot.cache / "data.mdb").write_text("garbage" * 5000)
    assert "starts afresh" in megaaot("build", regression).stderr
    megaaot("fetch", "regression.lock")


def test_a_tier_that_fails_does_not_hide_the_others(megaaot, built, shared, tmp_path):
    (tmp_path / "file").write_text("")
    result = megaaot.json("cache", "list", "--shared", f"{tmp_path / 'file'}:{shared}", code=5)
    assert ["error" in tier for tier in result["tiers"]] == [False, True, False]
    assert len(result["tiers"][2]["bundles"]) == 2


def test_lmdb_s_own_tools_read_a_sealed_file(megaaot, built, shared):
    tool = f"{megaaot.env['MEGAAOT_TOOLKIT']}/bin/mdb_stat"
    output = subprocess.check_output([tool, "-n", file_of(shared, built[0])], text=True)
    assert "Entries: 4" in output  # the record, the plan and two modules
