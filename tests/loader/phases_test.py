"""The NVTX ranges that a profiler sees."""

import os

import numpy as np
import pytest

from tests.gpu.ranks import run_ranks
from tests.promises.recording import record

BUNDLES = os.path.abspath("tests/programs/bundles")


def paths_in(log):
    """Each range's path, as they begin."""
    paths, unfinished = [], []
    for line in log.read_text().splitlines():
        if line == "megaaot-":
            unfinished.pop()
        else:
            unfinished.append(line.removeprefix("megaaot+"))
            paths.append("/".join(unfinished))
    assert not unfinished
    return paths


@pytest.fixture
def phases(megaaot):
    """Runs the command under the fake profiler, and gives the paths of its ranges."""
    log = megaaot.directory / "ranges"
    megaaot.env |= {
        "LD_LIBRARY_PATH": megaaot.top / "tests/fake",
        "NVTX_INJECTION64_PATH": megaaot.top / "tests/fake/libprofiler.so",
        "FAKE_PROFILER_LOG": log,
    }

    def profile(*arguments, **options):
        megaaot(*arguments, **options)
        return paths_in(log)

    return profile


@pytest.fixture
def run(megaaot):
    np.save(megaaot.directory / "n.npy", np.zeros(16384, np.float32))
    where = [f"{BUNDLES}/features.lock", f"--shared={BUNDLES}/shared"]
    return ["run", *where, "--graph=counting", "--in=numbers=n.npy"]


def test_a_load(phases, run):
    inner = ["lookup", "memory", "modules", "memory", "matmuls", "build graphs", "instantiate"]
    assert phases(*run) == ["load", *(f"load/{name}" for name in inner)]


def test_a_load_that_fails_ends_its_ranges(phases, run):
    assert phases(*run, env={"FAKE_CUDA_SM": 87}, code=3) == ["load", "load/lookup"]


def test_a_build(phases, regression):
    seen = list(dict.fromkeys(phases("build", regression)))
    inner = ["lookup", "unroll", "compile", "lower", "schedule", "store", "publish"]
    assert seen == ["build", *(f"build/{name}" for name in inner)]


@pytest.mark.usefixtures("phases")
def test_a_load_on_several_ranks(megaaot, run):
    run_ranks(megaaot, 2, *run, "--id-file=id", env=lambda r: {"FAKE_PROFILER_LOG": f"ranges{r}"})
    first, second = (paths_in(megaaot.directory / f"ranges{rank}") for rank in range(2))
    assert "load/ranks" in first
    assert first == second


@pytest.mark.usefixtures("phases")
def test_a_recording(megaaot):
    # The verifier is a process of its own, and would write to the same log.
    verifier = megaaot.directory / "unprofiled"
    verifier.write_text(f'#!/bin/sh\nunset NVTX_INJECTION64_PATH\nexec "{megaaot.program}" "$@"\n')
    verifier.chmod(0o755)
    record(megaaot, ["a", "b"], verifier=verifier)
    assert list(dict.fromkeys(paths_in(megaaot.directory / "ranges")))[:6] == [
        "begin recording",
        "begin recording/lookup",
        "read graph",
        "finish recording",
        "finish recording/verify",
        "finish recording/publish",
    ]


def test_with_no_profiler_no_library_is_looked_for(megaaot, run):
    env = {"LD_LIBRARY_PATH": megaaot.top / "tests/fake", "LD_DEBUG": "files"}
    opened = megaaot(*run, env=env).stderr.lower()
    assert "libcuda.so.1" in opened
    assert "nvtx" not in opened
    assert "nvtoolsext" not in opened
