"""`megaaot doctor` on mounts that are dead, full or read-only."""

import time


def examine(megaaot, *options, **how):
    checks = megaaot.json("doctor", *options, **how)["checks"]
    return {c["name"]: f"{c['status']}: {c['detail']} / {c['mend']}" for c in checks}


def test_dead_mounts_cost_one_timeout_together(megaaot, mounts, shared):
    dead = mounts.hanging(shared)
    roots = ":".join(f"{dead}/{i}" for i in range(20))
    env = {"MEGAAOT_TIMEOUT": 2, "MEGAAOT_CACHE": dead / "cache", "MEGAAOT_SHARED": roots}
    env |= {"MEGAAOT_EVENTS": dead / "events", "MEGAAOT_TOOLKIT": dead}
    start = time.monotonic()
    checks = examine(megaaot, env=env, code=5)
    # A timeout for each directory would come to 40 seconds.
    assert time.monotonic() - start < 20
    for name in ("compiler", "local_cache", "shared_cache", "events"):
        assert checks[name].startswith("failed: ") and "does not answer" in checks[name]
    assert checks["settings"].startswith("ok: ")


def test_a_full_disk_and_a_read_only_one_are_warned_of(megaaot, mounts):
    full = mounts.mount("-t", "tmpfs", "-o", "size=1m", "tmpfs")
    assert "1.0 MiB free / free some space" in examine(megaaot, "--cache", full)["local_cache"]
    locked = mounts.mount("-t", "tmpfs", "-o", "ro", "tmpfs")
    checks = examine(megaaot, "--cache", locked, "--shared", locked)
    assert "read-only / to store bundles" in checks["local_cache"]
    assert "builds here can't publish" in checks["shared_cache"]
    assert "cannot create" in examine(megaaot, "--cache", locked / "new", code=5)["local_cache"]
