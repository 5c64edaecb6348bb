"""The driver takes pruned modules, so recordings are stored with them."""

import sys

import pytest

# Its last call takes a branch that verification never does, which needs the module's strings and
# the driver's own __assertfail.
BAD_INDEX = """
import megaaot.torch
import torch

model = torch.nn.Embedding(100, 8, device="cuda").requires_grad_(False)

def lookup(ids):
    return model(ids).sum(1)

step = megaaot.torch.step(lookup, name="lookup", state={"model": model})
ids = torch.arange(64, device="cuda")
assert torch.equal(step(ids), lookup(ids))
print("recorded", flush=True)
step(ids + 1000)
torch.cuda.synchronize()
"""


def python(recorder, *words, **options):
    recorder.program = sys.executable
    return recorder(*words, **options)


def prunings(recorder):
    return [event["attributes"] for event in recorder.events("after_prune")]


@pytest.mark.parametrize("model", ["gpt-eager", "gpt-compiled", "convolutional", "transformer"])
def test_recordings_are_pruned_without_falling_back(recorder, model):
    python(recorder, recorder.top / "tests/gpu/trainers.py", model, "miss", "out.pt")
    (recorder.directory / "out.pt").unlink()
    events = prunings(recorder)
    assert events
    print(model, *events, sep="\n")
    for event in events:
        assert (event["status"], event.get("cause")) == ("pruned", None)
        assert event["bytes"] < event["original_bytes"] / 2


def test_a_branch_that_verification_never_took_still_works(recorder):
    (recorder.directory / "bad_index.py").write_text(BAD_INDEX)
    done = python(recorder, "bad_index.py", code=None)
    assert "recorded" in done.stdout, done.stderr
    assert [event["status"] for event in prunings(recorder)] == ["pruned"]
    assert done.returncode != 0
    assert "Assertion `" in done.stdout + done.stderr
    assert "device-side assert" in done.stderr
