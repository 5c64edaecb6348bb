"""Each way that a manifest can launch a kernel, built with no GPU, against NumPy."""

import os

import numpy as np
import pytest

BUNDLES = os.path.abspath("tests/programs/launch_bundles")
X = np.arange(16 * 64, dtype=np.float32).reshape(16, 64)


def struct(y, flags):
    y[2, :60] = -0.5 * X[1, :60] + 1100.25


def module_globals(y, flags):
    y[0] = 1 + 0.5 * X[0] + 4 * X[0] ** 2
    y[1] = 5 + 6 * X[0] + 7 * X[0] ** 2
    flags[0] = 42


def cluster(y, flags):
    y[:] = np.roll(X.reshape(4, 4, 64), -1, axis=1).reshape(16, 64)


def large_cluster(y, flags):
    y[:] = np.roll(X, -1, axis=0)


def cooperative(y, flags):
    y[:] = 2 * X[::-1, ::-1]


def programmatic(y, flags):
    y[0] = 2 * (X[0] + 1)
    flags[:] = 1  # the second says that the two kernels ran at once


def tma(y, flags):
    y[0:4].reshape(8, 32)[:, :24] = X[3:11, 24:48]
    box = np.full((8, 8, 4), np.nan, np.float32)
    box[:4] = X[12:, 32:].reshape(4, 8, 4)
    # The swizzle moves each 16 bytes of a row by the row's number.
    y[4:8] = np.stack([box[row, np.arange(8) ^ row] for row in range(8)]).reshape(4, 64)


def slices(y, flags):
    y[:] = X[::-1]
    y[2:5, 3:9] = y[7] = 0
    y[9] = X[:8, 10:18].ravel()
    y[12:15, 63] = X[:3, 1]


FEATURES = {
    f.__name__: f for f in (struct, cluster, large_cluster, cooperative, programmatic, tma, slices)
} | {"globals": module_globals}


@pytest.mark.parametrize("feature", FEATURES)
def test_a_launch(megaaot, feature):
    np.save(megaaot.directory / "x.npy", X)
    expected = {"y": np.zeros_like(X), "flags": np.zeros(2, np.int32)}
    FEATURES[feature](**expected)
    options = [f"--shared={BUNDLES}/shared", f"--set=feature={feature}", "--in=x=x.npy"]
    options += [f"--out={name}={name}.npy" for name in expected]
    megaaot("run", f"{BUNDLES}/launches.lock", *options)
    for name, value in expected.items():
        np.testing.assert_array_equal(np.load(megaaot.directory / f"{name}.npy"), value, name)
