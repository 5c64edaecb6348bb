"""Blocks on the simulated GPU. The cases also run on a real one, from tests/gpu."""

import importlib
import os
import sys
import types

import pytest
import simulated_gpu
import torch
from block_ranks import start_ranks

pytest.register_assert_rewrite("block_cases")
from block_cases import *  # noqa: E402, F403


@pytest.fixture(scope="session")
def gpu():
    sys.path.insert(0, os.path.abspath("python"))
    importlib.import_module("megaaot.torch")
    megaaot = sys.modules["megaaot"]
    generator = simulated_gpu.install(megaaot)
    return types.SimpleNamespace(megaaot=megaaot, device="cpu", generator=generator)


def test_a_pool_owns_only_its_own_segments(gpu):
    area = simulated_gpu.Area()
    pools = [simulated_gpu.Pool(area) for _ in range(2)]
    starts = [pool.adopt(torch.ones(4)).data_ptr() for pool in pools]
    for pool, start in zip(pools, starts, strict=True):
        assert gpu.megaaot.torch._capture.addresses_of(pool) == [range(start, start + 16)]


def test_two_ranks_train_under_fsdp2_and_ddp_as_they_do_unwrapped(tmp_path):
    env = os.environ | {"PYTHONPATH": os.pathsep.join(["python", "examples/pytorch"])}
    cases = ["fsdp", "fsdp_checkpointed", "ddp"]
    reports = start_ranks(tmp_path, env, "cpu", cases)
    assert [sorted(report) for report in reports] == [sorted(cases)] * 2
    # FSDP leaves on each module a name that is new in every process.
    assert reports[0]["fsdp"]["keys"] == reports[1]["fsdp"]["keys"]
