"""Several users on one machine: private default caches, owners, pins, and what one can't read."""

import json
import os
import stat

import pytest

ALICE, BOB = 61001, 61002
ENVIRONMENT = 5
FETCH = ("fetch", "tiny.lock", "--shared", "shared")
NEW = '{name: new, buffers: {output: {y: "f32[4]"}}, graphs: {step: [{zero: y}]}}'
SHARED = ("--tier", "shared", "--shared", "shared")


def at_home(home, **more):
    return {"MEGAAOT_CACHE": None, "HOME": home} | more


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def bundles(users):
    return sorted(users.place.glob("shared/v1/tiny/*.mdb"))


def owners(directory):
    return {str(path.relative_to(directory)): path.stat().st_uid for path in directory.rglob("*")}


@pytest.mark.parametrize("variable", ["HOME", "XDG_CACHE_HOME"])
def test_a_default_cache_is_private(users, variable):
    home = users.directory("home", ALICE, 0o755)
    env = at_home(None) | {variable: home}
    cache = home / (".cache/megaaot" if variable == "HOME" else "megaaot")
    users.run(ALICE, "doctor", env=env, code=None)
    assert not cache.exists()
    users.run(ALICE, *FETCH, env=env, umask=0)
    assert mode_of(cache) == 0o700
    # As earlier releases left it.
    cache.chmod(0o755)
    assert "cached" in users.run(ALICE, *FETCH, env=env).stdout
    assert mode_of(cache) == 0o700


def test_a_named_cache_follows_the_umask(users):
    users.run(ALICE, *FETCH)
    assert mode_of(users.place / f"cache{ALICE}") == 0o755


@pytest.mark.parametrize(
    "kind", ["unset", "absent", "roots", "closed", "file", "read_only", "taken", "roots_cache"]
)
def test_a_home_that_cannot_be_used_falls_back(users, local_disk, mounts, kind):
    home = users.directory("home", 0, 0o700 if kind == "closed" else 0o755)
    if kind == "read_only":
        mounts.mount("-t", "tmpfs", "-o", "ro,mode=777", "none", at=home)
    if kind in ("taken", "roots_cache"):
        home.chmod(0o1777)
        users.run(BOB if kind == "taken" else 0, *FETCH, env=at_home(home), umask=0)
    home = {"unset": None, "absent": home / "absent", "file": "/dev/null"}.get(kind, home)
    fallback = local_disk.with_name(f"megaaot-{ALICE}")
    checks = users.run(ALICE, "doctor", "--json", env=at_home(home), code=None).stdout
    (check,) = (c for c in json.loads(checks)["checks"] if c["name"] == "local_cache")
    assert check["status"] != "failed" and str(fallback) in check["detail"]
    assert users.run(ALICE, *FETCH, env=at_home(home)).stderr == ""
    assert (fallback / "data.mdb").exists() and mode_of(fallback) == 0o700


def test_an_unwritable_xdg_directory_falls_back_to_home(users):
    home = users.directory("home", ALICE, 0o755)
    users.run(ALICE, *FETCH, env=at_home(home, XDG_CACHE_HOME=users.directory("xdg", 0, 0o755)))
    assert (home / ".cache/megaaot/data.mdb").exists()


def test_a_read_only_default_cache_still_serves_hits(users, local_disk):
    home = users.directory("home", 0, 0o755)
    users.run(0, *FETCH, "--cache", home / ".cache/megaaot")
    users.run(ALICE, "fetch", "tiny.lock", env=at_home(home))
    fallback = local_disk.with_name(f"megaaot-{ALICE}") / "data.mdb"
    assert not fallback.exists()
    lock = users.directory("locks", ALICE, 0o755) / "new.lock"
    (users.place / "new.yaml").write_text(NEW)
    users.run(ALICE, "build", "new.yaml", "--lock", lock, env=at_home(home))
    assert fallback.exists()
    users.run(ALICE, "fetch", "tiny.lock", env=at_home(home))
    users.run(ALICE, "fetch", lock, env=at_home(home))


@pytest.mark.parametrize(
    "words",
    [
        ("cache", "gc", "--max-size", "8K"),
        ("cache", "pin", "tiny.lock"),
        ("cache", "verify", "--repair"),
        FETCH,
    ],
    ids=" ".join,
)
@pytest.mark.parametrize("lost", [None, "gate", "uses", "data.mdb"])
def test_root_leaves_a_users_cache_to_its_user(users, words, lost):
    cache = users.place / f"cache{ALICE}"
    users.run(ALICE, *FETCH)
    if lost:
        (cache / lost).unlink()
    users.run(0, *words, "--cache", cache, umask=0o077)
    assert set(owners(cache).values()) == {ALICE}, owners(cache)
    users.run(ALICE, *FETCH)
    users.run(ALICE, "cache", "pin", "tiny.lock")


@pytest.mark.parametrize("words", [("cache", "gc"), ("cache", "list"), FETCH], ids=" ".join)
@pytest.mark.parametrize("variable", ["HOME", "XDG_CACHE_HOME", "MEGAAOT_CACHE"])
def test_root_starts_a_users_cache_for_its_user(users, words, variable):
    home = users.directory("home", ALICE, 0o755)
    env = at_home(None) | {variable: home if variable == "HOME" else f"{home}/not/made/"}
    users.run(0, *words, env=env)
    assert set(owners(home).values()) <= {ALICE}, owners(home)
    users.run(ALICE, *FETCH, env=env)
    assert list(home.rglob("data.mdb"))


def test_root_keeps_the_cache_that_it_starts_in_a_public_directory(users):
    scratch = users.directory("scratch", ALICE, 0o1777)
    users.run(0, *FETCH, env=at_home(scratch))
    assert set(owners(scratch).values()) == {0}


@pytest.mark.parametrize("collector", [0, BOB])
def test_gc_keeps_the_owner_group_and_mode(users, collector):
    cache = users.directory("team", ALICE, 0o2770)
    users.run(ALICE, *FETCH, "--cache", cache, umask=0o007)
    before = (cache / "data.mdb").stat()
    users.run(collector, "cache", "gc", "--max-age", 0, "--cache", cache, umask=0o077)
    after = (cache / "data.mdb").stat()
    assert after.st_size < before.st_size
    assert (after.st_uid, after.st_gid, after.st_mode) == (ALICE, users.GROUP, before.st_mode)
    assert "fetched" in users.run(ALICE, *FETCH, "--cache", cache).stdout


@pytest.mark.parametrize("is_old", [False, True], ids=["named_by_user", "of_an_earlier_release"])
@pytest.mark.parametrize("other", [BOB, 0])
def test_unpin_leaves_another_users_pin(users, is_old, other):
    users.run(ALICE, "cache", "pin", "tiny.lock", *SHARED)
    (pin,) = (users.place / "shared/pins").iterdir()
    if is_old:
        pin = pin.rename(pin.with_name(pin.name.replace(f"@{ALICE}", "")))
    for expiry in ([], ["--expires", "1d"]):
        pinned = users.run(other, "cache", "pin", "tiny.lock", *SHARED, *expiry).stdout
        assert ("until they are unpinned" in pinned) == (not expiry)
        assert pin.name in users.run(other, "cache", "unpin", "tiny.lock", *SHARED).stdout
    users.run(other, "cache", "gc", "--max-size", 0, *SHARED)
    assert len(bundles(users)) == 3
    users.run(ALICE, "cache", "unpin", "tiny.lock", *SHARED)
    users.run(other, "cache", "gc", "--max-size", 0, *SHARED)
    assert bundles(users) == []


@pytest.mark.parametrize("kind", ["directory", "no_search", "no_write", "file", "index", "pin"])
def test_gc_goes_on_past_what_it_cannot_read(users, kind):
    folder = users.place / "shared/v1" / ("tiny" if kind in ("file", "index") else "copied")
    folder.mkdir(exist_ok=True)
    obstacle = folder / f"{'0' * 32}.mdb"
    if kind == "index":
        obstacle = folder / "reads"
        obstacle.mkdir(mode=0o700)
    elif kind == "pin":
        obstacle = users.directory("shared/pins", 0, 0o2770) / f"copied@0.{'0' * 32}.0.pin"
        obstacle.touch(mode=0o600)
    else:
        obstacle.write_bytes(bundles(users)[0].read_bytes())
        obstacle.chmod(0o600 if kind == "file" else 0o644)
        folder.chmod({"directory": 0o700, "no_search": 0o744, "no_write": 0o755}.get(kind, 0o777))
    if kind not in ("index", "no_write"):
        listed = users.run(BOB, "cache", "list", *SHARED, code=ENVIRONMENT)
        assert listed.stdout.count(" tiny ") == 3
        assert "checked" in users.run(BOB, "cache", "verify", *SHARED, code=ENVIRONMENT).stdout
    result = users.run(BOB, "cache", "gc", "--max-age", 0, *SHARED, code=ENVIRONMENT)
    assert "removed 3 bundles" in result.stdout and "Permission denied" in result.stderr
    assert obstacle.exists() and set(bundles(users)) <= {obstacle}


def test_gc_removes_no_bundle_if_it_cannot_list_the_pins(users):
    users.directory("shared/pins", ALICE, 0o700)
    litter = users.place / "shared/v1/tiny" / f"{'0' * 32}.lease.0"
    litter.touch()
    os.utime(litter, (0, 0))
    result = users.run(BOB, "cache", "gc", "--max-age", 0, *SHARED, code=ENVIRONMENT)
    assert "every bundle counts as pinned" in result.stderr
    assert len(bundles(users)) == 3 and not litter.exists()
