"""Keys on a GPU: the trainers of tests/python, and the switches that only CUDA has."""

import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path("tests/python").absolute()))
pytest.register_assert_rewrite("key_cases")
from changes import running  # noqa: E402
from changes.runner import Workers  # noqa: E402
from key_cases import *  # noqa: E402, F403
from key_cases import check_harmful, in_ways  # noqa: E402


@pytest.fixture(scope="session")
def workers(recorder_env):
    return Workers("cuda", recorder_env)


@in_ways([kind for kind in running.SWITCHES if kind.needs_gpu])
def test_a_switch_that_only_cuda_has_misses_by_name(run, kind, way):
    check_harmful(run, kind, way)
