"""The cases of draw_cases.py on the simulated GPU. They also run on a real one, from tests/gpu."""

import pytest

pytest.register_assert_rewrite("draw_cases")
from draw_cases import *  # noqa: E402, F403
