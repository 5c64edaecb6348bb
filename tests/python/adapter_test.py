"""The adapter's state, arguments and outputs, with CPU tensors standing in for the GPU's."""

import collections
import dataclasses
import importlib
import itertools
import json
import os
import sys
import types
import zlib

import pytest
import torch
from torch import nn

os.environ["MEGAAOT_ON_MISS"] = "error"
sys.path.insert(0, os.path.abspath("python"))
megaaot = importlib.import_module("megaaot")
_call, _batches, _state, _tensors, _trees = (
    importlib.import_module(f"megaaot.torch.{name}")
    for name in (
        "_calls.call",
        "_engine.recording.batches",
        "_state.inventory",
        "_tensors",
        "_calls.trees",
    )
)


@pytest.fixture
def trainer(monkeypatch):
    monkeypatch.setattr(_tensors, "on_gpu", lambda tensor: True)
    return types.SimpleNamespace(
        model=nn.Sequential(collections.OrderedDict(first=nn.Linear(4, 4)))
    )


@pytest.mark.parametrize(
    ("names", "args", "kwargs", "name"),
    [(["arg1"], (1, 2), {}, "arg1"), ([], (1,), {"arg0": 2}, "arg0"), (["x"], (1,), {"x": 2}, "x")],
)
def test_two_arguments_of_one_name_are_refused(names, args, kwargs, name):
    with pytest.raises(megaaot.UsageError, match=f"two arguments would be named {name}; rename"):
        _call.Call(names, args, kwargs)


OPTIMIZERS = [
    lambda p: torch.optim.AdamW(p, fused=True),
    lambda p: torch.optim.Adam(p, amsgrad=True, weight_decay=0.1),
    lambda p: torch.optim.SGD(p, lr=0.1, momentum=0.9, nesterov=True),
    lambda p: torch.optim.SGD(p, lr=0.1, momentum=0.9, foreach=True),
    lambda p: torch.optim.SGD(p, lr=0.1),
]


@pytest.mark.parametrize("make", OPTIMIZERS)
def test_the_state_that_is_made_ahead_trains_as_the_optimizers_own(trainer, make):
    results = []
    for is_ahead in (False, True):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 1))
        model[1].weight = model[0].weight
        model[2].bias.requires_grad_(False)
        optimizer = make(model.parameters())
        slots = _state.take_inventory({"m": model, "o": optimizer}).tensors if is_ahead else []
        assert "m.1.weight" not in [member.name for member in slots]
        for member in (member for member in slots if member.home):
            member.home[0][member.home[1]] = torch.zeros_like(member.tensor, device="cpu")
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.ones(2, 3)).sum().backward()
            optimizer.step()
        held = [t for p in model.parameters() for t in (p, *optimizer.state.get(p, {}).values())]
        results.append([tensor.tolist() for tensor in held])
    assert results[0] == results[1]


def hiding_its_step(parameters):
    lies = {"__dict__": property(lambda _: {}), "__mro__": property(lambda _: (torch.optim.SGD,))}
    meta = type("Meta", (type,), lies)
    return meta("Custom", (torch.optim.SGD,), {"step": lambda self: None})(parameters)


def test_an_optimizer_is_not_taken_for_pytorchs_by_what_its_class_claims(trainer):
    inventory = _state.take_inventory({"optimizer": hiding_its_step(trainer.model.parameters())})
    assert not inventory.optimizers.stock


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda p: "text", "it takes modules, optimizers, GradScalers and tensors"),
        (lambda p: torch.optim.Adam(p, differentiable=True), "is differentiable"),
        (lambda p: torch.optim.lr_scheduler.StepLR(torch.optim.SGD(p), 1), "is a scheduler"),
    ],
)
def test_state_that_cannot_be_started_rightly_is_refused(trainer, make, cause):
    with pytest.raises(megaaot.UsageError, match=cause):
        _state.take_inventory(
            {"model": trainer.model, "optimizer": make(trainer.model.parameters())}
        )


def test_state_or_an_input_whose_memory_was_freed_is_refused(trainer):
    weight = trainer.model.first.weight
    call = _call.Call(["x"], (weight.detach()[1:],), {})
    weight.untyped_storage().resize_(0)
    with pytest.raises(megaaot.UsageError, match=r"model\.first\.weight .*memory was freed"):
        _state.take_inventory({"model": trainer.model})
    with pytest.raises(megaaot.UsageError, match=r"^x .*memory was freed"):
        call.check(weight.device, {})


def test_a_tensor_that_needs_no_storage_is_not_taken_for_a_freed_one():
    def check(tensor):
        assert _tensors.check_memory("x", tensor) is None
        return tensor

    for tensor in (torch.ones(4, 0), torch.ones(4, device="meta"), torch.ones(4).to_sparse()):
        check(tensor)
    torch.vmap(check)(torch.ones(2, 2))


def test_state_on_the_host_is_refused():
    with pytest.raises(megaaot.UsageError, match=r"model\.weight is on cpu; move"):
        _state.take_inventory({"model": nn.Linear(1, 1)})


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Result:
    loss: torch.Tensor
    more: dict


def test_nested_outputs_are_rebuilt_from_copies():
    value = Result(torch.tensor(1.0), {"a b": [Pair(torch.tensor(2.0), None)], 3: "text"})
    tensors = {}
    _trees.flatten(value, "output", tensors)
    assert list(tensors) == ["output.loss", "output.more.a%20b.0.left"]
    build = _trees.builder(json.loads(json.dumps(_trees.encode(value, "output"))))
    rebuilt = build(lambda name: tensors[name].clone())
    assert rebuilt == value
    assert rebuilt.loss.data_ptr() != value.loss.data_ptr()


def test_calls_that_need_different_graphs_have_different_keys():
    x = torch.ones(4, 6)
    calls = [
        (x, 1),
        (x[:3], 1),
        (x.double(), 1),
        (x.t().contiguous().t(), 1),
        (x, 2),
        (x, 1.0),
        ([x], 1),
        (x, x),
    ]
    made = [_call.Call(["x", "y"], call, {}) for call in calls]
    for a, b in itertools.combinations(made, 2):
        assert a.signature != b.signature
        assert (a.dims(), a.fields()) != (b.dims(), b.fields())
    assert made[0].dims() == {"x.0": 4, "x.1": 6}


def test_the_batches_for_verification_differ_and_keep_rows_together():
    labels = torch.arange(5)
    batch = {
        "ids": labels[:, None].repeat(1, 3),
        "labels": labels,
        "offsets": torch.tensor([0, 2, 5]),
    }
    rounds = [_batches.vary(batch, index) for index in range(3)]
    assert len({tuple(sorted(one["labels"].tolist())) for one in rounds}) == 3
    for one in rounds:
        assert torch.equal(one["ids"][:, 0], one["labels"])
        assert torch.equal(one["offsets"], batch["offsets"])


def test_disabled_it_just_calls_the_function(monkeypatch):
    monkeypatch.setenv("MEGAAOT_DISABLE", "1")
    assert megaaot.torch.step(lambda x: x + 1, name="x", state={})(1) == 2
    with pytest.raises(megaaot.UsageError, match="on_miss must be one of"):
        megaaot.torch.step(print, name="x", state={}, on_miss="compile")


@pytest.mark.parametrize("variable", ["MEGAAOT_DISABLE", "MEGAAOT_ON_MISS"])
def test_an_error_hides_a_secret_key(monkeypatch, variable):
    monkeypatch.setenv(variable, "megaaot-secret-key-" + "5e" * 32)
    with pytest.raises(megaaot.UsageError, match=r"key-\(hidden\)") as raised:
        megaaot.torch.step(print, name="any", state={})
    assert "5e5e" not in str(raised.value)


def test_a_change_to_the_notes_comes_with_a_new_version():
    """Otherwise a key would find a bundle whose note can't be read. Change both values together."""
    modules = "_step.launcher _block.note _state.gradients _distributed.data_parallel _key.ambient"
    step, block, state, ranks, ambient = (
        importlib.import_module(f"megaaot.torch.{name}") for name in modules.split()
    )
    notes = step.StepNote, block.BlockNote, state.Use, ranks.RankNote
    fields = [[field.name for field in dataclasses.fields(note)] for note in notes]
    assert (ambient.ADAPTER_VERSION, zlib.crc32(repr(fields).encode())) == (10, 691294014)
