"""Bundles with read lists in a shared directory, and under the commands that look after caches."""

import itertools
import re
import shlex
import shutil

import numpy as np
import pytest

from tests.promises.recording import record

CORRUPT = 4


def train(command, reads="A", **env):
    """Loads the step, after recording it if need be. Returns whether it was recorded."""
    record(command, ["a", "b"], reads=reads, env=env)
    return bool(command.events("before_build"))


def load(command, code=0, prefix=(), **env):
    """Only loads. The result's stdout has the lists that the reader got."""
    env |= {"ONLY_LOAD": 1}
    return record(command, ["a", "b"], reads="unused", env=env, code=code, prefix=prefix)


def markers(shared):
    return sorted(shared.glob("v1/recorded/reads/*/*"))


def bundle_of(marker):
    return marker.parents[2] / f"{marker.suffix[1:]}.mdb"


def problems(command, *options, code=0):
    tiers = command.json("cache", "verify", *options, code=code)["tiers"]
    return [[problem["status"] for problem in tier["problems"]] for tier in tiers]


def test_another_node_finds_the_list_and_then_needs_no_shared_cache(node, shared):
    assert train(node(), A=1)
    assert train(node(), A=2)
    reader = node()
    for value in (1, 2):
        assert load(reader, A=value).stdout == "A\n"
    assert 'read:A (wanted "3", found' in load(node(), A=3, code=1).stderr
    assert "batch (wanted 8, found 4). Record" in load(node(), A=1, BATCH=8, code=1).stderr
    shutil.rmtree(shared)
    for value in (1, 2):
        load(reader, A=value)


def test_the_list_that_was_published_last_is_tried_first(node, shared, age):
    train(node(), "A", A=1)
    [first] = markers(shared)
    train(node(), "A B", A=2)
    [second] = set(markers(shared)) - {first}
    age(first, 1)
    assert load(node(), A=1).stdout == "A B\nA\n"
    age(second, 2)
    assert load(node(), A=1).stdout == "A\n"


def test_a_miss_is_explained_by_the_nearest_of_the_shared_bundles(node):
    for value in (1, 2, 3):
        train(node(), "A B C", A=value, B=value, C=value)
    for value in (1, 2, 3):
        reader = node()
        load(reader, A=value, B=value, C=9, code=1)
        [miss] = reader.events("aot_cache_miss")
        assert miss["attributes"]["fields"] == ["read:C"]


def test_a_hit_opens_one_bundle_and_the_next_hit_is_local(node, shared, strace, tmp_path):
    train(node(), A=1)
    reader = node()

    def opened(log):
        load(reader, A=1, prefix=strace(tmp_path / log, "-e", "trace=%file"))
        calls = "".join(file.read_text() for file in tmp_path.glob(f"{log}.*"))
        return sorted(re.findall(f'"({shared}[^"]*)"', calls))

    [marker] = markers(shared)
    assert opened("first") == list(map(str, [bundle_of(marker), marker.parents[1], marker.parent]))
    assert opened("second") == []


def test_a_read_only_mount_serves_hits_and_keeps_new_recordings_local(node, shared, mounts):
    train(node(), A=1)
    reader = node(mounts.mount("--bind", "-o", "ro", shared))
    assert not train(reader, A=1)
    reader("cache", "push")
    assert train(reader, A=2)
    assert not train(reader, A=2)
    assert len(markers(shared)) == 1


def test_a_host_that_has_missed_sees_a_list_that_another_publishes(node, shared, mounts):
    reader = node(mounts.remote(shared))
    for value in (1, 2):
        load(reader, A=value, code=1)
        train(node(), A=value)
        load(reader, A=value)


def test_a_mount_that_hangs_leaves_time_for_the_next(node, shared, mounts, tmp_path):
    train(node(), A=1)
    load(node(mounts.hanging(tmp_path / "dead"), shared), A=1, MEGAAOT_TIMEOUT="3s")


def test_fetch_and_push_carry_the_list(node, shared, tmp_path):
    train(node(), A=1)
    fetcher = node()
    fetcher("fetch", "recorded.lock")
    load(fetcher, A=1, MEGAAOT_SHARED=None)
    fetcher("cache", "push", "--shared=other")
    load(node(tmp_path / "other"), A=1)


def test_the_commands_show_and_run_what_record_locked(node, shared):
    command = node()
    train(command, "A B", A=1, B='x "y"', MEGAAOT_SHARED=None)
    trainer = [command.top / "tests/promises/record", "k.cubin", "own.lock", "step", "unused"]
    env = {"LD_LIBRARY_PATH": command.top / "tests/fake", "A": 1, "B": 'x "y"', "ONLY_LOAD": 1}
    command("record", "--lock=job.lock", "--", *trainer, env=env)
    load(node(), A=1, B='x "y"')
    [shown] = node().json("inspect", "job.lock")["bundles"]
    assert (shown["read_list"], shown["reads"]) == ("A B", {"read:A": "1", "read:B": 'x "y"'})
    assert '\n  read:A "1"\n' in command("inspect", "job.lock").stdout
    listed = command("cache", "list").stdout
    assert "batch=4" in listed
    assert "reads." not in listed + command("inspect", "job.lock", "--dot").stdout
    runner = node()
    np.save(command.directory / "w.npy", np.zeros(4, np.float32))
    runner("run", "job.lock", "--set=batch=4", "--state=.", "--steps=0", env=env)
    [loaded] = runner.events("after_load")
    assert loaded["attributes"]["key"] == shown["key"]


@pytest.mark.parametrize("tier", ["local", "shared"])
def test_gc_takes_a_list_with_its_last_bundle_and_a_pin_keeps_it(node, shared, tier):
    command = node()
    if tier == "local":
        del command.env["MEGAAOT_SHARED"]
    train(command, "A", A=1)
    shutil.copyfile(command.directory / "recorded.lock", command.directory / "pinned.lock")
    command("cache", "pin", "pinned.lock")
    train(command, "A", A=2)
    train(command, "A B", A=3)
    command("cache", "gc", f"--tier={tier}", "--max-size=0")
    reader = node() if tier == "shared" else command
    assert load(reader, A=3, code=1).stdout == "A\n"
    load(reader, A=1)
    assert len(markers(shared)) == (tier == "shared")
    command("cache", "unpin", "pinned.lock")
    command("cache", "gc", "--tier=all", "--max-size=0")
    assert load(command, A=1, code=1).stdout == ""
    assert not list(shared.glob("v1/recorded/reads/*"))


def test_gc_keeps_the_marker_of_a_bundle_that_a_dead_collector_had_aside(node, shared, age):
    train(node(), A=1)
    [marker] = markers(shared)
    bundle = bundle_of(marker)
    bundle.rename(bundle.with_name(f".{bundle.name}.{'0' * 16}.old"))
    litter = marker.with_name(f".{marker.name}.{'0' * 16}.tmp")
    litter.touch()
    age(litter, 1)
    node()("cache", "gc", "--tier=shared")
    assert markers(shared) == [marker]
    load(node(), A=1)


def test_gc_writes_the_marker_again_of_a_bundle_that_is_pushed_meanwhile(node, shared, tamper):
    writer = node()
    train(writer, A=1)
    [marker] = markers(shared)
    push = [writer.program, "cache", "push", f"--cache={writer.cache}", f"--shared={shared}"]
    meanwhile = tamper("-u", marker, "-c", "unlink", "-m1", "-x", shlex.join(map(str, push)))
    collected = node()("cache", "gc", "--tier=shared", "--max-size=0", prefix=meanwhile)
    assert "pushed" in collected.stdout
    load(node(), A=1)


def test_a_push_that_is_killed_at_any_call_is_finished_by_the_next(node, shared, tamper):
    writer = node()
    train(writer, A=1, MEGAAOT_SHARED=None)
    left_unindexed = 0
    for call in itertools.count(1):
        shared.mkdir()
        pushed = writer("cache", "push", prefix=tamper("-u", shared, "-k", "-n", call), code=None)
        if "tamper:" not in pushed.stderr:
            break
        listed = [marker for marker in markers(shared) if not marker.name.startswith(".")]
        assert all(bundle_of(marker).exists() for marker in listed)
        left_unindexed += any(shared.rglob("*.mdb")) and not listed
        writer("cache", "push")
        assert problems(writer, "--tier=shared") == [[]]
        shutil.rmtree(shared)
    assert left_unindexed


@pytest.mark.parametrize("cure", ["record", "push", "repair"])
def test_a_lost_marker_is_a_miss_until_it_is_written_again(node, shared, cure):
    writer = node()
    train(writer, A=1)
    [marker] = markers(shared)
    marker.unlink()
    assert "`megaaot cache verify --repair` mends" in load(node(), A=1, code=1).stderr
    assert problems(node(), code=CORRUPT) == [[], ["unindexed"]]
    if cure == "record":
        assert train(node(), A=1)
    elif cure == "push":
        writer("cache", "push")
    else:
        assert problems(node(), "--repair") == [[], ["restored"]]
    assert problems(writer) == [[], []]
    load(node(), A=1)


def test_wrong_and_stale_markers_are_passed_over(node, shared):
    train(node(), "B", B=1, BATCH=8)
    [foreign] = markers(shared)
    train(node(), A=1)
    [marker] = set(markers(shared)) - {foreign}
    for name in (foreign.name, f"{marker.stem}.{'0' * 32}", "junk"):
        (marker.parent / name).touch()
    marker.write_text("anything")
    assert load(node(), A=1).stdout == "A\n"
    assert load(node(), A=2, B=1, code=1).stdout == "A\n"
    shutil.rmtree(marker.parent)
    marker.parent.touch()
    assert load(node(), A=1, code=1).stderr.startswith("3: ")
    node()("cache", "gc", "--tier=shared")


def test_a_damaged_bundle_does_not_hide_the_others_of_its_list(node, shared, flip):
    values = {}
    for value in (1, 2):
        train(node(), A=value)
        [marker] = set(markers(shared)) - set(values)
        values[marker] = value
    first, second = markers(shared)
    flip(bundle_of(first))
    load(node(), A=values[second])
    assert load(node(), A=values[first], code=1).stderr.startswith("4: ")
    assert load(node(), A=3, code=1).stderr.startswith("3: ")
    assert train(node(), A=values[first])
    load(node(), A=values[first])


def test_only_a_signed_list_reaches_the_reader(node):
    stranger = node()
    stranger("keygen", "ci.key")
    train(stranger, "A STRANGE", A=1)
    trusting = {"MEGAAOT_TRUSTED_KEYS": "ci.key.pub"}
    for reader in (stranger, node()):
        refused = load(reader, A=1, code=1, **trusting)
        assert refused.stdout == ""
        assert "it is not signed" in refused.stderr
    assert train(node(), A=1, MEGAAOT_SIGNING_KEY="ci.key")
    for reader in (stranger, node()):
        assert load(reader, A=1, **trusting).stdout == "A\n"
