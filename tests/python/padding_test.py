"""`megaaot.torch.pad`, and the cases of padding and packing on the simulated GPU."""

import collections
import functools
import os
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
import transformers

pytest.register_assert_rewrite("padding_cases")
from padding_cases import *  # noqa: E402, F403

FILL = {"input_ids": 1, "attention_mask": 0, "labels": -100}
SMALL = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
Pair = collections.namedtuple("Pair", "ids targets")

IN_WORKERS = """
import functools, megaaot, megaaot.torch, torch

collate = functools.partial(megaaot.torch.pad, fill=0, lengths=[4, 8])
batches = [torch.ones(2, length) for length in (3, 5, 9)]
loader = torch.utils.data.DataLoader(
    batches, None, collate_fn=collate, num_workers=1, multiprocessing_context="spawn"
)
try:
    for batch in loader:
        print(batch.shape[1])
except megaaot.UsageError:
    print("refused")
"""


@pytest.fixture
def pad(adapter):
    return adapter.torch.pad


def ones(*shape, dtype=torch.long):
    return torch.ones(shape, dtype=dtype)


def tokens(length):
    ids, mask = torch.randint(3, 32, (2, length)), ones(2, length)
    mask[1, -2:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


@pytest.mark.parametrize(("length", "padded"), [(0, 64), (64, 64), (65, 128), (4097, 8192)])
def test_the_default_lengths_are_powers_of_two(pad, length, padded):
    assert pad(ones(2, length), 0).shape == (2, padded)


def test_the_fill_goes_on_the_side_that_is_asked_for(pad):
    row = torch.tensor([[1, 2]])
    assert pad(row, 7, lengths=[9, 4, 1]).tolist() == [[1, 2, 7, 7]]
    assert pad(row, 7, lengths=range(3, 9), side="left").tolist() == [[7, 1, 2]]


def test_a_batch_that_needs_no_padding_gets_the_same_strides(pad):
    assert pad(ones(4, 2).t(), 0, lengths=[4]).stride() == pad(ones(2, 3), 0, lengths=[4]).stride()


@pytest.mark.parametrize(
    "make",
    [
        dict,
        collections.OrderedDict,
        functools.partial(collections.defaultdict, list),
        types.MappingProxyType,
        transformers.BatchEncoding,
        transformers.BatchFeature,
    ],
)
def test_a_mapping_keeps_its_class_and_order_and_is_not_changed(pad, make):
    batch = make(tokens(5))
    padded = pad(batch, dict(reversed(FILL.items())), lengths=[8])
    assert type(padded) is type(batch) and list(padded) == list(batch)
    for name, fill in FILL.items():
        assert torch.equal(padded[name][:, :5], batch[name])
        assert padded[name][:, 5:].tolist() == [[fill] * 3] * 2


@pytest.mark.parametrize("make", [tuple, list, Pair._make])
def test_a_tuple_is_filled_by_position(pad, make):
    batch = make([ones(1, 1), ones(1, 1)])
    padded = pad(batch, {0: 0, 1: -100}, lengths=[2])
    assert type(padded) is type(batch)
    assert [one.tolist() for one in padded] == [[[1, 0]], [[1, -100]]]


def test_what_is_no_sequence_is_left_alone(pad):
    others = {"labels": ones(2), "count": ones(), "names": ["a", "b"], "attention_mask": None}
    others["pixels"] = ones(2, 5, 5)
    padded = pad({"input_ids": ones(2, 5), **others}, FILL | {"absent": 0}, keep=["pixels"])
    assert padded["input_ids"].shape == (2, 64)
    assert all(padded[name] is value for name, value in others.items())


def test_entries_may_have_the_sequence_on_other_axes(pad):
    batch = {"ids": ones(2, 3), "sound": ones(2, 80, 3), "mask": ones(2, 1, 3, 3, dtype=torch.bool)}
    axis = {"sound": -1, "mask": (2, 3)}
    padded = pad(batch, dict.fromkeys(batch, 0), lengths=[4], axis=axis)
    assert [one.shape for one in padded.values()] == [(2, 4), (2, 80, 4), (2, 1, 4, 4)]
    assert padded["mask"].sum() == batch["mask"].sum()
    assert pad(ones(3), 0, lengths=[4], axis=0).tolist() == [1, 1, 1, 0]


def test_gradients_pass_through(pad):
    sound = torch.ones(1, 3, requires_grad=True)
    pad(sound, 0.5).sum().backward()
    assert sound.grad.tolist() == [[1, 1, 1]]


@pytest.mark.parametrize("kind", ["LlamaForCausalLM", "BertForMaskedLM"])
def test_a_models_loss_does_not_change(pad, kind):
    kind = getattr(transformers, kind)
    model, batch = kind(kind.config_class(**SMALL, intermediate_size=16)).eval(), tokens(9)
    torch.testing.assert_close(model(**pad(batch, FILL)).loss, model(**batch).loss)


def test_an_encoder_and_a_decoder_get_lengths_of_their_own(pad):
    sizes = {"vocab_size": 32, "d_model": 16, "d_ff": 16, "num_layers": 1}
    config = transformers.T5Config(**sizes, decoder_start_token_id=0)
    model = transformers.T5ForConditionalGeneration(config).eval()
    batch = tokens(9) | {"labels": tokens(5)["labels"]}
    padded = pad(batch, [{"input_ids": 0, "attention_mask": 0}, {"labels": -100}], lengths=[8, 16])
    assert [one.shape[1] for one in padded.values()] == [16, 16, 8]
    torch.testing.assert_close(model(**padded).loss, model(**batch).loss)


@pytest.mark.parametrize(
    ("batch", "fill", "options", "message"),
    [
        ({"a": ones(1, 9)}, {"a": 0}, {"lengths": [8]}, r"\['a'\] has the length 9.* is 8; add"),
        ({"a": ones(1, 2), "b": ones(1, 7)}, {"a": 0}, {}, r"\['b'\] may be a sequence"),
        ({"a": ones(1, 2), "b": [ones(1, 2)]}, {"a": 0}, {}, r"\['b'\] may be a sequence"),
        ((ones(1, 2), ones(1, 3)), {0: 0, 1: 0}, {}, r"length 2 and batch\[1\] has 3.*encoder"),
        ({"a": ones(1, 2)}, 0, {}, "must give each entry's fill"),
        ({"a": ones(1, 2)}, {"a": None}, {}, "give the tokenizer a pad token"),
        ({"a": ones(1, 2)}, {"a": "<pad>"}, {}, "use a number"),
        ({"a": ones(1, 2)}, [{"a": 0}, {"a": 1}], {}, "named twice"),
        ({"a": ones(1, 2)}, {"a": 0}, {"keep": ["a"]}, "named twice"),
        ({"a": ones(1, 2)}, {"a": 0}, {"keep": "b"}, r"write \['b'\]"),
        ({"a": ones(1, 2)}, {"a": 0}, {"axis": {"a": 2}}, "no axis 2"),
        ({"a": [[1, 2]]}, {"a": 0}, {}, "is a list, and only tensors"),
        ({"a": ones(5)}, {"a": 0}, {}, "nothing to pad"),
        (ones(5), 0, {}, "no axis 1"),
        (ones(1, 2, dtype=torch.uint8), -100, {}, "can't hold the fill -100"),
        (ones(1, 2, dtype=torch.bool), 2, {}, "can't hold the fill 2"),
        (ones(1, 2), 0.5, {}, "can't hold the fill 0.5"),
        (ones(1, 2), 0, {"lengths": []}, "one or more lengths"),
        (ones(1, 2), 0, {"side": "both"}, "side must be"),
        ("text", 0, {}, "not str"),
    ],
)
def test_what_would_need_a_guess_is_refused(adapter, batch, fill, options, message):
    with pytest.raises(adapter.UsageError, match=message):
        adapter.torch.pad(batch, fill, **options)


def test_it_runs_in_a_data_loaders_workers_with_no_gpu():
    env = os.environ | {"PYTHONPATH": str(Path(__file__).absolute().parents[2] / "python")}
    env = {name: value for name, value in env.items() if name != "LD_LIBRARY_PATH"}
    done = subprocess.run(
        [sys.executable, "-c", IN_WORKERS], env=env, text=True, capture_output=True
    )
    assert done.stdout.split() == ["4", "8", "refused"], done.stderr
