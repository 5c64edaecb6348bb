"""Updates, checkpoints, gradients and shared states, with CPU tensors standing in for the GPU's."""

import copy
import importlib
import io
import os
import sys

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

os.environ["MEGAAOT_ON_MISS"] = "error"
sys.path.insert(0, os.path.abspath("python"))
megaaot = importlib.import_module("megaaot")
_gradients, _recording, _sharing, _state, _step, _tensors, _updates = (
    importlib.import_module(f"megaaot.torch.{name}")
    for name in (
        "_state.gradients",
        "_state.recording",
        "_state.sharing",
        "_state.inventory",
        "_step.launcher",
        "_tensors",
        "_optim.recording.updates",
    )
)


@pytest.fixture(autouse=True)
def everything_is_on_the_gpu(monkeypatch):
    monkeypatch.setattr(_tensors, "on_gpu", lambda tensor: True)


def adopted(**state):
    inventory = _state.take_inventory(state)
    for member in (member for member in inventory.tensors if member.home):
        member.home[0][member.home[1]] = torch.zeros_like(member.tensor, device="cpu")
    return _state.take_inventory(state)


def capturable(optimizers):
    rates = optimizers.live_rates((), ())
    return _updates.capturable(optimizers.by_name.values(), rates, optimizers.scalers)


class NoWaits(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        assert func.__name__ not in ("item", "__bool__", "__float__"), "it would wait for the GPU"
        return func(*args, **(kwargs or {}))


def train(make, is_adopted, cycles=False, overflows=(), dtype=torch.float32):
    torch.manual_seed(0)
    weights = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in [(5, 3), (), (4,)]]
    optimizer = make(weights)
    scaler = torch.GradScaler("cpu", growth_interval=2, enabled=bool(overflows))
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 9, cycle_momentum=cycles)
    inventory = adopted(optimizer=optimizer, scaler=scaler) if is_adopted else None
    for index in range(8):
        # The last has a gradient only now and then, so its count falls behind.
        loss = sum(weight.abs().pow(3).sum() for weight in weights[: 2 + index % 2])
        scaler.scale(loss * (torch.inf if index in overflows else 1)).backward()
        if is_adopted:
            for rate in inventory.optimizers.rates:
                rate.send()
            with capturable(inventory.optimizers), NoWaits():
                scaler.step(optimizer)
                scaler.update()
        else:
            scaler.step(optimizer)
            scaler.update()
        optimizer.zero_grad()
        scheduler.step()
    saved = optimizer.state_dict()
    return {"weights": weights, "state": saved["state"], "scale": scaler.get_scale()}, saved


OPTIMIZERS = [
    torch.optim.AdamW,
    lambda p: torch.optim.AdamW(p, amsgrad=True, foreach=True, maximize=True),
    lambda p: torch.optim.Adam(p, weight_decay=0.1, foreach=False),
    lambda p: torch.optim.SGD(p, momentum=0.9, weight_decay=0.1),
    lambda p: torch.optim.SGD(p, momentum=0.9, nesterov=True, foreach=True, maximize=True),
]
FUSED = [
    lambda p: torch.optim.AdamW(p, fused=True),
    lambda p: torch.optim.SGD(p, momentum=0.9, fused=True),
]


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("overflows", [(), (0, 3, 4)])
@pytest.mark.parametrize(
    ("make", "cycles"),
    [*((make, cycles) for make in OPTIMIZERS for cycles in (False, True)), (FUSED[0], True)],
)
def test_the_capturable_updates_train_as_the_stock_ones(make, cycles, overflows):
    (plain, plain_saved), (ours, saved) = (train(make, a, cycles, overflows) for a in (False, True))
    torch.testing.assert_close(ours, plain, rtol=2e-6, atol=1e-6)
    assert saved["param_groups"] == plain_saved["param_groups"]


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(torch.float64, 1e-12), (torch.complex64, 1e-5), (torch.bfloat16, 0.02)],
)
def test_they_do_so_in_other_types_and_in_batches(dtype, tolerance, monkeypatch):
    monkeypatch.setattr(_updates, "_BATCH_BYTES", 8)
    plain, ours = (train(torch.optim.AdamW, a, True, dtype=dtype)[0] for a in (False, True))
    torch.testing.assert_close(ours, plain, rtol=tolerance, atol=tolerance)


def test_what_only_the_host_would_remember_is_refused():
    model, scaler = nn.Linear(1, 1), torch.GradScaler("cpu")
    optimizer = torch.optim.Adam(model.parameters(), lr=0.5)
    inventory = adopted(model=model, optimizer=optimizer, scaler=scaler)
    model(torch.ones(1)).backward()
    with (
        pytest.raises(megaaot.UsageError, match=r"the step assigns optimizer\.0\.lr"),
        capturable(inventory.optimizers),
    ):
        optimizer.param_groups[0]["lr"] = optimizer.param_groups[0]["lr"] / 2
    with (
        pytest.raises(megaaot.UsageError, match="unscale_, step and update all in one step"),
        capturable(inventory.optimizers),
    ):
        scaler.step(optimizer)
    assert optimizer.param_groups[0]["lr"] == 0.5
    scaler.step(optimizer)


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize("make", OPTIMIZERS + FUSED)
def test_a_checkpoint_is_that_of_the_plain_optimizer(make, steps):
    files = []
    for is_adopted in (False, True):
        used, unused = (torch.ones(100, requires_grad=True) for _ in range(2))
        optimizer = make([used, unused])
        if is_adopted:
            adopted(optimizer=optimizer)
        for _ in range(steps):
            used.sum().backward()
            optimizer.step()
        torch.save(optimizer.state_dict(), file := io.BytesIO())
        files.append(file.getvalue())
    plain, ours = (torch.load(io.BytesIO(file)) for file in files)
    assert len(files[1]) <= len(files[0])
    assert ours["param_groups"] == plain["param_groups"]
    torch.testing.assert_close(ours["state"], plain["state"], rtol=0, atol=0)


@pytest.mark.parametrize(
    "options", [{}, {"foreach": True}, {"fused": True}, {"fused": True, "maximize": True}], ids=str
)
def test_a_momentum_of_zeros_is_saved_and_resumed(options):
    """The first of LoRA's two factors gets a gradient of zeros at the first step."""

    def step(optimizer):
        first, second = optimizer.param_groups[0]["params"]
        (first @ second).backward()
        optimizer.step()

    def make():
        weights = [torch.full((3,), start, requires_grad=True) for start in (1.0, 0.0)]
        return torch.optim.SGD(weights, 0.1, momentum=0.9, **options)

    plain, ours, resumed = make(), make(), make()
    adopted(optimizer=ours)
    step(plain)
    step(ours)
    torch.testing.assert_close(ours.state_dict()["state"], plain.state_dict()["state"])
    resumed.load_state_dict(ours.state_dict())
    step(resumed)


@pytest.mark.parametrize(
    ("body", "needs", "takes", "leaves", "clears"),
    [
        ("forward", None, "", "", ""),
        ("backward", None, "a", "a", ""),
        ("zero backward", None, "", "a", "b"),
        ("zero backward step", None, "", "", "b"),
        ("backward step zero", "", "", "", "b"),
        ("backward step", "", "", "a", ""),
        ("step zero", "ab", "ab", "", "ab"),
        ("step", "ab", "ab", "ab", ""),
        ("step zero backward", "", "", "a", "b"),
        ("wipe backward step", "", "", "a", ""),
        ("by_hand", "ab", "ab", "", "ab"),
        ("norm", "ab", "ab", "ab", ""),
        ("zero assign step", None, "", "", "b"),
        ("halve", "ab", "ab", "ab", ""),
    ],
)
def test_what_a_step_does_with_gradients_is_found_out(body, needs, takes, leaves, clears):
    parameters = {name: torch.ones(3, requires_grad=True) for name in "ab"}
    optimizer = torch.optim.SGD(parameters.values())

    def by_hand():
        for parameter in parameters.values():
            parameter.data.sub_(parameter.grad)
            parameter.grad = None

    parts = {
        "forward": lambda: parameters["a"].sum(),
        "backward": lambda: parameters["a"].sum().backward(),
        "zero": optimizer.zero_grad,
        "wipe": lambda: optimizer.zero_grad(set_to_none=False),
        "step": optimizer.step,
        "by_hand": by_hand,
        "assign": lambda: setattr(parameters["a"], "grad", torch.ones(3)),
        "halve": lambda: [setattr(p, "grad", p.grad / 2) for p in parameters.values()],
        "norm": lambda: [p.grad.norm() for p in parameters.values() if p.grad is not None],
    }

    def run(given):
        _recording.give(parameters, {name: stand_ins[name] for name in given})
        for part in body.split():
            parts[part]()

    stand_ins = _recording.stand_ins(parameters)
    _recording.give(parameters, stand_ins)
    with _recording.probing(parameters) as probe:
        for part in body.split():
            parts[part]()
    assert "grad" not in vars(torch.Tensor)
    found = probe.needs(parameters)
    run(probe.takes(found))
    applied = frozenset("ab" if "step" in body else "")
    use = probe.use(found, {n: parameters[n] for n in _gradients.held(parameters)}, applied)
    lends = "a" if body in ("zero backward step", "zero assign step") else ""
    expected = [
        None if names is None else frozenset(names)
        for names in (needs, takes, leaves, clears, lends)
    ]
    assert use == _gradients.Use(*expected)
    assert _step.StepNote.from_json(_step.StepNote(use=use).to_json()).use == use


def test_gradients_are_brought_into_the_arena_and_shown_from_there(monkeypatch):
    forbidden = []
    monkeypatch.setattr(_gradients.aliases, "forbid", lambda _, what: forbidden.append(what))
    parameters = {name: torch.ones(2, requires_grad=True) for name in "abc"}
    arena = {name: torch.full((2,), 9.0) for name in "abc"}
    use = _gradients.Use(None, frozenset("ab"), frozenset("ab"), frozenset("c"))

    def zero(addresses):
        for place in (one for one in arena.values() if one.data_ptr() in addresses):
            place.zero_()

    keeper = _gradients.Keeper(use, parameters, {}, arena.get, zero, False, False)
    parameters["b"].grad, parameters["c"].grad = torch.ones(2), torch.ones(2)
    for expected in ([0, 1], [0, 2], [0, 4]):
        keeper.before()
        keeper.after()
        assert [arena[name][0] for name in "ab"] == expected
        assert [parameters[n].grad.data_ptr() for n in "ab"] == [arena[n].data_ptr() for n in "ab"]
        assert parameters["c"].grad is None
        parameters["b"].grad.data = parameters["b"].grad * 2

    for keep, is_forbidden in [(None, False), (lambda g: g, True), (torch.Tensor.detach, True)]:
        keeper.before()
        forbidden.clear()
        arena["a"].fill_(3)
        kept = keep(parameters["a"].grad) if is_forbidden else None
        direct, parameters["a"].grad = kept is parameters["a"].grad, None
        keeper.before()
        assert bool(forbidden) == is_forbidden
        assert not direct or kept.tolist() == [3, 3]
        assert arena["a"].tolist() == [0, 0]


@pytest.mark.parametrize(
    ("between", "is_steady", "is_forbidden"),
    [
        ("p.grad.mul_(2)", True, False),
        ("p.grad = None", False, False),
        ("p.grad = torch.ones(2)", False, False),
        ("p.grad.data = torch.ones(2)", False, True),
        ("kept = p.grad", False, True),
        ("kept = p.grad[:1]", False, True),
        ("kept = p.grad.detach(); p.grad.data = torch.ones(2)", False, True),
        ("kept = torch.ones(2, requires_grad=True); kept.grad = p.grad", False, True),
    ],
)
def test_a_remade_gradient_stays_in_place_only_if_the_trainer_has_left_it_alone(
    monkeypatch, between, is_steady, is_forbidden
):
    forbidden = []
    monkeypatch.setattr(_gradients.aliases, "forbid", lambda _, what: forbidden.append(what))
    parameters = {name: torch.ones(2, requires_grad=True) for name in "ab"}
    arena = {name: torch.zeros(2) for name in "ab"}
    use = _gradients.Use(leaves=frozenset("ab"))
    keeper = _gradients.Keeper(use, parameters, {}, arena.get, None, True, False)

    def launch():
        """Returns whether the gradients stayed in `.grad` meanwhile."""
        keeper.before()
        have_stayed = parameters["a"].grad is not None
        keeper.after()
        assert all(parameters[n].grad.data_ptr() == arena[n].data_ptr() for n in "ab")
        return have_stayed

    assert [launch(), launch()] == [False, True]
    scope = {"p": parameters["b"], "torch": torch}
    exec(between, scope)
    assert [launch(), launch()] == [is_steady, True]
    assert bool(forbidden) == is_forbidden


def test_a_distributed_checkpoint_is_given_the_state_that_was_made_ahead():
    model = nn.Linear(1, 1)
    optimizer = torch.optim.Adam(model.parameters())
    adopted(model=model, optimizer=optimizer)
    assert optimizer.state_dict()["state"] == {}
    assert list(get_optimizer_state_dict(model, optimizer)["state"]) == ["weight", "bias"]


def test_steps_with_anything_in_common_have_one_state():
    model, stranger = nn.Linear(1, 1), nn.Linear(1, 1)
    optimizer, average = torch.optim.SGD(model.parameters()), copy.deepcopy(model)
    evaluate = _sharing.Share("evaluate", {"model": average})
    apart = _sharing.Share("apart", {"model": stranger})
    update = _sharing.Share("update", {"optimizer": optimizer})
    train = _sharing.Share("train", {"model": model, "copies": [average], "scaler": None})
    union = {"copies.0": average, "model": model, "optimizer": optimizer}
    assert evaluate.union() == update.union() == train.union() == union
    assert apart.union() == {"model": stranger}
    train.leave()
    assert evaluate.union() == union
