"""The driver takes pruned modules, so recordings are stored with them."""

import re
import sys

import pytest

# Its later calls take branches that verification never does. The sine of a large angle reads a
# table, and a bad index needs the module's strings and the driver's own __assertfail.
BAD_INDEX = """
import megaaot.torch
import torch

model = torch.nn.Embedding(100, 8, device="cuda").requires_grad_(False)

def lookup(ids, angles):
    return model(ids).sum(1) + angles.sin()

step = megaaot.torch.step(lookup, name="lookup", state={"model": model})
ids = torch.arange(64, device="cuda")
for angles in (ids / 64, ids * 1e9):
    assert torch.equal(step(ids, angles), lookup(ids, angles))
print("recorded", flush=True)
step(ids + 1000, angles)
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


def assertions(done):
    return set(re.findall(r"(/\S+:\d+: .*): block.*(Assertion .*)", done.stdout + done.stderr))


def test_a_branch_that_verification_never_took_still_works(recorder):
    (recorder.directory / "bad_index.py").write_text(BAD_INDEX)
    done = python(recorder, "bad_index.py", code=None)
    assert "recorded" in done.stdout, done.stderr
    assert [event["status"] for event in prunings(recorder)] == ["pruned"]
    assert done.returncode != 0
    plain = python(recorder, "bad_index.py", code=None, env={"MEGAAOT_DISABLE": 1})
    assert assertions(done) == assertions(plain) != set()
    assert "device-side assert" in done.stderr
