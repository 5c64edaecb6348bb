"""The adapter's part in verification, with CPU tensors standing in for the GPU's."""

import copy
import functools
import importlib
import os
import random
import sys
import types

import pytest
import torch
from torch.optim import SGD, Adam, AdamW
from torch.optim.optimizer import register_optimizer_step_pre_hook

os.environ["MEGAAOT_ON_MISS"] = "error"
sys.path.insert(0, os.path.abspath("python"))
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


def check(inventory, scheduled=()):
    optimizers = inventory.optimizers
    optimizer, rates = optimizers.by_name["optimizer"], optimizers.live_rates(scheduled, ())
    _update_check.check_stock(
        "optimizer", optimizer, rates, bool(optimizers.scalers), inventory.names
    )


def differs():
    return pytest.raises(_update_check.CannotCaptureError, match="update differs from its own")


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


@pytest.mark.parametrize("make", OPTIMIZERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_they_pass_with_every_setting_on_the_gpu(make, dtype):
    inventory = adopted(make, dtype, steps=1)
    check(inventory, [rate.name for rate in inventory.optimizers.rates])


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
def test_an_update_that_differs_from_the_users_is_found(monkeypatch, dtype, setting, factor):
    inventory, own = adopted(OPTIMIZERS[0], dtype), _updates.adam

    def wrong(*lists, **settings):
        own(*lists, **settings | {setting: settings[setting] * factor})

    monkeypatch.setattr(_updates, "adam", wrong)
    with differs():
        check(inventory)


def test_so_is_one_that_does_not_skip_an_overflow(monkeypatch):
    monkeypatch.setattr(_updates, "_skip_of", lambda settings: None)
    check(adopted(AdamW))
    with differs():
        check(adopted(AdamW, scales=True))


def test_so_is_an_optimizer_whose_arithmetic_the_user_has_replaced(monkeypatch):
    def signs(params, grads, *_, lr, **__):
        torch._foreach_add_(params, [grad.sign() for grad in grads], alpha=-lr)

    monkeypatch.setattr(sys.modules["torch.optim.sgd"], "sgd", signs)
    with differs():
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
    optimizer = inventory.optimizers.by_name["optimizer"]
    with _updates.capturable(
        [optimizer], [], {}, functools.partial(_verify.cut, None, inventory.names)
    ):
        optimizer.step(closure)
    assert cuts == [{f"{name}.grad": weights[name].grad.data_ptr() for name in names[:2]}]
    assert not _updates._listeners


GENERATOR, ADDRESSES = random.Random(0), []


def counting_in_a_class(optimizer, parameter):
    type(optimizer).count += 1


def counting_in_an_object(optimizer, parameter):
    optimizer.shared.seen.append(parameter)


def drawing(optimizer, parameter):
    parameter.mul_(random.random())


def drawing_from_its_own(optimizer, parameter):
    parameter.mul_(GENERATOR.random())


def launching(optimizer, parameter):
    ADDRESSES.append(parameter.data_ptr())


def calling_an_operator(optimizer, parameter):
    torch.ops.aten.neg_(parameter)


def copying_the_weights(optimizer, parameter):
    optimizer.state[parameter].setdefault("first", parameter.clone())


@pytest.mark.parametrize(
    ("update", "reason"),
    [
        (counting_in_a_class, "it changes objects beside its own"),
        (counting_in_an_object, "it changes objects beside its own"),
        (drawing, "it draws random numbers on the host"),
        (drawing_from_its_own, "it may use a Random, which has a state of its own"),
        (launching, "it calls data_ptr, whose work PyTorch can't see"),
        (calling_an_operator, "it launches kernels of its own"),
        (copying_the_weights, "its first step makes first, which isn't simply a constant"),
    ],
)
def test_a_dry_run_gives_its_reason_and_leaves_no_trace(update, reason):
    class Own(torch.optim.Optimizer):
        count = 0

        @torch.no_grad()
        def step(self):
            update(self, self.param_groups[0]["params"][0])

    weight = torch.ones(2, requires_grad=True)
    optimizer = Own([weight], {})
    optimizer.shared = types.SimpleNamespace(seen=[])
    before = random.getstate(), GENERATOR.getstate()
    assert _state.take_inventory({"optimizer": optimizer}).optimizers.plain == {"optimizer": reason}
    assert before == (random.getstate(), GENERATOR.getstate()) and weight.tolist() == [1, 1]
    assert not (Own.count or optimizer.shared.seen or optimizer.state or ADDRESSES)
