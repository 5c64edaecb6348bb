"""examples/llama, built with no GPU, against transformers and on real text."""

import sys
from pydoc_data.topics import topics

import numpy as np
import pytest
from sanitizer import sanitizer

sys.path.append("tests/llama")

from llama_cases import *  # noqa: F403
from llama_cases import BUNDLES, curve


@pytest.fixture
def machine():
    return {}


def test_the_loss_falls_on_real_text(trainer):
    (text := trainer.directory / "text").write_text("".join(topics.values()), encoding="utf-8")
    result = trainer(f"{BUNDLES}/one.lock", "text", "--steps=2000", "--rate=0.003", "--save=2000")
    counts = np.unique(np.fromfile(text, np.uint8), return_counts=True)[1]
    chances = counts / counts.sum()
    # No model that ignores the context can do better than this.
    assert curve(result, "held-out loss")[2000] < -(chances * np.log(chances)).sum() - 0.3


def test_compute_sanitizer_finds_nothing(trainer):
    words = f"{BUNDLES}/one.lock", "tokens.npy", "--steps=2", "--end-token=7"
    result = trainer(*words, prefix=sanitizer())
    assert "ERROR SUMMARY: 0 errors" in result.stdout
    assert list(curve(result)) == [1, 2]
