"""Real NCCL ranks on one GPU. The cases are in tests/ranks/any_*_test.cc."""

import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from ranks import run_ranks

pytestmark = pytest.mark.ranks

TOP = Path.cwd()
BUNDLES = TOP / "tests/programs/bundles"
SOURCE = "".join(path.read_text() for path in sorted(TOP.glob("tests/ranks/any_*_test.cc")))
CASES = [".".join(names) for names in re.findall(r"^TEST_F\((\w+), (\w+)\)", SOURCE, re.MULTILINE)]


def run_case(case):
    libraries = f"{TOP}/lib:{os.environ.get('LD_LIBRARY_PATH', '')}"
    return subprocess.run(
        [TOP / "tests/gpu/ranks_cases", f"--gtest_filter={case}"],
        env={"NCCL_DEBUG": "WARN"} | os.environ | {"LD_LIBRARY_PATH": libraries},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=150,
        check=False,
    )


@pytest.fixture(scope="module")
def outcomes(request):
    """Starts the selected cases a few at a time, since they mostly wait."""
    chosen = [item.name for item in request.session.items]
    with ThreadPoolExecutor(4) as pool:
        yield {
            case: pool.submit(run_case, case) for case in CASES if f"test_ranks[{case}]" in chosen
        }


@pytest.mark.xdist_group("outcomes")
@pytest.mark.parametrize("case", CASES)
def test_ranks(outcomes, case):
    result = outcomes[case].result()
    print(result.stdout)
    assert result.returncode == 0
    assert f"[       OK ] {case} " in result.stdout


def test_megaaot_run_sends_kernels_to_a_rank_with_no_cache(megaaot):
    random = np.random.default_rng(0)
    np.save(megaaot.directory / "x.npy", random.random((256, 64), np.float32))
    np.save(megaaot.directory / "labels.npy", random.integers(0, 10, 256, np.int32))
    np.save(megaaot.directory / "rate.npy", np.float32([0.5]))
    inputs = [f"--in={name}={name}.npy" for name in ("x", "labels", "rate")]
    options = ["--set=batch=256", "--steps=20", "--id-file=id", "--out=w=w%r.npy"]

    def env(rank):
        shared = None if rank else BUNDLES / "shared"
        return {"MEGAAOT_CACHE": f"cache{rank}", "MEGAAOT_SHARED": shared}

    run_ranks(megaaot, 2, "run", BUNDLES / "regression.lock", *inputs, *options, env=env)
    first, second = (np.load(megaaot.directory / f"w{rank}.npy") for rank in range(2))
    assert np.abs(first).max() > 0.01
    np.testing.assert_allclose(second, first, atol=1e-5)
    assert [event["attributes"]["rank"] for event in megaaot.events("aot_bundle_received")] == [1]


def test_the_example_trainer_on_two_ranks_matches_one(megaaot):
    random = np.random.default_rng(0)
    random.random((1792, 64), np.float32).tofile(megaaot.directory / "x")
    random.integers(0, 10, 1792, np.int32).tofile(megaaot.directory / "y")
    megaaot.program = TOP / "examples/regression/train_parallel"
    megaaot.env["MEGAAOT_SHARED"] = str(BUNDLES / "shared")
    for size in (1, 2):
        run_ranks(megaaot, size, BUNDLES / "parallel.lock", "id", "x", "y", f"w{size}", 20)
    one, two = (np.fromfile(megaaot.directory / f"w{size}", np.float32) for size in (1, 2))
    assert np.abs(one).max() > 0.01
    np.testing.assert_allclose(two, one, atol=1e-5)
