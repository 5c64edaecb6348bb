"""A process is killed before each of its system calls in turn, in whichever thread it comes."""

import itertools
import shutil

import pytest

KILLED, MISS, CORRUPT = 137, 3, 4


def state(command):
    result = command("find", 0, code=None)
    return result.returncode or result.stdout.strip()


@pytest.mark.parametrize("old", [MISS, CORRUPT], ids=["first publish", "repair"])
def test_a_killed_writer_leaves_the_old_state_or_the_new(client, tamper, shared, flip, old):
    template = shared.with_name("template")
    client(template)("publish", 0, 1)
    flip(next(template.rglob("*.mdb")))
    seen = []
    for call in itertools.count(1):
        shutil.rmtree(shared, ignore_errors=True)
        if old == CORRUPT:
            shutil.copytree(template, shared)
        writer, reader = client(), client()
        # Until it opens its events file, the program is only being loaded.
        kill = tamper("-a", writer.events_file, "-kn", call)
        result = writer("publish", 0, 2, prefix=kill, code=None)
        in_shared = state(reader)
        if result.returncode == 0:
            break
        assert result.returncode == KILLED, result.stderr
        assert in_shared in (old, "2"), f"call {call}"
        local = writer("find", 0, env={"MEGAAOT_SHARED": None}, code=None)
        assert (local.returncode, local.stdout) in [(MISS, ""), (0, "2\n")], f"call {call}"
        seen.append((in_shared, local.returncode))
        winner = "3" if in_shared == old else "2"
        assert writer("publish", 0, 3).stdout.strip() == state(writer) == winner
        assert in_shared == winner or state(reader) == winner
        for command in (writer, reader):
            shutil.rmtree(command.cache)
    assert in_shared == "2"
    assert set(seen) == {(old, MISS), (old, 0), ("2", 0)}
    print(f"killed at {len(seen)} calls")


def test_what_a_killed_collector_had_aside_is_put_back(client, node, tamper, shared, age):
    client()("publish", 0, 1)
    (file,) = shared.rglob("*.mdb")
    age(file, 2)
    gc = ("cache", "gc", "--tier", "shared", "--max-age", "1d")
    # A build renews the file just as it is moved, and the collector dies before it sees that.
    renew_and_die = f"touch {file.parent}/.*.old"
    hold = tamper("-u", f"{file.parent}/.", "-c", "open", "-x", renew_and_die, "-k")
    node()(*gc, prefix=hold, code=KILLED)
    assert state(client()) == MISS
    node()(*gc)
    assert state(client()) == "1"
    assert list(file.parent.iterdir()) == [file]
