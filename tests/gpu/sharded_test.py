"""Sharded jobs on a GPU that real NCCL ranks share: the cases of tests/python."""

import pytest
from frameworks_test import jobs  # noqa: F401

pytest.register_assert_rewrite("sharded_cases")
from sharded_cases import *  # noqa: E402, F403

pytestmark = pytest.mark.ranks
