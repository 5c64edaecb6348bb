"""PyTorch's private names, in a build for CUDA: the cases of tests/python."""

import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path("tests/python").absolute()))
pytest.register_assert_rewrite("compat_cases", "distributed_compat_cases", "draw_compat_cases")
from compat_cases import *  # noqa: E402, F403
from distributed_compat_cases import *  # noqa: E402, F403
from draw_compat_cases import *  # noqa: E402, F403
