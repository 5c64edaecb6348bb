"""Blocks on the simulated GPU. The cases also run on a real one, from tests/gpu."""

import ctypes
import importlib
import os

import pytest
import simulated_gpu
import torch
from block_ranks import start_ranks

pytest.register_assert_rewrite("block_cases")
from block_cases import *  # noqa: E402, F403


def test_a_pool_owns_only_its_own_segments(gpu):
    capture = importlib.import_module("megaaot.torch._engine.recording.capture")
    memory = simulated_gpu.memory
    libc = ctypes.CDLL(None)
    pools, tensors = [memory.Pool([libc.malloc, libc.free]) for _ in range(2)], []
    for pool in pools:
        with capture.allocating_from(pool, torch.device("cpu")):
            tensors.append(torch.empty(4))
    for pool, tensor in zip(pools, tensors, strict=True):
        assert [one.start for one in capture.addresses_of(pool)] == [tensor.data_ptr()]


def test_two_ranks_train_under_fsdp2_and_ddp_as_they_do_unwrapped(tmp_path):
    env = os.environ | {"PYTHONPATH": os.pathsep.join(["python", "examples/pytorch"])}
    env["MEGAAOT_CACHE"] = str(tmp_path / "cache")
    # Python follows the link to a script, out of the tree that Bazel has built.
    env.setdefault("SIMULATED_GPU_BUILT", os.getcwd())
    cases = ["fsdp", "fsdp_checkpointed", "ddp"]
    reports = start_ranks(tmp_path, env, "cpu", cases)
    assert [sorted(report) for report in reports] == [sorted(cases)] * 2
    # FSDP leaves on each module a name that is new in every process.
    assert reports[0]["fsdp"]["keys"] == reports[1]["fsdp"]["keys"]
