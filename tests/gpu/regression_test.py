"""Bundles that were built with no GPU train on scikit-learn's digits as NumPy does."""

import os

import numpy as np
import pytest

BUNDLES = os.path.abspath("tests/programs/bundles")
LOCK = f"{BUNDLES}/regression.lock"
STEPS, RATE, DECAY = 200, 0.5, 1e-4


@pytest.fixture(scope="module")
def digits():
    data = pytest.importorskip("sklearn.datasets").load_digits()
    return (data.data / 16).astype(np.float32), data.target.astype(np.int32)


@pytest.fixture(scope="module")
def reference(digits):
    """The weights after training in float64, and the last step's loss."""
    x, labels = digits[0].astype(np.float64), digits[1]
    weights = np.zeros((10, 64))
    for _ in range(STEPS):
        logits = x @ weights.T
        chances = np.exp(logits - logits.max(axis=1, keepdims=True))
        chances /= chances.sum(axis=1, keepdims=True)
        loss = -np.log(chances[np.arange(len(x)), labels]).mean()
        weights -= RATE * ((chances - np.eye(10)[labels]).T @ x / len(x) + DECAY * weights)
    return weights, loss


def assert_close(weights, expected):
    error = np.abs(weights - expected).max() / np.abs(expected).max()
    print(f"largest error, relative to the largest weight: {error:.2e}")
    assert error < 1e-4


def test_megaaot_run(megaaot, digits, reference):
    for name, value in {"x": digits[0], "labels": digits[1], "rate": np.float32([RATE])}.items():
        np.save(megaaot.directory / f"{name}.npy", value)
    inputs = [f"--in={name}={name}.npy" for name in ("x", "labels", "rate")]
    options = ["--set=batch=1797", f"--steps={STEPS}", f"--shared={BUNDLES}/shared"]
    result = megaaot.json("run", LOCK, *inputs, *options, "--out=w=w.npy")
    assert_close(np.load(megaaot.directory / "w.npy"), reference[0])
    assert result["outputs"]["loss"] == [pytest.approx(reference[1], rel=1e-4)]


def test_the_example_trainer(megaaot, digits, reference):
    digits[0].tofile(megaaot.directory / "pixels")
    digits[1].tofile(megaaot.directory / "labels")
    megaaot.program = megaaot.top / "examples/regression/train"
    env = {"MEGAAOT_SHARED": f"{BUNDLES}/shared", "LD_DEBUG": "files"}
    result = megaaot(LOCK, "pixels", "labels", "weights", STEPS, env=env)
    weights = np.fromfile(megaaot.directory / "weights", np.float32).reshape(10, 64)
    assert_close(weights, reference[0])
    assert "libcuda.so.1" in result.stderr
    assert "nvrtc" not in result.stderr
