"""Sharded builds, push, pins, gc and permissions, through the command."""

import errno
import os
import shlex
import shutil
import stat
import time

import pytest

INVALID, MISS, CORRUPT, ENVIRONMENT = 2, 3, 4, 5
RANDOM = "0123456789abcdef"


def keys(result):
    return [bundle["key"] for bundle in result["bundles"]]


def held(root):
    return sorted(file.stem for file in root.rglob("*.mdb"))


def gc(command, tier, *options, **more):
    (result,) = command.json("cache", "gc", "--tier", tier, *options, **more)["tiers"]
    return result


def removed(result):
    return sorted(item["key"] for item in result["removed"])


@pytest.mark.parametrize(("first", "count"), [(0, 3), (1, 3), (1, 9)])
def test_shards_cover_every_bundle_once(node, manifest, shared, tmp_path, first, count):
    build, built, locks = ("build", manifest, "--set", "n=1,2,3,4,5,6,7"), [], set()
    builder = node()
    for index in range(first, first + count):
        result = builder.json(*build, "--shard", f"{index}/{count}")
        assert len(result["bundles"]) in (7 // count, 7 // count + 1)
        built += keys(result)
        locks.add((tmp_path / "tiny.lock").read_text())
    assert len(locks) == 1
    assert sorted(built) == held(shared) == sorted(keys(node().json("fetch", "tiny.lock")))
    assert len(built) == 7


@pytest.mark.parametrize("shard", ["4/3", "-1/3", "0/0", "1", "a/b"])
def test_a_bad_shard_is_refused(megaaot, manifest, shard):
    assert "I/N" in megaaot("build", manifest, f"--shard={shard}", code=INVALID).stderr


def test_push(megaaot, node, manifest, shared):
    first, second = keys(megaaot.json("build", manifest, "--set", "n=1,2"))
    assert "--shared" in megaaot("cache", "push", code=INVALID).stderr
    push = ("cache", "push", "--shared", shared)
    assert megaaot(*push, "tiny.lock", "--set", "n=1").stdout.startswith(f"pushed  {first}")
    assert held(shared) == [first]
    statuses = {bundle["key"]: bundle["status"] for bundle in megaaot.json(*push)["bundles"]}
    assert statuses == {first: "present", second: "pushed"}
    assert megaaot(*push, second).stdout.startswith("present")
    megaaot(*push, "0" * 32, code=MISS)
    node()("fetch", "tiny.lock")


@pytest.fixture
def three(node, manifest, shared, age):
    """A node, and keys that are 30, 20 and 10 days old, with the lock files 0, 1 and 2."""
    builder, found = node(), []
    for i in range(3):
        found += keys(builder.json("build", manifest, "--set", f"n={i + 1}", "--lock", i))
        age(shared / f"v1/tiny/{found[i]}.mdb", 30 - 10 * i)
    return builder, found


def test_gc_by_age_and_size(three, shared):
    command, (oldest, middle, newest) = three
    assert removed(gc(command, "shared")) == []
    assert removed(gc(command, "shared", "--max-age", "25d", "--dry-run")) == [oldest]
    text = command("cache", "gc", "--tier", "shared", "--max-age", "25d", "--dry-run").stdout
    assert f"would remove {oldest}" in text and len(held(shared)) == 3
    text = command("cache", "gc", "--tier", "shared", "--max-age", "25d").stdout
    assert f"removed {oldest}" in text and "2 kept" in text
    size = (shared / f"v1/tiny/{newest}.mdb").stat().st_size
    result = gc(command, "shared", "--max-size", size)
    assert (removed(result), result["kept"], result["kept_bytes"]) == ([middle], 1, size)
    assert [file.stem for file in (shared / "v1/tiny").iterdir()] == [newest]


def test_gc_leaves_the_environments_shared_tier_alone(three, shared):
    command, found = three
    assert "left alone" in command("cache", "gc", "--max-size", 0).stderr
    assert held(shared) == sorted(found)
    command("fetch", 0, env={"MEGAAOT_SHARED": None}, code=MISS)


@pytest.mark.parametrize("tier", ["local", "shared"])
def test_pins(three, tier):
    command, found = three

    def pin(*words):
        return command.json("cache", *words, "--tier", tier)["tiers"][0]

    assert pin("pin", 0)["expires"] is None
    result = pin("pin", 1, "--expires", "1d")
    assert (result["pinned"], result["held"]) == (1, 1)
    assert abs(result["expires"] - time.time() - 86400) < 600
    assert pin("pin", 1, "--expires", "1s")["expires"] == result["expires"]
    assert pin("pin", 1, "--expires", "2d")["expires"] > result["expires"]
    expires = pin("pin", 2, "--expires", "1ms")["expires"]
    time.sleep(max(0, expires + 0.01 - time.time()))
    assert removed(gc(command, tier, "--max-size", 0, "--dry-run")) == [found[2]]
    assert "pins hold it" in command("cache", "gc", "--tier", tier, "--max-size", 0).stdout
    assert pin("unpin", 1)["unpinned"] == 1
    assert "was not pinned" in command("cache", "unpin", 1, "--tier", tier).stdout
    assert removed(gc(command, tier, "--max-age", 0)) == [found[1]]
    assert "unpinned; it holds 1 of" in command("cache", "pin", 0, "--tier", tier).stdout
    assert pin("pin", 1)["held"] == 0


def as_shell(command, *words):
    settings = [f"{name}={command.env[name]}" for name in ("MEGAAOT_CACHE", "MEGAAOT_SHARED")]
    return shlex.join(map(str, ["env", *settings, command.program, *words])) + " >&2"


def test_a_short_pin_does_not_overwrite_a_long_one_that_it_races_with(three, node, tamper, shared):
    command, found = three
    meanwhile = tamper(
        "-u", shared, "-c", "fsync", "-m1", "-x", as_shell(node(), "cache", "pin", 0)
    )
    expires = command.json("cache", "pin", 0, "--expires", "1ms", prefix=meanwhile)["tiers"][1]
    time.sleep(max(0, expires["expires"] + 0.01 - time.time()))
    gc(command, "shared", "--max-size", 0)
    assert held(shared) == [found[0]]


@pytest.mark.parametrize("call", ["open", "rename"])
@pytest.mark.parametrize("rescue", ["pin", "push"])
def test_gc_spares_what_is_wanted_after_its_survey(three, node, tamper, shared, rescue, call):
    command, found = three
    file = shared / f"v1/tiny/{found[0]}.mdb"
    meanwhile = tamper("-u", file, "-c", call, "-m1", "-x", as_shell(node(), "cache", rescue, 0))
    result = gc(command, "shared", "--max-age", "1d", prefix=meanwhile)
    assert removed(result) == sorted(found[1:])
    assert (result["kept"], result["kept_bytes"]) == (1, file.stat().st_size)
    assert list(file.parent.iterdir()) == [file]


def test_gc_spares_a_late_pin_that_could_not_renew(three, node, tamper, shared):
    command, found = three
    file = shared / f"v1/tiny/{found[0]}.mdb"
    denied = shlex.join(map(str, tamper("-c", "touch", "-e", errno.EACCES)))
    pin = f"{denied} {as_shell(node(), 'cache', 'pin', 0, '--tier', 'shared')}"
    gc(
        command,
        "shared",
        "--max-age",
        "1d",
        prefix=tamper("-u", file, "-m1", "-c", "open", "-x", pin),
    )
    assert held(shared) == [found[0]] and time.time() - file.stat().st_mtime > 86400


def test_a_build_renews_a_file_that_its_host_remembers_as_absent(client, mounts, shared, age):
    remote = client(mounts.remote(shared))
    remote("find", 0, code=MISS)
    client()("publish", 0, 1)
    (file,) = shared.rglob("*.mdb")
    age(file, 30)
    assert remote("publish", 0, 2).stdout == "1\n"
    assert time.time() - file.stat().st_mtime < 86400


def test_a_damaged_pin_keeps_its_program_and_no_other(three, shared, manifest):
    command, found = three
    manifest.write_text(manifest.read_text().replace("tiny", "tiny.other"))
    command("build", manifest)
    command("cache", "pin", 0)
    (pin,) = (shared / "pins").iterdir()
    pin.write_text("")
    result = command("cache", "gc", "--tier", "shared", "--max-size", 0, code=CORRUPT)
    assert f"{pin} is damaged" in result.stderr and held(shared) == sorted(found)


def test_gc_removes_only_its_own_files(three, shared, age):
    command, (key, *_) = three
    program = shared / "v1/tiny"
    (shared / "pins").mkdir()
    (program / f"{'1' * 32}.mdb").mkdir()
    foreign = [shared / "notes.txt", shared / "v1/README", shared / "pins/why.pin"]
    foreign += [program / name for name in ("data.mdb", f"{key}.mdb.bak", "x.tmp", ".nfs0001")]
    foreign += [program / f"{key}.lease.txt", program / f".notes.{RANDOM}.old"]
    litter = [program / f"{key}.lease.0", program / f".{key}.mdb.{RANDOM}.tmp"]
    litter += [shared / f".v1.{RANDOM}.tmp", shared / f"pins/tiny.{key}.1000.pin"]
    in_use = [program / f"{key}.lease.1", program / f".{key}.mdb.{RANDOM[::-1]}.tmp"]
    for path in foreign + litter + in_use:
        path.touch()
        age(path, 0 if path in in_use else 100)
    assert gc(command, "shared", "--max-size", 0)["leftovers"] == len(litter)
    assert {path for path in shared.rglob("*") if path.is_file()} == {*foreign, *in_use}
    assert (program / f"{'1' * 32}.mdb").is_dir()


def test_a_leftover_that_stays_does_not_stop_gc(three, shared, age):
    stuck = shared / f"v1/.tiny.{RANDOM}.tmp"
    (stuck / "inside").mkdir(parents=True)
    age(stuck, 100)
    result = three[0]("cache", "gc", "--tier", "shared", "--max-size", 0, code=ENVIRONMENT)
    assert str(stuck) in result.stderr and held(shared) == []


def test_gc_goes_on_past_a_loop_of_links(three, shared):
    for link in (shared / "v1/loop", shared / f"v1/tiny/{'1' * 32}.mdb", shared / "loop"):
        link.symlink_to(link)
    result = three[0]("cache", "gc", "--tier", "shared", "--max-size", 0, code=ENVIRONMENT)
    assert "removed 3 bundles" in result.stdout and result.stderr.count("symbolic links") == 2


def test_gc_deletes_where_a_full_disk_has_no_room_for_a_new_name(three, tamper, shared):
    command, found = three
    command("cache", "pin", 0)
    gc(command, "shared", "--max-size", 0, prefix=tamper("-c", "rename", "-e", errno.ENOSPC))
    assert held(shared) == [found[0]]


def test_gc_frees_a_full_local_disk(megaaot, mounts, manifest):
    disk = mounts.mount("-t", "tmpfs", "-o", "size=1m", "none")
    megaaot.env["MEGAAOT_CACHE"] = disk
    megaaot("build", manifest, "--set", "n=" + ",".join(map(str, range(1, 100))))
    megaaot("build", manifest, "--set", "n=1,2")
    megaaot("cache", "pin", "tiny.lock")
    with pytest.raises(OSError, match="No space"):
        (disk / "ballast").write_bytes(bytes(1 << 20))
    before = (disk / "data.mdb").stat().st_size
    assert len(gc(megaaot, "local", "--max-age", 0)["removed"]) == 97
    assert (disk / "data.mdb").stat().st_size < before / 2
    megaaot("fetch", "tiny.lock")
    megaaot("cache", "verify")


def test_gc_removes_a_damaged_database_and_a_dead_collectors_copy(megaaot, manifest):
    megaaot("build", manifest)
    leftovers = [megaaot.cache / f"data.mdb.{suffix}" for suffix in ("damaged", "compact")]
    for path in leftovers:
        path.write_bytes((megaaot.cache / "data.mdb").read_bytes()[:-100])
    assert gc(megaaot, "local")["kept"] == 1
    assert not any(path.exists() for path in leftovers)


@pytest.mark.parametrize("need", [None, "limit", "full_disk"])
def test_gc_keeps_a_database_that_it_finds_damaged_only_if_there_is_room(
    megaaot, manifest, request, need
):
    cache = megaaot.cache
    if need == "full_disk":
        cache = request.getfixturevalue("mounts").mount("-t", "tmpfs", "-o", "size=1m", "none")
        megaaot.env["MEGAAOT_CACHE"] = cache
    megaaot("build", manifest)
    os.truncate(cache / "data.mdb", 9000)
    if need == "full_disk":
        with pytest.raises(OSError, match="No space"):
            (cache / "ballast").write_bytes(bytes(1 << 20))
    gc(megaaot, "local", "--max-size", "8K" if need == "limit" else "1G")
    assert [path.name for path in cache.glob("data.*")] == ([] if need else ["data.mdb.damaged"])


def test_gc_shrinks_a_database_that_is_linked_from_elsewhere(megaaot, manifest, tmp_path):
    megaaot("build", manifest, "--set", "n=1,2,3")
    moved = (megaaot.cache / "data.mdb").rename(tmp_path / "moved.mdb")
    (megaaot.cache / "data.mdb").symlink_to(moved)
    before = moved.stat().st_size
    gc(megaaot, "local", "--max-age", 0)
    assert moved.stat().st_size < before and (megaaot.cache / "data.mdb").is_symlink()


def test_gc_is_not_fooled_by_a_date_in_the_future(three, shared, age):
    command, (oldest, middle, newest) = three
    folder = shared / "v1/tiny"
    litter = folder / f".{oldest}.mdb.{RANDOM}.tmp"
    litter.touch()
    for path in (litter, folder / f"{middle}.mdb"):
        age(path, -365)
    # This host's clock may well be a minute behind the server's.
    age(folder / f"{newest}.mdb", -1 / 1440)
    assert removed(gc(command, "shared", "--max-age", "40d")) == [] and not litter.exists()
    size = (folder / f"{oldest}.mdb").stat().st_size
    assert removed(gc(command, "shared", "--max-size", 2 * size, "--dry-run")) == [middle]
    # Its age counts from when the date was set.
    assert removed(gc(command, "shared", "--max-age", "1ms")) == sorted([oldest, middle])
    assert removed(gc(command, "shared", "--max-age", 0)) == [newest]


def modes(root):
    return {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in root.rglob("*")}


@pytest.mark.parametrize("umask", [0o077, 0o000], ids=oct)
def test_permissions_follow_the_root_and_not_the_umask(node, manifest, shared, tmp_path, umask):
    shared.mkdir()
    shared.chmod(0o2770)
    for root in (shared, tmp_path / "new/below/it"):
        node(root)("build", manifest, umask=umask)
        node(root)("cache", "pin", "tiny.lock", umask=umask)
    assert modes(shared) == {(True, 0o2770), (False, 0o660)}
    assert modes(tmp_path / "new") == {(True, 0o2775), (False, 0o664)}


@pytest.mark.parametrize("mode", [0o2775, 0o775], ids=oct)
def test_two_users_of_one_group_share_a_cache(client, node, mounts, tmp_path, flip, age, mode):
    # The test's own directory is out of their reach.
    place = mounts.mount("-t", "tmpfs", "none", at="/mnt")
    root, group = tmp_path.joinpath(place, "shared"), 61000
    root.mkdir()
    os.chown(root, 0, group)
    root.chmod(mode)

    def run(command, user, *words, groups=(group,), **more):
        command.program = shutil.copy(command.program, place)
        env = {"MEGAAOT_CACHE": f"{place}/{command.cache.name}", "MEGAAOT_EVENTS": None}
        who = {"user": user, "group": user, "extra_groups": groups, "umask": 0o077}
        return command(*words, env=env, cwd=place, **who, **more).stdout

    run(client(root), 61001, "publish", 0, 1)
    (file,) = root.rglob("*.mdb")
    age(file, 30)
    assert run(client(root), 61002, "publish", 0, 2) == "1\n"
    assert time.time() - file.stat().st_mtime < 86400
    flip(file)
    assert run(client(root), 61002, "publish", 0, 2) == "2\n"
    assert run(client(root), 61003, "find", 0, groups=()) == "2\n"
    run(client(root), 61003, "publish", 3, 1, groups=(), code=ENVIRONMENT)
    assert {path.stat().st_gid for path in root.rglob("*")} == {group}
    run(node(root), 61001, "cache", "gc", "--tier", "shared", "--max-size", 0)
    assert held(root) == []
