"""Runs stress.c. nfs.sh runs it on real NFS."""

import errno
import json


def check(result):
    print(result.stdout)
    counts = json.loads(result.stdout)
    assert [counts[name] for name in ("crashes", "wrong", "two_winners", "lost")] == [0] * 4
    assert min(counts[name] for name in ("collected", "races_lost", "promised", "hits")) > 0
    return counts


def test_two_mounts(node, mounts, shared, tmp_path):
    roots = [mounts.remote(shared) / "cache" for _ in range(2)]
    counts = check(node(program="stress")(*roots, tmp_path / "nodes", 4))
    assert counts["gave_up"] == 0


def test_injected_faults(node, tamper, shared, tmp_path):
    errors = [errno.ESTALE, errno.EIO, errno.EINTR, errno.EAGAIN]
    faults = tamper("-u", shared, "-r", 200, *(f"-e{error}" for error in errors))
    counts = check(node(program="stress")(shared, shared, tmp_path / "nodes", 2, prefix=faults))
    assert counts["retries"] > 0
