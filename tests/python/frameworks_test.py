"""Whole scripts on the simulated GPU. The cases also run on a real one, from tests/gpu."""

import pytest
import simulated_gpu

pytest.register_assert_rewrite("framework_cases")
from framework_cases import *  # noqa: E402, F403
from framework_cases import Jobs  # noqa: E402


def rank_variables(rank, size):
    """What torchrun sets for one rank on each machine. They meet over gloo."""
    ranks = {"RANK": str(rank), "WORLD_SIZE": str(size), "LOCAL_RANK": "0"}
    return ranks | {"LOCAL_WORLD_SIZE": "1", "GLOO_SOCKET_IFNAME": "lo"}


@pytest.fixture
def jobs(tmp_path):
    return Jobs(tmp_path, simulated_gpu.COMMAND, simulated_gpu.environment(), rank_variables)
