"""The graph modes `block` and `off` give what `whole` does."""

import os

import launches_test
import manifest_ranks_test
import numpy as np
import pytest
import regression_test
from gpt2_test import BUNDLES as GPT2
from gpt2_test import curve, trainer  # noqa: F401
from ranks import run_ranks
from regression_test import digits, reference  # noqa: F401

BUNDLES = os.path.abspath("tests/programs/bundles")


@pytest.fixture(params=["block", "off"])
def mode(request, megaaot):
    """Every program of the test runs in it, and says so."""
    megaaot.env["MEGAAOT_GRAPHS"] = request.param
    yield request.param
    loads = megaaot.events("after_load")
    assert {event["attributes"]["graphs"] for event in loads} == {request.param}


def test_regression(megaaot, mode, digits, reference):  # noqa: F811
    regression_test.test_megaaot_run(megaaot, digits, reference)


@pytest.mark.parametrize("graph", ["branches", "counting"])
def test_features(megaaot, mode, graph):
    np.save(megaaot.directory / "numbers.npy", np.arange(16384, dtype=np.float32))
    names = ["seen", "reversed", "rounded", "total"]
    options = [f"--shared={BUNDLES}/shared", f"--graph={graph}", "--steps=3"]
    options += ["--in=numbers=numbers.npy", *(f"--out={name}={name}.npy" for name in names)]

    def run(**env):
        megaaot("run", f"{BUNDLES}/features.lock", *options, env=env)
        return {name: np.load(megaaot.directory / f"{name}.npy").tolist() for name in names}

    whole = run(MEGAAOT_GRAPHS="whole", MEGAAOT_EVENTS=None)
    assert any(np.any(value) for value in whole.values())
    assert run() == whole


@pytest.mark.parametrize("feature", launches_test.FEATURES)
def test_launches(megaaot, mode, feature, monkeypatch):
    def one_after_the_other(y, flags):
        launches_test.programmatic(y, flags)
        flags[1] = 0

    if mode == "off":
        monkeypatch.setitem(launches_test.FEATURES, "programmatic", one_after_the_other)
    launches_test.test_a_launch(megaaot, feature)


@pytest.mark.parametrize("size", [1, 2])
def test_gpt2(trainer, mode, size):  # noqa: F811
    def run(**env):
        arguments = [f"{GPT2}/plain.lock", "text", "--steps=10", "--report=1"]
        if size == 1:
            return curve(trainer(*arguments, env=env))
        return curve(run_ranks(trainer, size, *arguments, "--id-file=id", env=lambda _: env)[0])

    whole = run(MEGAAOT_GRAPHS="whole", MEGAAOT_EVENTS=None)
    assert whole[10] < whole[1] - 1
    # No kernel uses atomics, and every mode chooses the same algorithms for its matmuls.
    assert run() == whole


def test_every_collective_on_two_ranks(megaaot, mode):
    manifest_ranks_test.test_every_collective_and_hook(megaaot, 2)


@pytest.mark.parametrize("mode", ["off"], indirect=True)
def test_a_step_recorded_from_pytorch(recorder, mode):
    import recording_test

    recording_test.test_fifty_steps_match_the_plain_run(recorder, "gpt-eager", 1)


def test_with_graphs_off_a_bad_access_names_its_step(megaaot):
    (megaaot.directory / "stray.cu").write_text(
        "__global__ void store(float *y, long long at) { y[at] = 1; }\n"
    )
    (megaaot.directory / "stray.yaml").write_text(
        """
name: stray
arch: [sm_80, sm_90, sm_100, sm_120]
kernels:
  good: {source: stray.cu, entry: store}
  bad: {source: stray.cu, entry: store}
buffers: {output: {y: "f32[1]"}}
graphs:
  step:
    - {launch: "good(out y, i64 0)", grid: 1, block: 1}
    - {launch: "bad(out y, i64 1_000_000_000_000)", grid: 1, block: 1}
    - {launch: "good(out y, i64 0)", grid: 1, block: 1}
"""
    )
    megaaot("build", "stray.yaml")
    result = megaaot("run", "stray.lock", env={"MEGAAOT_GRAPHS": "off"}, code=5)
    assert "node 1 (bad): its work on the GPU failed with CUDA_ERROR_ILLEGAL" in result.stderr
