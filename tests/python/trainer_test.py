"""Hugging Face's Trainer on the simulated GPU. The cases also run on a real one, from tests/gpu."""

import pytest

pytest.register_assert_rewrite("trainer_cases")
from trainer_cases import *  # noqa: E402, F403
