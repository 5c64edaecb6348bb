"""Steps on a GPU: the cases of tests/python, and what only CUDA can show."""

import itertools
import os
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


def test_a_recording_keeps_its_streams_priorities(adapter, megaaot):
    model = torch.nn.Linear(8, 8, device="cuda").requires_grad_(False)
    urgent = torch.cuda.Stream(priority=-2)

    def forked(x):
        hidden, own = model(x), torch.cuda.current_stream()
        urgent.wait_stream(own)
        with torch.cuda.stream(urgent):
            sines = hidden.sin()
        cosines = hidden.cos()
        own.wait_stream(urgent)
        return sines + cosines

    step = adapter.torch.step(forked, name="forked", state={"model": model})
    for x in torch.randn(3, 4, 8, device="cuda"):
        assert torch.equal(step(x), forked(x))
    shown = megaaot.json("inspect", step.key, env={"MEGAAOT_CACHE": os.environ["MEGAAOT_CACHE"]})
    (graph,) = shown["bundles"][0]["graphs"]
    assert [node["priority"] for node in graph["nodes"] if "priority" in node] == [urgent.priority]
