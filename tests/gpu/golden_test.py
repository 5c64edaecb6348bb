"""The golden bundles of format 1, on an H100 or H200 with 132 multiprocessors."""

import numpy as np
from mesh import check_mesh
from ranks import run_ranks


def run(megaaot, program, inputs, outputs):
    golden = megaaot.top / "tests/promises/golden"
    for name, value in inputs.items():
        np.save(megaaot.directory / f"{name}.npy", value)
    words = [f"--in={name}={name}.npy" for name in inputs]
    words += [f"--out={name}=after.{name}.npy" for name in outputs]
    megaaot(
        "run", golden / f"{program}.lock", "--graph=step", "--shared", golden / "shared", *words
    )
    return [np.load(megaaot.directory / f"after.{name}.npy") for name in outputs]


def test_the_recording_moves_its_tensors(megaaot):
    w, x = np.float32([9, 8, 7, 6]), np.float32([1, 2, 3, 4])
    np.testing.assert_array_equal(run(megaaot, "recorded", {"w": w, "x": x}, ["step", "w"]), [w, x])


def test_the_manifests_bundle_computes(megaaot):
    x, w = np.random.default_rng(0).integers(-4, 5, (2, 16, 16)).astype(np.float32)
    results = run(megaaot, "layers", {"x": x, "blocks.1.w": w}, ["echo", "blocks.1.dw"])
    np.testing.assert_array_equal(results, [x, 0.5 * x @ w.T])


def test_the_bundles_of_a_mesh_run_on_four_ranks(megaaot):
    golden = megaaot.top / "tests/promises/golden/mesh"
    check_mesh(run_ranks, megaaot, golden / "mesh.lock", "--shared", golden / "shared")
