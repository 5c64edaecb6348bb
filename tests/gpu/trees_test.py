"""Arguments, results and tensor subclasses on a GPU: the cases of tests/python."""

import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path("tests/python").absolute()))
pytest.register_assert_rewrite("tree_cases", "wrapper_cases")
from tree_cases import *  # noqa: E402, F403
from wrapper_cases import *  # noqa: E402, F403
