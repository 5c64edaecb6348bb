"""Lightning on the simulated GPU. The cases also run on a real one, from tests/gpu."""

import pytest

pytest.register_assert_rewrite("lightning_cases")
from lightning_cases import *  # noqa: E402, F403
