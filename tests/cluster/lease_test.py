"""One builder for each key."""

import json
import select
import signal
import subprocess
import time

import pytest

# Long enough that a busy machine doesn't starve a live holder's heartbeat.
PATIENCE = 2


def build_together(commands, manifest):
    processes = [command.start("build", manifest, "--json") for command in commands]
    outputs = [process.communicate(timeout=200) for process in processes]
    assert [process.returncode for process in processes] == [0] * len(commands), outputs
    results = [json.loads(out) for out, _ in outputs]
    assert sum(result["compiled"] for result in results) == 1
    assert [result["bundles"][0]["status"] for result in results].count("built") == 1
    assert len({result["bundles"][0]["digest"] for result in results}) == 1
    for tier in ("shared", "cache"):
        assert not list((manifest.parent / tier).rglob("*.lease*"))


def test_32_nodes_compile_once(node, manifest):
    build_together([node() for _ in range(32)], manifest)


def test_32_nodes_on_two_mounts_compile_once(node, mounts, shared, manifest):
    roots = [mounts.remote(shared) for _ in range(2)]
    build_together([node(roots[i % 2]) for i in range(32)], manifest)


def test_32_processes_with_no_shared_tier_compile_once(megaaot, manifest):
    build_together([megaaot] * 32, manifest)


@pytest.fixture
def contend(client):
    started = []

    def start(*roots, count=1, patience=PATIENCE):
        started.append(client(*roots).start("lease", count, patience, stdin=subprocess.PIPE))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def holders(processes, seconds):
    ready = select.select([process.stdout for process in processes], [], [], seconds)[0]
    return [process for process in processes if process.stdout in ready]


def waits_of(process):
    assert holders([process], 60)
    return int(process.stdout.readline().removeprefix("held "))


def test_a_holder_killed_on_this_host_is_not_waited_for(contend):
    first = contend()
    assert waits_of(first) == 0
    first.kill()
    first.wait()
    assert waits_of(contend(patience=3600)) == 0


def test_a_slow_holder_keeps_its_lease_and_a_stopped_one_has_one_heir(contend, mounts, shared):
    roots = [mounts.remote(shared) for _ in range(2)]
    first = contend(roots[0])
    assert waits_of(first) == 0
    waiters = [contend(roots[i % 2]) for i in range(8)]
    assert holders(waiters, 2 * PATIENCE) == []
    first.send_signal(signal.SIGSTOP)
    assert holders(waiters, 60)
    time.sleep(1.5 * PATIENCE)
    (heir,) = holders(waiters, 0)
    heir.communicate("")
    waiters.remove(heir)
    assert holders(waiters, 60)


def test_the_many_leases_of_a_dead_host_cost_one_wait(contend, shared):
    first = contend(count=12)
    assert waits_of(first) == 0
    first.kill()
    first.wait()
    for file in shared.rglob("*.lease.0"):
        file.write_text("0" * 32 + file.read_text()[32:])
    second = contend(count=12)
    assert waits_of(second) == 1
    second.communicate("")
    assert not list(shared.rglob("*.lease*"))


def test_a_build_takes_over_from_a_killed_build(node, manifest, tamper, shared):
    at_publish = tamper("-u", shared, "-c", "link", "-kn", 2)
    node()("build", manifest, prefix=at_publish, code=137)
    assert list(shared.rglob("*.lease.0")) and not list(shared.rglob("*.mdb"))
    build_together([node() for _ in range(4)], manifest)
