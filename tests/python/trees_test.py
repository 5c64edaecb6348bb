"""Arguments, results and tensor subclasses on the simulated GPU. The cases also run on a real one,
from tests/gpu."""

import pytest

pytest.register_assert_rewrite("tree_cases", "wrapper_cases")
from tree_cases import *  # noqa: E402, F403
from wrapper_cases import *  # noqa: E402, F403
