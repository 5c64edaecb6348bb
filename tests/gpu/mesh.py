"""Runs tests/promises/golden/mesh on four ranks, with the fake NCCL or the real one."""

import numpy as np


def expected(x, rank):
    row, column = x.reshape(2, 2, 10)[rank // 2], x.reshape(2, 2, 10)[:, rank % 2]
    half = slice(rank // 2 * 5, rank // 2 * 5 + 5)
    first = rank * (rank + 1) // 2
    return {
        "halved": row.sum(axis=0) / 2,
        "gathered": x[[0, 2, 1, 3]],
        "scattered": column.sum(axis=0)[half],
        "swapped": column[:, half].ravel(),
        "shifted": np.concatenate([x[rank - 1, :3], x[(rank + 1) % 4, 3:]]),
        "opposite": x[3 - rank],
        "routed": x[:, first : first + rank + 1],
    }


def check_mesh(run_ranks, megaaot, lock, *options):
    """`run_ranks` is that of ranks.py, which has another name in a pack than outside one."""
    x = np.random.default_rng(0).integers(0, 1000, (4, 10)).astype(np.float32)
    for rank in range(4):
        np.save(megaaot.directory / f"x{rank}.npy", x[rank])
    files = ["--in=x=x%r.npy", *(f"--out={name}={name}%r.npy" for name in expected(x, 0))]
    run_ranks(megaaot, 4, "run", lock, "--id-file=id", *files, *options, timeout=60)
    for rank in range(4):
        for name, wanted in expected(x, rank).items():
            got = np.load(megaaot.directory / f"{name}{rank}.npy")
            np.testing.assert_array_equal(got, wanted, f"{name} on rank {rank}")
