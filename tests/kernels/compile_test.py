"""The library as the compiler has it embedded."""

import re
from pathlib import Path

import pytest
from cases import CASES, try_attention
from trial import Tensor, Trial


def one_launch_of_each(trial):
    for case in CASES:
        case(trial)
    first = {}
    for launch in trial.launches:
        first.setdefault(launch.entry.split("<")[0], launch)
    trial.launches = list(first.values())


def test_every_kernel_has_a_case():
    # The gradient hooks' tests cover compress.cu.
    files = [file for file in Path("kernels").glob("*.cu") if file.name != "compress.cu"]
    pattern = r"__global__ void __launch_bounds__\(.*?\)\s+(\w+)\("
    declared = {name for file in files for name in re.findall(pattern, file.read_text(), re.S)}
    assert len(declared) == sum(file.read_text().count("__global__") for file in files)
    assert declared == {one.entry.split("<")[0] for one in Trial(one_launch_of_each).launches}


def test_every_kernel_compiles_with_no_warning_and_no_variable(megaaot):
    trial = Trial(one_launch_of_each)
    # With no tensor in common, only a module's variables could order two launches.
    for launch in trial.launches:
        launch.arguments = [
            trial.given(a.type, a.value) if isinstance(a, Tensor) else a for a in launch.arguments
        ]
    result = megaaot("build", trial.write_manifest(megaaot.directory), "--arch=sm_80,sm_90")
    assert "warning" not in result.stderr
    for arch in ("sm_80", "sm_90"):
        (bundle,) = megaaot.json("inspect", f"{trial.name}.lock", f"--arch={arch}")["bundles"]
        (graph,) = bundle["graphs"]
        assert len(graph["nodes"]) == len(trial.launches)
        assert graph["edges"] == []


def test_attention_compiles_for_sm_90a_with_no_warning(megaaot):
    def hopper(trial):
        try_attention(trial, 1, 1, 12, 64, 64)
        try_attention(trial, 1, 1, 12, 64, 64, key_heads=3, masks=([], 1))

    result = megaaot("build", Trial(hopper).write_manifest(megaaot.directory), "--arch=sm_90a")
    # The assembler says so if it has to make the multiplies wait for each other.
    assert "wgmma" not in result.stderr
    assert "warning" not in result.stderr


@pytest.mark.parametrize(
    ("source", "entry", "reason"),
    [
        ("attention", "attention<4, 80, 64>", "HeadSize must be 32, 64 or 128"),
        ("attention", "attention<4, 128, 128>", "Rows must be 64, or 128 for"),
        ("attention", "attention<4, 64, 64, 3>", "Heads must be a multiple of KeyHeads"),
        ("bias", "bias_backward<100>", "Width must be a multiple of 8"),
        ("cross_entropy", "cross_entropy<50257, 50257>", "pad the logits"),
        ("cross_entropy", "cross_entropy<17, 16>", "Vocabulary must be from 1 to Width"),
        ("embedding", "embedding<10, 6, f32>", "Width must be a multiple of 8"),
        ("layer_norm", "layer_norm<8200, f32>", "Width must be at most 8192"),
        ("rotary", "rotary<2, 24>", "HeadSize must be a multiple of 16"),
        ("swiglu", "swiglu<12>", "Width must be a multiple of 8"),
    ],
)
def test_a_shape_that_a_kernel_cannot_take_is_refused(megaaot, source, entry, reason):
    def refused(trial):
        trial.launch(source, entry, trial.scratch(1), grid=1)

    result = megaaot("build", Trial(refused).write_manifest(megaaot.directory), code=1)
    assert reason in result.stderr
