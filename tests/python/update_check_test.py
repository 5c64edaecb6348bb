"""The adapter's part in verification, with CPU tensors standing in for the GPU's."""

import copy
import functools
import importlib
import os
import sys

import pytest
import torch
from torch.optim import SGD, Adam, AdamW
from torch.optim.optimizer import register_optimizer_step_pre_hook

os.environ["MEGAAOT_ON_MISS"] = "error"
sys.path.insert(0, os.path.abspath("python"))
megaaot = importlib.import_module("megaaot")
_state, _tensors, _update_check, _updates, _verify = (
    importlib.import_module(f"megaaot.torch.{name}")
    for name in (
        "_state.inventory",
        "_tensors",
        "_optim.recording.check",
        "_optim.recording.updates",
        "_optim.recording.verify",
    )
)

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of")


@pytest.fixture(autouse=True)
def everything_is_on_the_gpu(monkeypatch):
    monkeypatch.setattr(_tensors, "on_gpu", lambda tensor: True)


def adopted(make, dtype=torch.float32, steps=0, cycles=False, scales=False):
    """The inventory of an optimizer that has made some plain steps, and never updates its last."""
    torch.manual_seed(0)
    shapes = [(70, 30), (), (3, 2, 2), (0,), (4,)]
    weights = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    optimizer = make(weights)
    if cycles:
        torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 9)
    for _ in range(steps):
        sum(weight.abs().pow(2).sum() for weight in weights[:-1]).backward()
        optimizer.step()
        optimizer.zero_grad()
    state = {"optimizer": optimizer, "scaler": torch.GradScaler("cpu", enabled=scales)}
    for member in (member for member in _state.take_inventory(state).tensors if member.home):
        member.home[0][member.home[1]] = torch.zeros_like(member.tensor, device="cpu")
    inventory = _state.take_inventory(state)
    for rate in inventory.optimizers.rates:
        rate.send()
    return inventory


def check(inventory):
    _update_check.check(inventory.optimizers, inventory.names)


OPTIMIZERS = [
    functools.partial(AdamW, lr=3e-4),
    functools.partial(AdamW, amsgrad=True, foreach=True, maximize=True),
    functools.partial(Adam, weight_decay=0.1, foreach=False, betas=(0.8, 0.9999)),
    functools.partial(AdamW, fused=True),
    functools.partial(SGD, momentum=0.9, weight_decay=0.1),
    functools.partial(SGD, momentum=0.9, nesterov=True, foreach=True),
    SGD,
]


@pytest.mark.parametrize("make", OPTIMIZERS)
@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize(("cycles", "scales"), [(False, False), (True, False), (False, True)])
def test_the_adapters_updates_pass(make, steps, cycles, scales):
    check(adopted(make, steps=steps, cycles=cycles, scales=scales))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.complex64])
@pytest.mark.parametrize("make", [functools.partial(AdamW, eps=1e-4), OPTIMIZERS[4]])
@pytest.mark.parametrize("steps", [0, 3])
def test_they_pass_in_other_types(dtype, make, steps):
    check(adopted(make, dtype, steps))


@pytest.mark.parametrize(
    ("dtype", "setting", "factor"),
    [
        (torch.float32, "lr", 1.01),
        (torch.float32, "eps", 10),
        (torch.float32, "weight_decay", 0),
        (torch.float32, "beta2", 0.9999),
        (torch.bfloat16, "lr", 1.25),
    ],
)
def test_an_update_that_differs_from_the_users_is_refused(monkeypatch, dtype, setting, factor):
    inventory, own = adopted(OPTIMIZERS[0], dtype), _updates.adam

    def wrong(*lists, **settings):
        own(*lists, **settings | {setting: settings[setting] * factor})

    monkeypatch.setattr(_updates, "adam", wrong)
    with pytest.raises(megaaot.UsageError, match="optimizer doesn't update as megaaot's form of"):
        check(inventory)


def test_so_is_one_that_does_not_skip_an_overflow(monkeypatch):
    monkeypatch.setattr(_updates, "_skip_of", lambda settings: None)
    check(adopted(AdamW))
    with pytest.raises(megaaot.UsageError, match="doesn't update as"):
        check(adopted(AdamW, scales=True))


def test_so_is_an_optimizer_whose_arithmetic_the_user_has_replaced(monkeypatch):
    def signs(params, grads, *_, lr, **__):
        torch._foreach_add_(params, [grad.sign() for grad in grads], alpha=-lr)

    monkeypatch.setattr(sys.modules["torch.optim.sgd"], "sgd", signs)
    with pytest.raises(megaaot.UsageError, match="If PyTorch's optimizer has been patched"):
        check(adopted(SGD))


def test_the_check_leaves_no_trace_and_calls_no_hook():
    inventory, calls = adopted(AdamW, steps=1), []
    optimizer = inventory.optimizers.by_name["optimizer"]
    optimizer.register_step_post_hook(lambda *_: calls.append("own"))

    def everything():
        return [member.tensor for member in inventory.tensors], torch.get_rng_state()

    before, settings = copy.deepcopy(everything()), repr(optimizer)
    with register_optimizer_step_pre_hook(lambda *_: calls.append("global")):
        check(inventory)
    torch.testing.assert_close(everything(), before, rtol=0, atol=0)
    assert (calls, repr(optimizer)) == ([], settings)


def test_an_update_is_cut_at_the_gradients_that_noise_can_replace(monkeypatch):
    names = ["dense", "turned", "shared", "sharing", "spread", "gapped", "absent"]
    weights = {name: torch.zeros(2, 2, requires_grad=True) for name in names}
    inventory = _state.take_inventory(weights | {"optimizer": SGD(weights.values())})
    inventory.optimizers.rates[0].store["tensor"] = torch.tensor(1e-3, dtype=torch.float64)
    cuts = []

    class Library:
        def megaaot_mark_cut(self, recording, tensors, count, size, stream):
            cuts.append({one.name.decode(): one.data for one in tensors[:count]})
            assert not weights["dense"].any(), "the update has been made already"

    def closure():
        weights["dense"].grad, weights["turned"].grad = torch.ones(2, 2), torch.ones(2, 2).t()
        weights["shared"].grad = weights["sharing"].grad = torch.ones(2, 2)
        weights["spread"].grad = torch.ones(()).expand(2, 2)
        weights["gapped"].grad = torch.ones(2, 4)[:, :2]

    monkeypatch.setattr(_verify, "library", Library)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: type("", (), {"cuda_stream": 0}))
    with (
        _verify.verifying_updates(None, inventory.optimizers, inventory.names),
        _updates.capturable(inventory.optimizers),
    ):
        inventory.optimizers.by_name["optimizer"].step(closure)
    assert cuts == [{f"{name}.grad": weights[name].grad.data_ptr() for name in names[:2]}]
    assert not _updates.listeners
