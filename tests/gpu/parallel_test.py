"""Data-parallel PyTorch steps on real NCCL ranks. The cases are in parallel_trainers.py."""

import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

pytestmark = pytest.mark.ranks


def run(recorder, size, cases, cache="cache", **env):
    launcher = []
    if size > 1:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={size}"]
        launcher += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    words = [sys.executable, *launcher, recorder.top / "tests/gpu/parallel_trainers.py", *cases]
    env = recorder.env | {"MEGAAOT_CACHE": cache, "OMP_NUM_THREADS": "1"} | env
    done = subprocess.run(
        words, env=env, cwd=recorder.directory, text=True, capture_output=True, timeout=300
    )
    print(done.stdout)
    assert done.returncode == 0, done.stderr[:3000] + done.stderr[-3000:]
    return done.stdout


def test_what_one_gpu_records_trains_on_two_ranks_and_on_four(recorder):
    cases = ["small_gpt", "like_ddp"]
    run(recorder, 1, cases)
    shutil.copytree(recorder.directory / "cache0", recorder.directory / "other0")
    recorder.events()
    with ThreadPoolExecutor() as pool:
        jobs = {
            size: pool.submit(run, recorder, size, cases, cache, MEGAAOT_ON_MISS="error")
            for size, cache in [(2, "cache"), (4, "other")]
        }
    for size, job in jobs.items():
        assert job.result().count(": gap") == 2 * size
    assert {one["attributes"]["rank"] for one in recorder.events("aot_bundle_received")} == {
        1,
        2,
        3,
    }


def test_when_all_miss_one_rank_records_for_all(recorder):
    output = run(recorder, 2, ["like_ddp", "shapes", "two_heads", "hidden", "refusals"])
    assert output.count(" of 2: ") == 10
    recorded = [one["attributes"] for one in recorder.events("after_backend_done")]
    assert {one["rank"] for one in recorded if one["program"] != "local"} == {0}


@pytest.mark.parametrize("name", ["MEGAAOT_DISABLE=1", "MEGAAOT_ON_MISS=eager"])
def test_gradients_are_averaged_with_no_graph(recorder, name):
    output = run(recorder, 2, ["like_ddp", "two_heads"], **dict([name.split("=")]))
    assert output.count(" of 2: ") == 4


def test_a_shape_that_one_rank_meets_and_a_dead_peer_end_in_errors(recorder):
    run(recorder, 1, ["like_ddp"])
    shutil.copytree(recorder.directory / "cache0", recorder.directory / "other0")
    with ThreadPoolExecutor() as pool:
        lone, dead = (
            pool.submit(run, recorder, 2, [case], cache, MEGAAOT_RANK_TIMEOUT="15s")
            for case, cache in [("lone_shape", "cache"), ("dead_peer", "other")]
        )
    assert (lone.result().count("raised after"), dead.result().count("raised after")) == (2, 1)
