"""Whole scripts for Trainer and Lightning on a GPU: the cases of tests/python."""

import sys
from pathlib import Path

import pytest
from ranks import rank_env

sys.path.insert(0, str(Path("tests/python").absolute()))
pytest.register_assert_rewrite("framework_cases")
from framework_cases import *  # noqa: E402, F403
from framework_cases import Jobs  # noqa: E402

pytestmark = pytest.mark.ranks


@pytest.fixture
def jobs(tmp_path, recorder_env):
    return Jobs(tmp_path, recorder_env["MEGAAOT_COMMAND"], recorder_env, rank_env)
