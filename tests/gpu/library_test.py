"""Each kernel of the library, built from a manifest, gives its reference's results on a GPU."""

import sys

import numpy as np
import pytest
from cuda_driver import target

sys.path.append("tests/kernels")

from cases import (
    CASES,
    attention_of_64,
    grouped_and_masked_attention_of_64,
    try_attention,
    try_embedding,
    try_norm,
)
from trial import Trial


def build(megaaot, trial, suffix=""):
    megaaot("build", trial.write_manifest(megaaot.directory), f"--arch={target()}{suffix}")
    for tensor in trial.tensors:
        np.save(megaaot.directory / f"{tensor.name}.npy", tensor.stored())


def run(megaaot, trial):
    names = [tensor.name for tensor in trial.tensors]
    files = [
        f"--{way}={name}={name}{end}.npy"
        for name in names
        for way, end in (("in", ""), ("out", ".out"))
    ]
    megaaot("run", f"{trial.name}.lock", *files)
    return {name: np.load(megaaot.directory / f"{name}.out.npy") for name in names}


@pytest.mark.parametrize("case", CASES)
def test_a_kernel_agrees_with_its_reference(megaaot, case):
    trial = Trial(case)
    build(megaaot, trial)
    results = run(megaaot, trial)
    trial.check(lambda tensor: results[tensor.name])


def test_attention_on_sm_90a(megaaot):
    if target() != "sm_90":
        pytest.skip("it needs a Hopper GPU")

    def with_long_inputs(trial):
        attention_of_64(trial)
        grouped_and_masked_attention_of_64(trial)
        try_attention(trial, 1, 1024, 4, 64, 64, key_heads=1, masks=([300], 500))
        try_attention(trial, 1, 1024, 2, 64, 64)

    trial = Trial(with_long_inputs)
    build(megaaot, trial, "a")
    results = run(megaaot, trial)
    trial.check(lambda tensor: results[tensor.name])


def test_long_inputs_give_the_same_right_bits_twice(megaaot):
    def large(trial):
        try_attention(trial, 1, 1024, 3, 64, 128)
        try_embedding(trial, 50, 768, "f32", 2, 1024, 2048, False)
        try_norm(trial, "layer_norm", 768, "f32", 2048, 128, False)

    trial = Trial(large)
    build(megaaot, trial)
    first, second = run(megaaot, trial), run(megaaot, trial)
    trial.check(lambda tensor: first[tensor.name])
    differing = [
        t.last_launch for t in trial.tensors if first[t.name].tobytes() != second[t.name].tobytes()
    ]
    assert not differing
