"""What a lookup asks of a shared directory, and where the local cache goes."""

import errno
import re

import pytest

MISS, ENVIRONMENT = 3, 5


def traced(log):
    return [line for file in log.parent.glob(f"{log.name}.*") for line in file.open()]


def calls_on(root, log):
    """The names of the calls that touched `root`, however the C library spells them."""
    names = [line.split("(")[0] for line in traced(log) if re.search(f'[<"]{root}', line)]
    return sorted(re.sub("^(newfstatat|fstat)$", "stat", name) for name in names)


def test_directories_are_tried_in_order(client, tmp_path):
    first, second, absent = (tmp_path / name for name in ("first", "second", "absent"))
    client(first)("publish", 0, 1)
    client(second)("publish", 0, 2)
    client(second)("publish", 1, 2)
    assert client(absent, first, second)("find", 0).stdout == "1\n"
    assert client(second, first)("find", 0).stdout == "2\n"
    assert client(first, second)("find", 1).stdout == "2\n"
    assert not absent.exists()


def test_only_the_first_is_published_to_and_only_what_none_has(client, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    client(second)("publish", 0, 1)
    assert client(first, second)("publish", 0, 2).stdout == "1\n"
    client(first, second)("publish", 1, 2)
    assert [file.parent.name for file in first.rglob("*.mdb")] == ["p1"]
    assert [file.parent.name for file in second.rglob("*.mdb")] == ["p0"]


def test_a_hit_is_one_open_and_the_next_is_local(node, manifest, strace, shared, tmp_path):
    node()("build", manifest)
    reader = node()
    reader("fetch", "tiny.lock", prefix=strace(tmp_path / "first"))
    assert calls_on(shared, tmp_path / "first") == ["close", "openat", "read", "stat"]
    assert all("O_RDONLY" in line for line in traced(tmp_path / "first") if f'"{shared}' in line)
    reader("fetch", "tiny.lock", prefix=strace(tmp_path / "second"))
    assert calls_on(shared, tmp_path / "second") == []


def test_a_miss_lists_nothing_and_never_waits(node, manifest, strace, shared, tmp_path):
    node()("build", manifest)
    next(shared.rglob("*.mdb")).unlink()
    reader, log = node(), tmp_path / "log"
    reader("fetch", "tiny.lock", prefix=strace(log), code=MISS)
    assert calls_on(shared, log) == ["close", "fstatfs", "openat", "openat", "openat"]
    assert not [line for line in traced(log) if "nanosleep(" in line]
    assert [event["name"] for event in reader.events()] == ["aot_cache_miss"]


def test_a_node_copies_once_for_all_its_ranks(client, strace, shared, tmp_path):
    client()("publish", 0, 1)
    # A slow open, so that all the ranks miss together.
    slow = ["-P", next(shared.rglob("*.mdb")), "-e", "inject=openat:delay_enter=1s"]
    rank, log = client(), tmp_path / "log"
    ranks = [rank.start("find", 0, prefix=strace(log, *slow)) for _ in range(8)]
    assert [process.communicate()[0] for process in ranks] == ["1\n"] * 8
    assert calls_on(shared, log).count("openat") == 1


@pytest.mark.parametrize("options", [(), ("ro",)], ids=["writable", "read-only"])
def test_a_stale_negative_lookup_is_seen_through(client, mounts, shared, options):
    reader = client(mounts.remote(shared, *options) / "new")
    # First the root is remembered as absent, then a program's directory, then a file.
    for number in (0, 1, 3):
        reader("find", number, code=MISS)
        assert reader.events("aot_retry") == []
        client(shared / "new")("publish", number, 1)
        assert reader("find", number).stdout == "1\n"
        (retry,) = reader.events("aot_retry")
        assert "stale negative lookup" in retry["attributes"]["cause"]
    assert len([path for path in shared.rglob("*") if path.is_file()]) == 3


def test_a_read_only_mount_serves_readers_and_cached_builds(node, mounts, shared, manifest):
    node()("build", manifest)
    root = mounts.mount("--bind", "-o", "ro", shared)
    assert node(root).json("fetch", "tiny.lock")["bundles"][0]["status"] == "fetched"
    assert node(root).json("build", manifest)["compiled"] == 0
    result = node(root)("build", manifest, "--set", "n=2", code=ENVIRONMENT)
    assert "Read-only file system" in result.stderr and str(root) in result.stderr
    assert node(shared.with_name("mine"), root).json("build", manifest, "--set", "n=1,2")


def at_home(home):
    return {"MEGAAOT_CACHE": None, "XDG_CACHE_HOME": None, "HOME": home}


def test_a_default_cache_leaves_a_network_home(megaaot, mounts, local_disk, manifest, tmp_path):
    home = mounts.remote(tmp_path / "home")
    result = megaaot("build", manifest, env=at_home(home))
    assert f"network filesystem (FUSE), so the local cache is {local_disk};" in result.stderr
    assert (local_disk / "data.mdb").exists() and local_disk.stat().st_mode & 0o077 == 0
    assert list(home.iterdir()) == []


def test_a_default_cache_leaves_a_home_that_hangs(megaaot, mounts, local_disk, tmp_path):
    env = at_home(mounts.hanging(tmp_path / "home")) | {"MEGAAOT_TIMEOUT": 4}
    assert f"does not answer), so the local cache is {local_disk};" in (
        megaaot("cache", "list", env=env).stderr
    )


def test_a_named_cache_on_a_network_filesystem_is_refused(megaaot, mounts, manifest, tmp_path):
    home = mounts.remote(tmp_path / "home")
    result = megaaot("build", manifest, "--cache", home / "a/b", code=ENVIRONMENT)
    assert "network filesystem" in result.stderr and "--shared" in result.stderr
    assert list(home.iterdir()) == []


def test_a_stale_mount_is_not_taken_for_the_disk_under_it(megaaot, tamper):
    stale = tamper("-u", megaaot.cache, "-c", "statfs", "-e", errno.ESTALE)
    assert "does not answer" in megaaot("cache", "list", prefix=stale, code=ENVIRONMENT).stderr
