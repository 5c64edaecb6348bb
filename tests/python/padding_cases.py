"""Padded and packed batches train as the plain step does, with few recordings.

The cases run on a GPU and on the simulated one. Each needs the fixture `adapter`.
"""

import importlib
import random
import re
from pathlib import Path

import pytest
import torch
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOKENS = 96


@pytest.fixture
def example(adapter, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).absolute().parents[2] / "examples/pytorch")
    return importlib.import_module("train_packed")


def documents():
    source = random.Random(0)
    lengths = [source.randrange(2, 50) for _ in range(24)] + [0, 1, TOKENS + 1, 2 * TOKENS + 9]
    return [bytes(source.choices(b"abcdefgh ", k=length)) for length in lengths]


def test_packing_keeps_every_target_once(example):
    batches = list(example.pack(documents(), TOKENS, DEVICE))
    targets = torch.cat([batch.targets for batch in batches])
    assert bytes(targets[targets >= 0].tolist()) == b"".join(one[1:] for one in documents())
    assert {tensor.shape for batch in batches for tensor in batch} == {(TOKENS,)}


def test_packed_documents_do_not_see_each_other(example):
    model, texts = example.Model(TOKENS).to(DEVICE), [b"the first one", b"another", b"and a third"]
    alone = [model(example.as_batch([one], len(one) - 1, DEVICE)) * (len(one) - 1) for one in texts]
    together = model(example.as_batch(texts, TOKENS, DEVICE)) * sum(len(one) - 1 for one in texts)
    torch.testing.assert_close(together, sum(alone))


def test_the_packed_example_trains_as_the_plain_step_with_one_recording(example, tmp_path, capsys):
    (tmp_path / "text").write_bytes(b"\n\n".join(documents()))
    example.main([str(tmp_path / "text"), f"--tokens={TOKENS}", f"--device={DEVICE}"])
    printed = re.findall(r"(\d+) documents, loss (\S+), recording (\w+)", capsys.readouterr().out)
    counts, losses, keys = zip(*printed, strict=True)
    plain, _ = example.make_step(TOKENS, DEVICE)
    expected = [plain(batch).item() for batch in example.pack(documents(), TOKENS, DEVICE)]
    assert list(map(float, losses)) == pytest.approx(expected, rel=1e-4)
    assert len(set(counts)) > 2
    assert len(set(keys)) == 1 and keys[0] != "None"


def test_padded_batches_train_as_unpadded_ones_with_a_recording_for_each_length(adapter):
    def make():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(16, 8), nn.Linear(8, 16)).to(DEVICE)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)

        def train(ids, labels):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(ids).flatten(0, 1), labels.flatten())
            loss.backward()
            optimizer.step()
            return loss.detach()

        return train, {"model": model, "optimizer": optimizer}

    (plain, _), (function, state) = make(), make()
    step, keys = adapter.torch.step(function, name="padded", state=state), set()
    for length in (3, 8, 9, 5, 16, 12, 1):
        batch = dict(
            zip(("ids", "labels"), torch.randint(16, (2, 4, length)).to(DEVICE), strict=True)
        )
        padded = adapter.torch.pad(batch, {"ids": 0, "labels": -100}, lengths=[8, 16])
        torch.testing.assert_close(step(**padded), plain(**batch))
        keys.add(step.key)
    assert len(keys) == 2 and None not in keys
