"""The GPU benchmarks, on the fake driver. This shows that they run, and nothing of speed."""

import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

FOLDER = Path("tools/benchmarks/gpu").absolute()


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return tmp_path_factory.mktemp("work")


@pytest.fixture
def benchmark(work):
    def run(script, *words, code=0, **env):
        env = {"LD_LIBRARY_PATH": os.path.abspath("tests/fake")} | env
        env["PYTHONPATH"] = os.path.abspath("tests/bench/stand_in")
        command = [sys.executable, "-B", FOLDER / script, *words, "--size=small", f"--work={work}"]
        done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
        assert done.returncode == code, done.stdout + done.stderr
        return done

    return run


@pytest.fixture
def with_python():
    if b"libasan" in Path("aot/record/libmegaaot_aot.so").read_bytes():
        pytest.skip("Python can't open a library that is built with ASan")


def verdicts(output):
    return re.findall(r"^(?:met|MISSED) +(.*): \S+ \(target: (.*)\)$", output, re.MULTILINE)


def test_the_targets_of_manifests(benchmark):
    output = benchmark("targets.py", "regression", "launch", "nodes", "shapes", "--runs=1").stdout
    targets = [target for _, target in verdicts(output)]
    assert targets == ["under 2", "at most 0", "at most 12", "at most 0.5", "at most 0.5"]
    assert "met     allocations in launches: 0 " in output
    assert output.count("instantiate") == 7


def test_the_targets_of_a_recording(benchmark, with_python):
    output = benchmark("targets.py", "compiled", "process", "--runs=1").stdout
    assert [target for _, target in verdicts(output)] == [
        "at most 40",
        "at most 1",
        "at most 1.3",
        "at most 1.3",
    ]


def test_side_by_side_draws_what_it_measured(benchmark, with_python, tmp_path):
    done = benchmark("side_by_side.py", "c-shared", "c-local", "--runs=2", f"--out={tmp_path}")
    results = json.loads((tmp_path / "start.json").read_text())
    assert list(results["contenders"]) == ["c-local", "c-shared"]
    words = list(ElementTree.parse(tmp_path / "start.svg").getroot().itertext())
    duration = runpy.run_path(str(FOLDER / "chart.py"))["duration"]
    for one in results["contenders"].values():
        assert (len(one["receipts"]), one["doubts"]) == (2, [])
        process, model = (one["figures"][f"{n}_to_first_step_ms"] for n in ("process", "model"))
        assert 0 < model["least"] < process["least"] <= process["median"] <= process["most"]
        assert {one["title"], duration(process["median"])} <= set(words)
        assert f"| {one['title']} | {duration(process['median'])} |" in done.stdout


def test_one_failure_does_not_end_the_others(benchmark):
    done = benchmark("targets.py", "nodes", "launch", code=1, MEGAAOT_GRAPHS="some")
    assert re.findall(r"^FAILED  (\w+)", done.stdout, re.MULTILINE) == ["nodes", "launch"]
