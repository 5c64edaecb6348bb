"""What spares a hand-written loop its changes, on a GPU: the cases of tests/python."""

import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path("tests/python").absolute()))
pytest.register_assert_rewrite("compile_cases", "whole_step_cases")
from compile_cases import *  # noqa: E402, F403
from whole_step_cases import *  # noqa: E402, F403
