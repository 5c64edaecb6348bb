"""Other people's kernels, built with the GPU hidden, compute what NumPy does."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "MEGAAOT_PYTHON": sys.executable}


@pytest.fixture(autouse=True)
def programs(megaaot):
    for file in (megaaot.top / "tests/programs/foreign").iterdir():
        shutil.copyfile(file, megaaot.directory / file.name)


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def build_and_run(megaaot, name, outputs, **inputs):
    megaaot("build", f"{name}.yaml", env=NO_GPU)
    for key, value in inputs.items():
        np.save(megaaot.directory / f"{key}.npy", value)
    options = [f"--in={key}={key}.npy" for key in inputs]
    megaaot("run", f"{name}.lock", *options, *(f"--out={key}={key}.npy" for key in outputs))
    return [np.load(megaaot.directory / f"{key}.npy") for key in outputs]


def edit(megaaot, name, old, new):
    path = megaaot.directory / name
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_cub_and_cooperative_groups(megaaot):
    x = normal(256)
    sums, maxima = build_and_run(megaaot, "borrowed", ["sums", "maxima"], x=x)
    np.testing.assert_allclose(sums, x.cumsum(), atol=1e-4)
    np.testing.assert_array_equal(maxima, x.reshape(8, 32).max(axis=1))


@pytest.mark.parametrize("kind", ["ptx", "cubin", "fatbin"])
def test_ptx_and_what_nvcc_makes_of_it(megaaot, kind):
    if kind != "ptx":
        nvcc = shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
        words = [nvcc, f"-{kind}", "-arch=sm_90", "scale.ptx", "-o", f"scale.{kind}"]
        subprocess.run(words, cwd=megaaot.directory, check=True)
    edit(megaaot, "scale.yaml", "scale.ptx", f"scale.{kind}")
    (y,) = build_and_run(megaaot, "scale", ["y"], x=normal(256))
    np.testing.assert_array_equal(y, 3 * normal(256))


def test_cutlass(megaaot):
    if "CUTLASS_PATH" not in os.environ:
        pytest.skip("CUTLASS_PATH doesn't name a copy of CUTLASS")
    (megaaot.directory / "cutlass").symlink_to(os.environ["CUTLASS_PATH"])
    a, b = np.split(normal(24, 16).astype(np.float16), [16])
    (c,) = build_and_run(megaaot, "cute", ["c"], a=a, b=b)
    np.testing.assert_allclose(c, a.astype(np.float64) @ b.T, atol=1e-4)


def test_triton(megaaot):
    pytest.importorskip("triton")
    x = np.round(normal(64, 64) * 8) / 8  # so that a bf16 holds it
    chances, squared = build_and_run(megaaot, "triton", ["chances", "squared"], x=x)
    powers = np.exp(x.ravel()[: 16 * 250].reshape(16, 250))
    np.testing.assert_allclose(chances, powers / powers.sum(axis=1, keepdims=True), rtol=1e-4)
    np.testing.assert_allclose(squared, 0.5 * x @ x, atol=1e-3)
