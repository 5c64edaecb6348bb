"""Steps recorded in one process train in another as the plain function does."""

import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch


def run(megaaot, *words, **env):
    words, env = list(map(str, words)), megaaot.env | {k: str(v) for k, v in env.items()}
    done = subprocess.run(words, env=env, cwd=megaaot.directory, text=True, capture_output=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-3000:]
    return done.stdout


def train(megaaot, model, mode, copy=0):
    """Each copy has a cache of its own, and each run has PyTorch's caches empty."""
    folder = megaaot.directory / f"{mode}{copy}"
    (folder / "inductor").mkdir(parents=True)
    env = {
        "MEGAAOT_CACHE": megaaot.directory / f"cache{copy}",
        "MEGAAOT_ON_MISS": "record" if mode == "miss" else "error",
        "TORCHINDUCTOR_CACHE_DIR": folder / "inductor",
        "TRITON_CACHE_DIR": folder / "triton",
        "TORCHINDUCTOR_COMPILE_THREADS": 4,
        "OMP_NUM_THREADS": 1,
    }
    script = megaaot.top / "tests/gpu/trainers.py"
    run(megaaot, sys.executable, script, model, mode, folder / "out.pt", **env)
    outcomes = torch.load(folder / "out.pt")
    (folder / "out.pt").unlink()
    return outcomes


def distance(a, b):
    return torch.linalg.vector_norm(a - b, dtype=torch.float64).item()


@pytest.mark.parametrize(
    ("model", "copies"),
    [("gpt-eager", 1), ("gpt-compiled", 1), ("convolutional", 1), ("transformer", 10)],
)
def test_fifty_steps_match_the_plain_run(recorder, model, copies):
    def miss_then_hit(copy):
        return train(recorder, model, "miss", copy) + train(recorder, model, "hit", copy)

    with ThreadPoolExecutor(6) as pool:
        plain = pool.submit(train, recorder, model, "plain")
        recorded = [run for runs in pool.map(miss_then_hit, range(copies)) for run in runs]
    first, second = plain.result()
    for part in ("losses", "model", "optimizer"):
        gap, away = (
            distance(first[part], second[part]),
            [distance(first[part], r[part]) for r in recorded],
        )
        print(f"{model} {part}: gap {gap:.3g}, recorded {min(away):.3g} to {max(away):.3g}")
        assert max(away) <= 3 * gap
    for outcome in recorded:
        assert (outcome["calls"], outcome["offset"]) == (0, first["offset"])
        assert len(set(outcome["losses"].tolist())) > 10


def losses(output):
    return [float(value) for value in re.findall(r"loss ([-\d.e]+)", output)]


def test_a_step_recorded_in_pytorch_trains_from_c_and_from_the_command(recorder):
    examples = recorder.top / "examples/pytorch"
    in_python = recorder("record", "--", sys.executable, examples / "record.py", "raw").stdout
    in_c = run(recorder, examples / "train", "gpt.lock", "raw")
    assert len(losses(in_c)) == 10
    assert losses(in_c) == pytest.approx(losses(in_python), rel=1e-3)

    (recorder.directory / "state").mkdir()
    for tensor in recorder.json("inspect", "gpt.lock")["bundles"][0]["tensors"]:
        if tensor["role"] != "output":
            kind = {"f32": np.float32, "f64": np.float64, "i64": np.int64}[tensor["type"]]
            values = np.fromfile(recorder.directory / "raw" / tensor["name"], kind)
            np.save(
                recorder.directory / f"state/{tensor['name']}.npy", values.reshape(tensor["shape"])
            )
    inputs = ["--in=ids=state/ids.npy", "--in=targets=state/targets.npy"]
    assert "holds no weights" in recorder("run", "gpt.lock", *inputs, code=2).stderr
    result = recorder.json("run", "gpt.lock", *inputs, "--state=state", "--steps=10")
    assert result["outputs"]["output"] == pytest.approx(losses(in_python)[-1:], rel=1e-3)

    (recorder.directory / "raw/model.norm.bias").unlink()
    recorder.program = examples / "train"
    assert "starting with 'model.norm.bias'" in recorder("gpt.lock", "raw", code=1).stderr


def test_the_cuda_example_records_once_and_then_loads(recorder):
    if not shutil.which("nvcc"):
        pytest.skip("there is no nvcc")
    top, folder = recorder.top, recorder.directory
    for name in ("libmegaaot_aot.so", "libmegaaot_aot.so.1"):
        (folder / name).symlink_to(recorder.env["MEGAAOT_LIBRARY"])
    flags = [
        f"-I{top}/loader/include",
        f"-I{top}/aot/record/include",
        f"-L{folder}",
        f"-Xlinker=-rpath={folder}",
    ]
    source = top / "examples/recording/train.cu"
    run(
        recorder, "nvcc", "-arch=native", source, *flags, "-lmegaaot_aot", "-lcublas", "-o", "train"
    )
    first, second, other = (run(recorder, "./train", rate) for rate in (0.5, 0.5, 0.25))
    assert ["recorded\n" in output for output in (first, second, other)] == [True, False, True]
    assert losses(first) == losses(second)
    assert losses(second)[-1] < 1e-6 * losses(second)[0]
    assert "differs in rate (wanted 0.25, found 0.5)" in other
    assert len(recorder.json("fetch", "least_squares.lock")["bundles"]) == 2


def test_a_launch_checks_assumptions_undoes_the_state_and_pauses(megaaot):
    """The cases are in tests/record/any_stops_test.cc."""
    libraries = f"{megaaot.top}/lib:{os.environ.get('LD_LIBRARY_PATH', '')}"
    done = subprocess.run(
        [megaaot.top / "tests/gpu/stops_cases"],
        env=os.environ | {"LD_LIBRARY_PATH": libraries},
        cwd=megaaot.top,
        text=True,
        capture_output=True,
    )
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-2000:]
