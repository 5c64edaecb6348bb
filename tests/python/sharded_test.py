"""Sharded jobs on the simulated GPU and the fake NCCL. tests/gpu runs the cases on a real one."""

import pytest
from frameworks_test import jobs  # noqa: F401

pytest.register_assert_rewrite("sharded_cases")
from sharded_cases import *  # noqa: E402, F403
