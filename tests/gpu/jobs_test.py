"""Whole jobs: the text example from CI to a pre-empted run, and a model that fills the GPU."""

import json
import math
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

# Runs a script, and kills it with no warning when it prints the line of step 53.
PRE_EMPTED = """
import builtins, os, runpy, sys
show = print
builtins.print = lambda text, **_: os.kill(os.getpid(), 9) if "step 53" in text else show(text, **_)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def python(recorder, *words, code=0, **env):
    env = recorder.env | {"OMP_NUM_THREADS": "1"} | env
    words = [sys.executable, *map(str, words)]
    done = subprocess.run(words, env=env, cwd=recorder.directory, text=True, capture_output=True)
    assert done.returncode == code, done.stdout[-1000:] + done.stderr[-4000:]
    return done.stderr if code == 1 else done.stdout


def numbers(output, name="loss"):
    return [float(value) for value in re.findall(rf"{name} ([-\w.]+)", output)]


def assert_same_curve(label, output, expected):
    ours, plain = numbers(output), numbers(expected)
    assert len(ours) == len(plain)
    gap = max(abs(a / b - 1) for a, b in zip(ours, plain, strict=True))
    print(f"{label}: {plain[0]} to {plain[-1]}, largest relative gap {gap:.2g}")
    assert gap < 2e-3


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_the_text_example_from_ci_to_a_pre_empted_job(recorder, precision):
    examples = recorder.top / "examples/pytorch"
    text = recorder.directory / "text"
    text.write_bytes(Path(json.decoder.__file__).with_name("encoder.py").read_bytes())
    flags = [text, f"--precision={precision}", "--loss-scale=4194304"]
    recorded = [examples / "train_text.py", *flags]
    job = {
        "MEGAAOT_ON_MISS": "error",
        "MEGAAOT_TRUSTED_KEYS": "ci.key.pub",
        "MEGAAOT_CACHE": "node",
    }
    other = ["--warm-up=30", "--rate=5e-4"]
    with ThreadPoolExecutor(8) as pool:

        def start(*words, **options):
            return pool.submit(python, recorder, *words, **options).result

        plain, plain_other = (start(*recorded, *f, MEGAAOT_DISABLE="1") for f in ([], other))
        recorder("keygen", "ci.key")
        in_ci = ["record", "--sign=ci.key", "--shared=shared", "--lock=job.lock", "--"]
        recorder(*in_ci, sys.executable, *recorded, "--steps=1")
        fetched = recorder.json("fetch", "job.lock", "--shared=shared", env=job)["bundles"]
        assert [one["name"] for one in fetched] == ["evaluate", "train_step"]

        killed = start(
            "-c", PRE_EMPTED, *recorded, "--checkpoint=saved", code=-signal.SIGKILL, **job
        )
        whole, rescheduled = start(*recorded, **job), start(*recorded, *other, **job)
        clipped = start(*recorded, "--clip=0.5", code=1, **job)
        widened = start(*recorded, "--precision=fp32", code=1, **job)
        first_half = killed().partition("step 51")[0]
        second_half = python(recorder, *recorded, "--checkpoint=saved", **job)

    assert numbers(plain())[-1] < 0.6 * numbers(plain())[0]
    assert_same_curve("recorded", whole(), plain())
    assert_same_curve("another schedule", rescheduled(), plain_other())
    assert second_half.startswith("step 51:")
    assert_same_curve("killed and resumed", first_half + second_half, whole())
    overflows = [[not math.isfinite(n) for n in numbers(run(), "norm")] for run in (plain, whole)]
    print(f"{sum(overflows[0])} steps overflow")
    assert overflows[0] == overflows[1]
    assert any(overflows[0]) == (precision == "fp16")
    assert re.search(r'MissError.*flags\.clip \(wanted "0\.5", found "1\.0"\)', clipped())
    # Only with fp16 does the scaler have tensors.
    differs = r"state:scaler" if precision == "fp16" else r"flags\.precision \(wanted .*fp32.*bf16"
    assert re.search(f"MissError.*{differs}", widened())


@pytest.mark.alone
def test_a_model_that_fills_the_gpu_misses_and_then_hits(recorder):
    """It needs the GPU to itself, and host memory for two thirds of it."""

    def train(mode):
        policy = "record" if mode == "miss" else "error"
        output = python(
            recorder, recorder.top / "tests/gpu/full_gpu.py", mode, MEGAAOT_ON_MISS=policy
        )
        print(mode, output)
        return json.loads(output)

    plain, *recorded = map(train, ["plain", "miss", "hit"])
    assert plain["used"] >= 0.85 and plain["state"] > 0.5
    for outcome in recorded:
        assert outcome["losses"] == pytest.approx(plain["losses"], rel=1e-5)
        assert outcome["weights"] == pytest.approx(plain["weights"], rel=1e-4)
