"""examples/gpt2 at gpt.py's size `small`, built with no GPU, against PyTorch and on real text."""

import math
import os
import re
import sys
from pydoc_data.topics import topics

import numpy as np
import pytest
from ranks import run_ranks
from sanitizer import sanitizer

TOP = os.getcwd()
BUNDLES = f"{TOP}/tests/programs/gpt2_small"
DEPTH = 6


def our_name(name):
    """For one of gpt.py's parameters. The manifest's blocks end with the next one's first norm."""
    name = re.sub(r"^(tokens|positions)\.weight", r"\1", name)
    name = re.sub(r"^norm\.", f"blocks.{DEPTH}.norm1.", name).replace(
        "blocks.0.norm1", "first_norm"
    )
    name = re.sub(r"(\d+)\.norm1", lambda found: f"{int(found[1]) - 1}.end_norm", name)
    name = re.sub(r"\.(qkv|proj)\.", r".attention.\1.", name)
    return re.sub(r"\.(up|down)\.", r".mlp.\1.", name).replace("norm2", "middle_norm")


class Reference:
    """gpt.py's weights and batch as files, and what PyTorch makes of them."""

    STEPS = 4

    def __init__(self, directory):
        sys.path.insert(0, f"{TOP}/examples/pytorch")
        import gpt
        import torch

        step, model, _, ids, targets = gpt.make_step("small", "eager")
        weights = {our_name(name): value for name, value in model.named_parameters()}
        inputs = {"ids": ids.int(), "targets": targets.int(), "rate": torch.tensor(3e-4)}
        arrays = {name: value.cpu().numpy() for name, value in inputs.items()}
        for name, value in weights.items():
            matrix = torch.atleast_2d(value.detach().cpu())
            arrays[f"{name}.value"] = matrix.numpy()
            arrays[f"{name}.half"] = matrix.bfloat16().view(torch.int16).numpy().view(np.uint16)
        for name, value in arrays.items():
            np.save(directory / f"{name}.npy", value)
        self.inputs = [f"--in={name}={directory}/{name}.npy" for name in arrays]

        def gradients():
            return {name: value.grad.cpu().numpy().ravel() for name, value in weights.items()}

        model(ids, targets).backward()
        self.exact = gradients()
        self.losses = [step().item()]
        self.autocast = gradients()
        self.losses += [step().item() for _ in range(self.STEPS - 1)]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return Reference(tmp_path_factory.mktemp("reference"))


def run(megaaot, lock, graph, *options):
    where = [f"{BUNDLES}/{lock}.lock", f"--shared={BUNDLES}/shared"]
    return megaaot.json("run", *where, f"--graph={graph}", *options)


def error(value, exact):
    return np.linalg.norm(value.ravel() - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize("lock", ["plain", "other"])
def test_the_loss_and_every_gradient_agree_with_pytorch(megaaot, reference, lock):
    """Both are measured against PyTorch in f32, so that bf16's own error sets the scale."""
    outputs = [f"{name}.gradient" for name in reference.exact] + ["loss_so_far"]
    options = [f"--out={name}={name}.npy" for name in outputs]
    run(megaaot, lock, "accumulate", *reference.inputs, *options)
    loss = np.load(megaaot.directory / "loss_so_far.npy").item()
    print(f"loss {loss:.6f}, PyTorch's {reference.losses[0]:.6f}")
    print(f"{'relative error of the gradient':36} ours to f32  autocast to f32  ours to autocast")
    wrong = []
    for name, exact in reference.exact.items():
        value = np.load(megaaot.directory / f"{name}.gradient.npy")
        ours, theirs = error(value, exact), error(reference.autocast[name], exact)
        print(
            f"{name:36} {ours:11.2e} {theirs:16.2e} {error(value, reference.autocast[name]):17.2e}"
        )
        if not ours < max(2 * theirs, 2**-8):
            wrong.append(name)
    assert not wrong
    assert loss == pytest.approx(reference.losses[0], abs=2e-3)


def test_updates_follow_pytorchs(megaaot, reference):
    result = run(megaaot, "other", "train", *reference.inputs, f"--steps={reference.STEPS}")
    (loss,) = result["outputs"]["loss"]
    print(f"loss at step {reference.STEPS}: {loss:.6f}; PyTorch's: {reference.losses}")
    assert loss == pytest.approx(reference.losses[-1], abs=0.02 * (reference.losses[0] - loss))


@pytest.fixture
def trainer(megaaot):
    (megaaot.directory / "text").write_text("".join(topics.values()), encoding="utf-8")
    megaaot.program = megaaot.top / "examples/gpt2/train"
    megaaot.env["MEGAAOT_SHARED"] = f"{BUNDLES}/shared"
    return megaaot


def curve(result, what="loss"):
    found = re.findall(rf"^step (\d+) {what} (\S+)", result.stdout, re.MULTILINE)
    return {int(step): float(loss) for step, loss in found}


def test_the_loss_falls_on_real_text_and_resuming_continues_the_curve(trainer):
    arguments = [f"{BUNDLES}/plain.lock", "text", "--steps=600", "--report=50"]
    whole = trainer(*arguments, "--seed=7")
    print(whole.stdout)
    counts = np.unique(np.fromfile(trainer.directory / "text", np.uint8), return_counts=True)[1]
    chances = counts / counts.sum()
    assert curve(whole)[1] == pytest.approx(math.log(50304), abs=0.5)
    # No model that ignores the context can do better than this.
    assert curve(whole, "held-out loss")[600] < -(chances * np.log(chances)).sum() - 0.3

    first = trainer(*arguments, "--seed=7", "--checkpoint=saved", "--stop=300")
    assert "add --resume" in trainer(*arguments, "--checkpoint=saved", code=1).stderr
    second = trainer(*arguments, "--checkpoint=saved", "--resume")
    print(first.stdout, second.stdout, sep="")
    assert min(curve(second)) == 301
    joined = curve(first) | curve(second)
    assert {step: joined[step] for step in curve(whole)} == pytest.approx(curve(whole), abs=1e-3)


def test_two_ranks_train_as_one_does_with_two_micro_batches(trainer):
    options = ["text", "--steps=10", "--report=1"]
    alone = trainer(f"{BUNDLES}/twice.lock", *options, "--micro-batches=2")
    together, _ = run_ranks(
        trainer, 2, f"{BUNDLES}/plain.lock", *options, "--id-file=id", timeout=60
    )
    print(alone.stdout, together.stdout, sep="")
    assert curve(alone)[10] < curve(alone)[1] - 1
    assert curve(together) == pytest.approx(curve(alone), abs=5e-3)


def test_compute_sanitizer_finds_nothing(trainer):
    result = trainer(f"{BUNDLES}/plain.lock", "text", "--steps=2", prefix=sanitizer())
    assert "ERROR SUMMARY: 0 errors" in result.stdout
    assert list(curve(result)) == [1, 2]
