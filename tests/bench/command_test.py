"""`megaaot bench` on the fake driver, which runs copies and reports kernels to a fake CUPTI."""

import json
import os
import runpy
import shutil
import time

import numpy as np
import pytest

run_ranks = runpy.run_path("tests/gpu/ranks.py")["run_ranks"]

BUNDLES = os.path.abspath("tests/programs/bundles")
BENCH = ["bench", f"{BUNDLES}/regression.lock", "--set=batch=256"]
BENCH += ["--in=x=x.npy", "--in=labels=y.npy", "--in=rate=r.npy"]

# Each step moves every element down a place, so the first tells how many steps there have been.
CLOCK = """
name: clock
kernels:
  idle: {source: idle.cu}
  unused: {source: idle.cu, entry: elsewhere}
buffers:
  state:
    hand: i32[100]
    face: i32[100]
  scratch:
    rest: i32[99]
graphs:
  wind:
    - copy: in face, out hand
    - launch: unused(in face)
      grid: 1
      block: 1
  step:
    - copy: in hand[1:100], out rest
    - copy: in rest, out hand[0:99]
    - repeat: 3
      steps:
        - launch: idle(in face)
          grid: 1
          block: 1
"""


@pytest.fixture
def fake(megaaot):
    megaaot.env["LD_LIBRARY_PATH"] = str(megaaot.top / "tests/fake")
    megaaot.env["MEGAAOT_SHARED"] = f"{BUNDLES}/shared"
    np.save(megaaot.directory / "x.npy", np.ones((256, 64), np.float32))
    np.save(megaaot.directory / "y.npy", np.zeros(256, np.int32))
    np.save(megaaot.directory / "r.npy", np.float32(0.5))
    return megaaot


@pytest.fixture
def clock(fake):
    fake.env["MEGAAOT_SHARED"] = None
    (fake.directory / "clock.yaml").write_text(CLOCK)
    kernels = "__global__ void idle(const int *) {}\n__global__ void elsewhere(const int *) {}\n"
    (fake.directory / "idle.cu").write_text(kernels)
    np.save(fake.directory / "face.npy", np.arange(100, dtype=np.int32))
    fake("build", "clock.yaml")
    return ["bench", "clock.lock", "--graph=step", "--init=wind", "--in=face=face.npy"]


def test_a_receipt_tells_of_its_run(fake):
    started = time.time()
    receipt = fake.json(*BENCH, "--steps=12", "--warmup=3", "--tokens=256", "--receipt=a.json")
    assert receipt == json.loads((fake.directory / "a.json").read_text())
    load = fake.events("after_load")[0]["attributes"]
    assert receipt["key"] == load["key"]
    assert receipt["load_ms"] == {n[:-3]: ms for n, ms in load.items() if n.endswith("_ms")}
    assert list(receipt["startup_ms"]) == ["context", "load", "tensors", "first_step"]
    assert receipt["startup_ms"]["load"] >= load["total_ms"]
    assert started < receipt["first_step_at"] < time.time()
    assert receipt["shapes"] == {"batch": 256, "classes": 10, "features": 64}
    facts = [receipt[name] for name in ("label", "status", "warmup", "steps", "ranks")]
    assert facts == ["regression.lock", "ok", 3, 12, 1]
    assert receipt["elapsed_ms"] == pytest.approx(
        np.dot(receipt["lap_step_ms"], [3, 3, 2, 2, 2]), abs=1e-4
    )
    assert receipt["tokens_per_second"] == pytest.approx(256e3 / receipt["step_ms"], rel=1e-2)
    assert 256 * 64 * 4 < receipt["peak_memory_bytes"] < 1 << 20
    assert receipt["gpu"] == {
        "name": "Fake sm_90",
        "multiprocessors": 132,
        "memory_bytes": 80 << 30,
    }
    assert receipt["driver"]["cuda"] == 13000
    assert fake.json("compare", "a.json", "a.json")["verdict"] == "tie"
    assert "ms a step over 50 steps" in fake(*BENCH).stdout


@pytest.mark.parametrize("warmup", [0, 20])
def test_the_timed_steps_start_from_the_state_after_the_first(fake, clock, warmup):
    fake(*clock, f"--warmup={warmup}", "--steps=7", "--kernel=idle", "--out=hand=hand.npy")
    assert np.load(fake.directory / "hand.npy")[0] == 1 + 7


def test_only_a_kernel_that_ran_in_the_step_is_observed(fake, clock):
    patterns = {"idle": 3, "_Z4idle*": 3, "idl": 0, "unused": 0, "*": 3}
    result = fake(*clock, "--json", "--kernel=idle", *(f"--kernel={name}" for name in patterns))
    receipt = json.loads(result.stdout)
    assert receipt["requested"]["kernels"] == list(patterns)
    assert (receipt["status"], receipt["observed"]["kernels"]) == ("unmet", patterns)
    assert "no kernel named 'unused' ran" in result.stderr
    fake(*clock, "--kernel=idle", "--receipt=a.json")
    (fake.directory / "b.json").write_text(result.stdout)
    verdict = fake.json("compare", "a.json", "b.json")
    assert (verdict["verdict"], verdict["winner"]) == ("forfeit", "a")


@pytest.mark.parametrize("mode", ["whole", "block", "off"])
def test_the_graph_mode_is_the_loaders(fake, mode):
    by_flag = fake.json(*BENCH, f"--graphs={mode}", env={"MEGAAOT_GRAPHS": "off"})
    for receipt in by_flag, fake.json(*BENCH, env={"MEGAAOT_GRAPHS": mode}):
        assert receipt["requested"]["graphs"] == receipt["observed"]["graphs"] == mode
    fake("run", *BENCH[1:], f"--graphs={mode}")
    assert [event["attributes"]["graphs"] for event in fake.events("after_load")] == [mode] * 3


def test_a_compiler_that_the_load_brings_in_is_observed(fake):
    """The library that a matmul opens lies here under the name of the driver's compiler."""
    assert fake.json(*BENCH)["observed"]["compilers"] == []
    manifest = """
    name: product
    buffers: {state: {x: "f32[8, 8]", y: "f32[8, 8]"}}
    graphs: {step: [matmul: y = x @ x]}
    """
    (fake.directory / "product.yaml").write_text(manifest)
    fake("build", "product.yaml", env={"MEGAAOT_SHARED": None})
    folder = fake.directory / "libnvidia-ptxjitcompiler.so.1"
    folder.mkdir()
    shutil.copy(fake.top / "tests/fake/libcublasLt.so.13", folder)
    path = {"LD_LIBRARY_PATH": f"{folder}:{fake.env['LD_LIBRARY_PATH']}"}
    receipt = fake.json("bench", "product.lock", env=path)
    assert (receipt["status"], receipt["observed"]["compilers"]) == ("unmet", ["driver"])
    assert receipt["observed"]["compiled"]
    assert not receipt["observed"]["compiled_while_timed"]


def test_a_failed_run_replaces_an_earlier_receipt_and_a_wrong_call_does_not(fake):
    fake(*BENCH, "--receipt=a.json")
    earlier = (fake.directory / "a.json").read_text()
    fake(*BENCH[:-1], "--receipt=a.json", code=2)
    assert (fake.directory / "a.json").read_text() == earlier
    fake(*BENCH, "--receipt=a.json", env={"FAKE_CUDA_SM": 80}, code=3)
    receipt = json.loads((fake.directory / "a.json").read_text())
    assert receipt["status"] == "failed"
    assert "differs in target" in receipt["error"]
    assert "a run that failed" in fake("compare", "a.json", "a.json", code=2).stderr


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--steps=4", "--steps takes a whole number from 5"),
        ("--warmup=-1", "--warmup takes a whole number from 0"),
        ("--tokens=0", "--tokens takes a whole number from 1"),
        ("--graphs=some", "must be whole, block or off"),
        ("--init=absent", "--init: there is no graph 'absent'"),
        ("--receipt=absent/a.json", "cannot write absent/a.json"),
        ("--receipt=.", "cannot write ."),
        ("--receipt=", "needs the name of a file"),
    ],
)
def test_bench_refuses(fake, option, cause):
    assert cause in fake(*BENCH, option, code=2).stderr


def test_each_rank_writes_its_receipt(fake):
    np.save(fake.directory / "x.npy", np.ones((448, 64), np.float32))
    np.save(fake.directory / "y.npy", np.zeros(448, np.int32))
    words = ["bench", f"{BUNDLES}/parallel.lock", "--set=batch=448", "--graph=step", *BENCH[3:]]
    words += ["--steps=5", "--warmup=1", "--kernel=sgd"]
    run_ranks(fake, 2, *words, "--id-file=id", "--receipt=rank%r.json")
    assert fake.json("compare", "rank0.json", "rank1.json")["a"]["denied"] == []
    fake(*words, "--receipt=alone.json")
    assert "ranks (2 and 1)" in fake("compare", "rank0.json", "alone.json", code=2).stderr
