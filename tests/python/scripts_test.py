"""What spares a hand-written loop its changes, on the simulated GPU. The cases also run on a real
one, from tests/gpu."""

import pytest

pytest.register_assert_rewrite("compile_cases", "whole_step_cases")
from compile_cases import *  # noqa: E402, F403
from whole_step_cases import *  # noqa: E402, F403
