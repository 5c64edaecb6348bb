"""Errors that pass, errors that don't, mounts that hang, and damaged files."""

import errno
import itertools
import os
import shutil
import subprocess
import time

import pytest

MISS, CORRUPT, ENVIRONMENT = 3, 4, 5
PASSING = [errno.ESTALE, errno.EIO, errno.EINTR, errno.EAGAIN]


def files(root):
    return [path for path in root.rglob("*") if path.is_file() or path.name.startswith(".")]


@pytest.mark.parametrize("error", PASSING, ids=errno.errorcode.get)
@pytest.mark.parametrize("action", ["hit", "miss", "publish", "adopt"])
def test_a_passing_fault_at_any_call_is_retried_with_an_event(
    client, tamper, shared, action, error
):
    words, code, out = {
        "hit": (("find", 0), 0, "1\n"),
        "miss": (("find", 3), MISS, ""),
        "publish": (("publish", 0, 1), 0, "1\n"),
        "adopt": (("publish", 0, 2), 0, "1\n"),
    }[action]
    client()("publish", 0, 1)
    for call in itertools.count(1):
        if action == "publish":
            shutil.rmtree(shared)
        command = client()
        result = command(
            *words, prefix=tamper("-u", shared, "-m1", "-n", call, "-e", error), code=code
        )
        assert result.stdout == out
        if not result.stderr.startswith("tamper:"):
            break
        # The publish is done by then, and a collector removes the temporary name.
        if result.stderr == "tamper: unlink\n":
            continue
        retries = [event["attributes"] for event in command.events("aot_retry")]
        assert [retry["attempt"] for retry in retries] == [1], (call, result.stderr)
        assert os.strerror(error) in retries[0]["cause"]
        assert [file.stat().st_mode & 0o777 for file in files(shared)] == [0o664], result.stderr
    assert call > 3


def test_retries_back_off_and_end(client, tamper, shared):
    client()("publish", 0, 1)
    reader = client()
    result = reader("find", 0, prefix=tamper("-u", shared, "-e", errno.EIO), code=ENVIRONMENT)
    assert "Input/output error (tried 9 times)" in result.stderr
    retries = reader.events("aot_retry")
    assert [retry["attributes"]["attempt"] for retry in retries] == list(range(1, 9))
    assert {(r["attributes"]["max_retries"], r["attributes"]["operation"]) for r in retries} == {
        (8, "read")
    }
    for attempt, (before, after) in enumerate(itertools.pairwise(retries)):
        assert after["time"] - before["time"] >= 0.0025 * 2**attempt


def test_a_failing_directory_is_skipped_with_an_event(client, tamper, tmp_path):
    bad, good = tmp_path / "bad", tmp_path / "good"
    client(good)("publish", 0, 1)
    reader = client(bad, good)
    assert reader("find", 0, prefix=tamper("-u", bad, "-e", errno.EACCES)).stdout == "1\n"
    (event,) = reader.events()
    assert event["name"] == "aot_cache_fault" and str(bad) in event["attributes"]["aot_path"]


def test_a_link_that_is_made_and_reported_as_failed_is_a_win(client, tamper, shared):
    writer = client()
    writer("publish", 0, 1, prefix=tamper("-u", shared, "-c", "link", "-le", errno.EEXIST))
    assert len(writer.events("after_aot_artifact_save")) == len(files(shared)) == 1


def test_a_filesystem_without_hard_links_works(client, tamper, shared):
    client()("publish", 0, 1, prefix=tamper("-u", shared, "-c", "link", "-e", errno.EPERM))
    assert client()("find", 0).stdout == "1\n" and len(files(shared)) == 1


@pytest.mark.parametrize("error", [errno.ENOSPC, errno.EDQUOT], ids=errno.errorcode.get)
@pytest.mark.parametrize("call", ["mkdir", "write", "fsync", "link"])
def test_no_space_fails_clearly_and_leaves_nothing(client, tamper, shared, call, error):
    writer, full = client(), tamper("-u", shared, "-c", call, "-e", error)
    result = writer("publish", 0, 1, prefix=full, code=ENVIRONMENT)
    assert f"{os.strerror(error)}; free some" in result.stderr and str(shared) in result.stderr
    assert files(shared) == [] and writer.events() == []


def test_a_build_into_a_full_disk_keeps_its_work(node, mounts, manifest):
    root = mounts.mount("-t", "tmpfs", "-o", "size=8k", "none")
    writer = node(root)
    assert "No space left" in writer("build", manifest, code=ENVIRONMENT).stderr
    assert files(root) == []
    subprocess.run(["mount", "-o", "remount,size=1m", root], check=True)
    assert writer.json("build", manifest)["compiled"] == 0
    node(root)("fetch", "tiny.lock")


def test_one_deadline_holds_however_many_mounts_hang(client, mounts, shared):
    client()("publish", 0, 1)
    dead = mounts.hanging(shared)
    roots, timeout = [dead / str(i) for i in range(20)], {"MEGAAOT_TIMEOUT": 2}
    for words in [("find", 0), ("publish", 1, 1)]:
        start = time.monotonic()
        assert "does not answer" in client(*roots)(*words, env=timeout, code=ENVIRONMENT).stderr
        # A timeout for each directory would come to 40 seconds.
        assert time.monotonic() - start < 20


def test_directories_after_one_that_hangs_are_tried(node, mounts, shared, manifest):
    node()("build", manifest, "--set", "n=1,2,3")
    reader = node(mounts.hanging(shared), shared)
    result = reader("fetch", "tiny.lock", env={"MEGAAOT_TIMEOUT": 4})
    assert result.stdout.count("fetched") == 3
    # Only the first lookup waits for it.
    assert result.stderr.count(".mdb does not answer") == 1


def test_later_directories_that_hang_leave_time_to_publish(client, mounts, shared, tmp_path):
    dead = mounts.hanging(tmp_path / "dead")
    writer = client(shared, dead / "a", dead / "b")
    writer("publish", 0, 1, env={"MEGAAOT_TIMEOUT": 6})
    first, second, saved = writer.events()
    assert (first["name"], saved["name"]) == ("aot_cache_fault", "after_aot_artifact_save")
    assert second["time"] - first["time"] < 6


def test_a_corrupt_entry_is_refused_and_the_next_build_repairs_it(node, manifest, shared, flip):
    node()("build", manifest)
    (file,) = shared.rglob("*.mdb")
    sound = file.read_bytes()
    flip(file)
    reader = node()
    result = reader("fetch", "tiny.lock", code=CORRUPT)
    assert f"{file} is refused" in result.stderr and "`megaaot build` replaces it" in result.stderr
    assert reader.events("aot_cache_miss")[0]["attributes"]["reason"] == "refused"
    reader("fetch", "tiny.lock", env={"MEGAAOT_SHARED": None}, code=MISS)
    assert "replacing it" in node()("build", manifest).stderr
    assert file.read_bytes() == sound
    reader("fetch", "tiny.lock")


def test_a_corrupt_entry_does_not_hide_a_later_directory(client, shared, flip, tmp_path):
    for root in (shared, tmp_path / "later"):
        client(root)("publish", 0, 1)
    flip(next(shared.rglob("*.mdb")))
    reader = client(shared, tmp_path / "later")
    assert reader("find", 0).stdout == "1\n"
    assert "checksum" in reader.events("aot_cache_fault")[0]["attributes"]["cause"]


@pytest.mark.parametrize("variant", [3, 2], ids=["same size", "another size"])
def test_a_host_that_saw_the_damage_sees_the_repair(client, mounts, shared, flip, variant):
    client()("publish", 0, 1)
    flip(next(shared.rglob("*.mdb")))
    reader = client(mounts.remote(shared))
    reader("find", 0, code=CORRUPT)
    client()("publish", 0, variant)
    assert reader("find", 0).stdout == f"{variant}\n"


def test_a_pipe_in_an_entrys_place_is_refused_and_replaced(client, shared):
    client()("publish", 0, 1)
    (file,) = shared.rglob("*.mdb")
    file.unlink()
    os.mkfifo(file)
    assert "not a regular file" in client()("find", 0, code=CORRUPT).stderr
    assert client()("publish", 0, 2).stdout == "2\n"
