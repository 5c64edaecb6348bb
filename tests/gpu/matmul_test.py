"""A manifest's matmuls, at sizes that use the tensor cores, agree with NumPy."""

import subprocess
import sys

import numpy as np
import pytest

# A block of a transformer's MLP, forward and backward. Kernels convert, since NumPy has no bf16.
MANIFEST = """
name: mlp
dims: {{rows: 4096, width: 256, wide: 1024}}
kernels:
  narrow: {{source: convert.cu, entry: "convert<float, {type}>"}}
  widen: {{source: convert.cu, entry: "convert<{type}, float>"}}
buffers:
  input:
{inputs}
  output:
    dw: f32[wide, width]
    dv: f32[width, wide]
    db: f32[wide]
{outputs}
  scratch:
{scratch}
graphs:
  step:
{narrow}
    - {{matmul: h = x @ w^T, bias: b, activation: gelu, pre_activation: pre}}
    - {{matmul: y = h @ v^T, add: x}}
    - {{matmul: dpre = dy @ v, activation: gelu_backward, pre_activation: pre}}
    - {{matmul: dv = dy^T @ h}}
    - {{matmul: dw = dpre^T @ x, bias_gradient: db}}
    - {{matmul: dw += dpre^T @ dy, scale: 0.5}}
    - {{matmul: scores = q @ q^T}}
{widen}
"""
CONVERT = """
#include <cuda_bf16.h>
typedef __nv_bfloat16 bf16;
typedef float f32;
template <class From, class To> __global__ void convert(const From *from, To *to) {
    to[blockIdx.x * 256 + threadIdx.x] = from[blockIdx.x * 256 + threadIdx.x];
}
"""
INPUTS = {"x": (4, 1024, 256), "dy": (4096, 256), "w": (1024, 256), "v": (256, 1024)}
INPUTS |= {"b": (1024,), "q": (2, 3, 128, 64)}
OUTPUTS = {"pre": (4096, 1024), "h": (4096, 1024), "dpre": (4096, 1024), "y": (4, 1024, 256)}
OUTPUTS |= {"scores": (2, 3, 128, 128)}


def manifest(kind):
    def declare(shapes, suffix, of):
        return "\n".join(f"    {name}{suffix}: {of}{list(s)}" for name, s in shapes.items())

    def launch(shapes, call):
        step = '    - {{launch: "{}", grid: {}, block: 256}}'
        return "\n".join(step.format(call.format(n), np.prod(s) // 256) for n, s in shapes.items())

    return MANIFEST.format(
        type=kind,
        inputs=declare(INPUTS, "32", "f32"),
        outputs=declare(OUTPUTS, "32", "f32"),
        scratch=declare(INPUTS | OUTPUTS, "", kind),
        narrow=launch(INPUTS, "narrow(in {0}32, out {0})"),
        widen=launch(OUTPUTS, "widen(in {0}, out {0}32)"),
    )


def reference(x, dy, w, v, b, q):
    def gelu(z):
        return z / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (z + 0.044715 * z * z * z)))

    rows = x.reshape(4096, 256)
    pre = rows @ w.T + b
    h, dpre = gelu(pre), dy @ v * (gelu(pre + 1e-5) - gelu(pre - 1e-5)) / 2e-5
    return {
        "pre32": pre,
        "h32": h,
        "y32": x + (h @ v.T).reshape(x.shape),
        "dpre32": dpre,
        "dv": dy.T @ h,
        "dw": dpre.T @ (rows + 0.5 * dy),
        "db": dpre.sum(axis=0),
        "scores32": q @ q.swapaxes(2, 3),
    }


@pytest.mark.parametrize(("kind", "tolerance"), [("bf16", 1e-2), ("f32", 2e-4)])
def test_an_mlp_forward_and_backward(megaaot, kind, tolerance):
    folder, rolls = megaaot.directory, np.random.default_rng(0)
    (folder / "convert.cu").write_text(CONVERT)
    (folder / "mlp.yaml").write_text(manifest(kind))
    megaaot("build", "mlp.yaml")
    inputs = {name: rolls.integers(-64, 65, shape) / 256 for name, shape in INPUTS.items()}
    for name, value in inputs.items():
        np.save(folder / f"{name}.npy", value.astype(np.float32))
    expected = reference(**inputs)
    options = [f"--in={name}32={name}.npy" for name in inputs]
    megaaot("run", "mlp.lock", "--steps=3", *options, *(f"--out={n}={n}.npy" for n in expected))
    errors = {
        name: float(np.abs(np.load(folder / f"{name}.npy") - value).max() / np.abs(value).max())
        for name, value in expected.items()
    }
    print(f"largest errors in {kind}, relative to the largest element:", errors)
    assert all(error < tolerance for error in errors.values())


def test_cublaslt_compiles_nothing(megaaot):
    words = [sys.executable, "tests/gpu/matmul_start.py", "3"]
    result = subprocess.run(words, cwd=megaaot.top, text=True, capture_output=True)
    print(result.stdout, result.stderr)
    assert result.returncode == 0
    assert "libcublasLt" in result.stdout and "libnvrtc" not in result.stdout
    assert "cache of compiled code: []" in result.stdout
