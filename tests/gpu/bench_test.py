"""What receipts observe on a real GPU. Each comes from a process of its own, as a user's would."""

import json
import os
import sys

import numpy as np
import pytest

BUNDLES = os.path.abspath("tests/programs/bundles")

TRAINER = """
import sys
import megaaot.torch, gpt, torch

way = sys.argv[1]
model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU()).cuda()
optimizer = torch.optim.AdamW(model.parameters(), fused=True, capturable=True)
forward = torch.compile(model, mode=way) if way == "reduce-overhead" else model
x, state = torch.randn(32, 64, device="cuda"), {"model": model, "optimizer": optimizer}

def train_step(x):
    optimizer.zero_grad()
    forward(x).square().mean().backward()
    optimizer.step()

function = train_step
if way == "megaaot":
    function = megaaot.torch.step(train_step, name="tiny", state=state)
if way == "captured":
    graph, _ = gpt.capture(lambda: train_step(x))
    function = lambda x: graph.replay()
megaaot.torch.bench(
    function, (x,), label=way, state=state, kernels=["*FusedAdam*", "absent"], receipt="p.json"
)
"""


def from_python(recorder, way):
    (recorder.directory / "trainer.py").write_text(TRAINER)
    command, recorder.program = recorder.program, sys.executable
    recorder("trainer.py", way)
    recorder.program = command
    receipt = json.loads((recorder.directory / "p.json").read_text())
    kernels = receipt["observed"]["kernels"]
    assert (kernels["*FusedAdam*"] > 0, kernels["absent"]) == (True, 0)
    return receipt


def from_the_command(megaaot, *options):
    inputs = {
        "x": np.ones((256, 64), np.float32),
        "labels": np.zeros(256, np.int32),
        "rate": np.float32(0.1),
    }
    for name, values in inputs.items():
        np.save(megaaot.directory / name, values)
    words = [f"{BUNDLES}/regression.lock", f"--shared={BUNDLES}/shared", "--set=batch=256"]
    return megaaot.json("bench", *words, *(f"--in={n}={n}.npy" for n in inputs), *options)


@pytest.mark.parametrize("mode", ["whole", "off"])
def test_the_command_sees_kernels_and_no_compile(megaaot, mode):
    receipt = from_the_command(megaaot, f"--graphs={mode}", "--kernel=forward", "--kernel=*")
    assert receipt["observed"]["kernels"]["forward"] == 1
    assert receipt["observed"]["kernels"]["*"] >= 3
    assert (receipt["status"], receipt["observed"]["compilers"]) == ("ok", [])


@pytest.mark.parametrize(
    ("way", "mode"), [("eager", "off"), ("captured", "whole"), ("reduce-overhead", "partial")]
)
def test_the_graph_mode_of_a_plain_step(recorder, way, mode):
    observed = from_python(recorder, way)["observed"]
    assert (observed["graphs"], observed["compiled"]) == (mode, way == "reduce-overhead")


def test_a_miss_compiles_and_a_hit_does_not(recorder):
    assert "recorder" in from_python(recorder, "megaaot")["observed"]["compilers"]
    hit, other = from_python(recorder, "megaaot"), from_the_command(recorder)
    assert (hit["observed"]["graphs"], hit["observed"]["compilers"]) == ("whole", [])
    assert hit["load_ms"]["total"] < hit["startup_ms"]["first_step"]
    assert (hit["gpu"], hit["driver"]) == (other["gpu"], other["driver"])
