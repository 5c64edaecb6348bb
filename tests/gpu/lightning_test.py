"""Lightning on a GPU: the cases of tests/python."""

import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path("tests/python").absolute()))
pytest.register_assert_rewrite("lightning_cases")
from lightning_cases import *  # noqa: E402, F403
