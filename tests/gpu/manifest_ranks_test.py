"""Manifests with collectives, built with no GPU, on real NCCL ranks that share one."""

import os

import numpy as np
import pytest
from ranks import run_ranks

pytestmark = pytest.mark.ranks

BUNDLES = os.path.abspath("tests/programs/bundles")
SAMPLES, STEPS, LENGTH = 1792, 20, 1027


def run(megaaot, program, size, inputs, outputs, *options):
    """Each input has a value for each rank, and so has each output. One rank runs without NCCL."""
    arguments = ["run", f"{BUNDLES}/{program}.lock", f"--shared={BUNDLES}/shared", *options]
    for name, values in inputs.items():
        arguments.append(f"--in={name}={name}.in.%r.npy")
        for rank, value in enumerate(values):
            np.save(megaaot.directory / f"{name}.in.{rank}.npy", value)
    arguments += [f"--out={name}={name}.{size}.%r.npy" for name in outputs]
    if size == 1:
        megaaot(*arguments)
    else:
        run_ranks(megaaot, size, *arguments, "--id-file=id", timeout=40)
    return {
        name: np.stack([np.load(megaaot.directory / f"{name}.{size}.{r}.npy") for r in range(size)])
        for name in outputs
    }


def agreed(results):
    """The ranks' one value of each output."""
    for name, values in results.items():
        assert len({value.tobytes() for value in values}) == 1, f"the ranks differ in {name}"
    return {name: values[0] for name, values in results.items()}


def train(megaaot, size):
    random = np.random.default_rng(0)
    x = random.normal(size=(SAMPLES, 64)).astype(np.float32)
    labels = (x @ random.normal(size=(64, 10))).argmax(axis=1).astype(np.int32)
    inputs = {"x": np.split(x, size), "labels": np.split(labels, size)}
    inputs["rate"] = [np.float32([0.5])] * size
    options = ["--graph=step", f"--steps={STEPS}", f"--set=batch={SAMPLES // size}"]
    return agreed(run(megaaot, "parallel", size, inputs, ["w", "loss"], *options))


def test_ranks_train_as_one_does_with_all_their_batches(megaaot):
    alone = train(megaaot, 1)
    assert 0 < alone["loss"][0] < 0.75 * np.log(10), "it has learnt nothing"
    for size in (2, 4):
        together = train(megaaot, size)
        error = np.abs(together["w"] - alone["w"]).max() / np.abs(alone["w"]).max()
        print(f"{size} ranks: largest error, relative to the largest weight: {error:.2e}")
        assert error < 1e-5
        assert together["loss"] == pytest.approx(alone["loss"], rel=1e-4)


@pytest.mark.parametrize("size", [2, 4])
def test_every_collective_and_hook(megaaot, size):
    # Eighths, so that every sum is exact in any order, even scaled up in f16.
    x = np.random.default_rng(size).integers(-64, 64, (size, size, LENGTH)).astype(np.float32) / 8
    row = x[:, 0]
    inputs = {"x": x, "gain": [np.float32(16)] * size, "total": 3 * row}
    communicators = ["--communicator=world", "--communicator=other"]
    if size == 2:
        fresh = inputs | {"total": 0 * row}
        options = ["--graph=accumulate", "--steps=3", *communicators]
        own = run(megaaot, "collectives", size, fresh, ["total"], *options)
        np.testing.assert_array_equal(own["total"], inputs["total"])
    mean = row.mean(axis=0)
    exact = {
        "gathered": 6 * x.sum(axis=0),
        "largest": x.max(axis=0),
        "second": x[1],
        "mean_a": mean,
        "mean_b": 2 * mean,
        "mean_c": 3 * mean,
        "summed": 5 * row.sum(axis=0),
        "custom_a": np.minimum(row, 4).sum(axis=0),
        "custom_b": np.minimum(-2 * row, 4).sum(axis=0),
        "update": (4 + 100 * 2) * mean,
        "total": 0 * mean,
    }
    compressed = {"short_a": 1.001, "short_b": -4}
    outputs = [*exact, *compressed]
    got = agreed(run(megaaot, "collectives", size, inputs, outputs, "--graph=step", *communicators))
    for name, value in exact.items():
        np.testing.assert_array_equal(got[name], value, name)
    for name, factor in compressed.items():
        # Each of up to four roundings is within 2^-8 of a value of up to 8 times the factor.
        np.testing.assert_allclose(got[name], factor * mean, 0, abs(factor) / 8, err_msg=name)
        assert not (got[name].view(np.uint32) & 0xFFFF).any(), f"{name} did not travel as bf16"
