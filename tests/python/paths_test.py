"""Reads, coins, uploads and rare shapes on the simulated GPU. They also run on a real one."""

import pytest

pytest.register_assert_rewrite("path_cases")
from path_cases import *  # noqa: E402, F403
