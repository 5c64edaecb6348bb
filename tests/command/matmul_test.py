"""Matmul steps, from a manifest to the fake cuBLASLt, which multiplies on the CPU."""

import numpy as np
import pytest
from helpers import write

MANIFEST = """\
name: products
buffers:
  parameter:
    x: f32[2, 3, 8]
    w: f32[16, 8]
    b: f32[16]
    half: bf16[16, 8]
    whole: i32[8, 8]
    y: f32[2, 3, 16]
    pre: f32[6, 16]
    dw: f32[16, 8]
    scores: f32[2, 3, 3]
graphs:
  step:
"""


def manifest(megaaot, *steps):
    lines = "".join("    - " + step.replace("; ", "\n      ") + "\n" for step in steps)
    return write(megaaot.directory / "products.yaml", MANIFEST + lines)


@pytest.fixture
def run(megaaot):
    """Runs the steps on random values, and returns the tensors before and after."""
    megaaot.env["LD_LIBRARY_PATH"] = megaaot.top / "tests/fake"

    def run(*steps):
        megaaot("build", manifest(megaaot, *steps))
        shapes = {"x": (2, 3, 8), "w": (16, 8), "b": 16, "y": (2, 3, 16), "pre": (6, 16)}
        shapes |= {"dw": (16, 8), "scores": (2, 3, 3)}
        rolls = np.random.default_rng(0)
        before = {name: rolls.normal(size=s).astype(np.float32) for name, s in shapes.items()}
        for name, value in before.items():
            np.save(megaaot.directory / f"{name}.npy", value)
        megaaot(
            "run", "products.lock", *(f"--{w}={n}={n}.npy" for n in shapes for w in ("in", "out"))
        )
        return before, {name: np.load(megaaot.directory / f"{name}.npy") for name in shapes}

    return run


def test_a_layer_and_its_weights_gradient(run):
    old, new = run(
        "matmul: y = x @ w^T; bias: b; activation: gelu; pre_activation: pre",
        "matmul: dw += pre^T @ x; scale: 1 / 4.0; bias_gradient: b",
    )
    x = old["x"].reshape(6, 8)
    pre = x @ old["w"].T + old["b"]
    y = pre / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (pre + 0.044715 * pre**3)))
    np.testing.assert_allclose(new["y"].reshape(6, 16), y, atol=1e-5)
    np.testing.assert_allclose(new["dw"], old["dw"] + pre.T @ x / 4, atol=1e-5)
    np.testing.assert_allclose(new["b"], pre.sum(axis=0), atol=1e-5)


def test_batches_and_slices(run):
    old, new = run(
        "matmul: scores = x @ y[:, :, 4:12]^T", "matmul: pre[2:5, 1:9] = y[1] @ w; add: x[0]"
    )
    scores = old["x"] @ old["y"][:, :, 4:12].swapaxes(1, 2)
    old["pre"][2:5, 1:9] = old["y"][1] @ old["w"] + old["x"][0]
    np.testing.assert_allclose(new["scores"], scores, atol=1e-5)
    np.testing.assert_allclose(new["pre"], old["pre"], atol=1e-5)


def test_each_part_of_a_step_is_in_the_revision(megaaot):
    steps = ["y = x @ w^T", "y += x @ w^T", "y = x @ w^T; scale: 2", "y = x @ w^T; add: pre"]
    steps += ["y = x @ w^T; activation: gelu", "y = x @ w^T; activation: gelu; add: pre"]
    steps += ["y = x @ w^T; activation: gelu; pre_activation: pre", "y = x @ dw^T"]
    steps += ["dw = w @ w[0:8]", "dw = w @ w[0:8]^T"]
    revisions = {
        megaaot.json("build", manifest(megaaot, f"matmul: {s}"))["revision"] for s in steps
    }
    assert len(revisions) == len(steps)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ("y = x * w", "a matmul is written like `y = x @ w^T`"),
        ("y = x @ w", "'w' is f32[16, 8], and as this matmul's second factor it must be f32[8, 8]"),
        ("dw = x @ w^T", "result it must be f32[6, 16]"),
        ("y = x @ half^T", "'half' is bf16[16, 8]"),
        ("half = w @ w[0:8]", "can't make bf16 from f32"),
        ("dw[0:8] = whole @ whole", "can't make f32 from i32"),
        ("y = x @ w^T; bias: w[0]", "bias it must be f32[16]"),
        ("y = x @ w^T; bias: b[0]", "too few axes"),
        ("w = w @ dw[0:8]", "writes its 'result' over its 'a'"),
        ("pre[0:4] = x[:, 0:2] @ w^T", "evenly spaced rows"),
        ("y += x @ w^T; add: pre", "use += or add, not both"),
        ("y = x @ w^T; pre_activation: pre", "needs an activation"),
        ("y = x @ w^T; activation: gelu_backward", "needs the pre_activation"),
        ("y = x @ w^T; bias_gradient: b[0:6]", "dy^T @ x"),
        ("y = x @ w^T; activation: gelo", "did you mean 'gelu'"),
    ],
)
def test_a_mistake(megaaot, step, message):
    error = megaaot("build", manifest(megaaot, f"matmul: {step}"), code=2).stderr
    assert message in error and "products.yaml:1" in error
