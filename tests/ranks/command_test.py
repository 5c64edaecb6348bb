"""`megaaot run` as several ranks, on the fake driver and NCCL."""

import os
import runpy
import sys

import numpy as np
import pytest

run_ranks = runpy.run_path("tests/gpu/ranks.py")["run_ranks"]

BUNDLES = os.path.abspath("tests/programs/bundles")
RUN = ["run", f"{BUNDLES}/regression.lock", "--set=batch=256", "--id-file=id", "--in=w=w%r.npy"]
RUN += ["--in=x=x.npy", "--in=labels=y.npy", "--in=rate=r.npy", "--out=w=after%r.npy"]


@pytest.fixture
def fake(megaaot):
    megaaot.env["LD_LIBRARY_PATH"] = str(megaaot.top / "tests/fake")
    np.save(megaaot.directory / "x.npy", np.ones((256, 64), np.float32))
    np.save(megaaot.directory / "y.npy", np.zeros(256, np.int32))
    np.save(megaaot.directory / "r.npy", np.float32(0.5))
    for rank in range(3):
        np.save(megaaot.directory / f"w{rank}.npy", np.full((10, 64), rank, np.float32))
    return megaaot


def only_the_last_has_it(rank):
    shared = f"{BUNDLES}/shared" if rank == 2 else None
    return {"MEGAAOT_CACHE": f"cache{rank}", "MEGAAOT_SHARED": shared}


def test_each_rank_has_its_own_files_and_one_cache_is_enough(fake):
    run_ranks(fake, 3, *RUN, env=only_the_last_has_it)
    # The fake runs no kernels.
    assert [np.load(fake.directory / f"after{rank}.npy")[0, 0] for rank in range(3)] == [0, 1, 2]
    received = [event["attributes"] for event in fake.events("aot_bundle_received")]
    assert sorted((event["rank"], event["sender"]) for event in received) == [(0, 2), (1, 2)]
    assert not (fake.directory / "id").exists()


def test_a_miss_is_every_ranks(fake):
    for result in run_ranks(fake, 2, *RUN, env=only_the_last_has_it, code=3):
        assert "there is no bundle of 'regression'" in result.stderr


@pytest.mark.parametrize("damage", [os.unlink, lambda path: np.save(path, np.float32(0))])
def test_one_ranks_bad_file_stops_them_all(fake, damage):
    damage(fake.directory / "w1.npy")
    results = run_ranks(fake, 3, *RUN, env=only_the_last_has_it, code=None)
    assert [result.returncode for result in results] == [5, 2, 5]
    assert all("w1.npy" in result.stderr for result in results)
    assert "rank 1: " in results[0].stderr
    assert not list(fake.directory.glob("after*"))


def test_collectives_run_alone_only_on_a_launchers_only_rank(fake):
    fake.env["MEGAAOT_SHARED"] = f"{BUNDLES}/shared"
    start = ["run", f"{BUNDLES}/parallel.lock", "--set=batch=448", "--graph=start"]
    np.save(fake.directory / "x.npy", np.ones((448, 64), np.float32))
    np.save(fake.directory / "y.npy", np.zeros(448, np.int32))
    fake(*start, *RUN[4:])
    assert "--id-file" in fake(*start, *RUN[4:], env={"RANK": 1, "WORLD_SIZE": 2}, code=2).stderr
    run_ranks(fake, 3, *start, *RUN[3:])
    assert [np.load(fake.directory / f"after{rank}.npy")[0, 0] for rank in range(3)] == [0, 0, 0]


def test_the_example_trainer_splits_its_samples(fake):
    np.ones((1792, 64), np.float32).tofile(fake.directory / "x")
    np.zeros(1792, np.int32).tofile(fake.directory / "y")
    fake.program = fake.top / "examples/regression/train_parallel"
    arguments = [f"{BUNDLES}/parallel.lock", "id", "x", "y", "w", 10]
    results = run_ranks(fake, 4, *arguments, env=only_the_last_has_it)
    assert "10 steps on 4 ranks" in results[0].stdout
    assert (fake.directory / "w").stat().st_size == 2560


def test_a_trainer_that_never_asks_reads_nothing_of_a_step_whose_peer_died(fake):
    fake.program = sys.executable
    arguments = ["tests/gpu/dead_peer.py", "--language=c", "--trials=6", "--jobs=2"]
    assert "c: 0 of 7 runs failed" in fake(*arguments, cwd=fake.top).stdout


def test_a_run_whose_peer_stops_early_saves_nothing_and_says_why(fake):
    fake.env |= {"MEGAAOT_SHARED": f"{BUNDLES}/shared", "MEGAAOT_RANK_TIMEOUT": "5s"}
    np.save(fake.directory / "x.npy", np.ones((448, 64), np.float32))
    np.save(fake.directory / "y.npy", np.zeros(448, np.int32))
    run = ["run", f"{BUNDLES}/parallel.lock", "--set=batch=448", "--graph=step", *RUN[3:]]
    ranks = [
        fake.start(*run, f"--steps={1 + rank}", env={"RANK": rank, "WORLD_SIZE": 2})
        for rank in range(2)
    ]
    errors = [rank.communicate(timeout=100)[1] for rank in ranks]
    assert [rank.returncode for rank in ranks] == [5, 5]
    assert "The launch is lost" in errors[1]
    assert not list(fake.directory.glob("after*"))
