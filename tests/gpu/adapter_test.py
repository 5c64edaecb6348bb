"""Steps on a GPU: the cases of tests/python, and what only CUDA can show."""

import itertools
import sys
from pathlib import Path

import pytest
import torch

sys.path.insert(0, str(Path("tests/python").absolute()))
pytest.register_assert_rewrite("argument_cases", "effect_cases", "step_cases")
from argument_cases import *  # noqa: E402, F403
from effect_cases import *  # noqa: E402, F403
from step_cases import *  # noqa: E402, F403
from step_cases import check_refused  # noqa: E402


def test_an_upload_of_a_tensor_that_no_lookup_can_find_is_refused(adapter):
    give = itertools.repeat(torch.ones(1).pin_memory()).__next__

    def from_host(loss, x):
        return loss * give().to("cuda", non_blocking=True).sum()

    check_refused(
        adapter, from_host, "uploads what megaaot can't work out", vouch=["itertools.repeat"]
    )
