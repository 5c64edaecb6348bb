"""Training loops as people write them do the same with their steps recorded as without.

The cases run on a GPU and on the simulated one. Each needs the fixture `adapter`.
"""

import copy
import functools
import gc
import io

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW, lr_scheduler, swa_utils

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Loop:
    """With no adapter, its steps are the plain functions."""

    def __init__(self, adapter, make=AdamW, has_unused=False, **options):
        gc.collect()
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(8, 32), nn.Dropout(0.25), nn.GELU(), nn.Linear(32, 1))
        if has_unused:
            self.model.unused = nn.Parameter(torch.ones(5))
        self.optimizer = make(self.model.to(DEVICE).parameters(), lr=0.01)
        self.state = {"model": self.model, "optimizer": self.optimizer}
        self.batches = torch.randn(8, 16, 8).to(DEVICE)
        self.adapter, self.options = adapter, options
        self.steps, self.seen = [], []

    def wrap(self, function, state=None):
        if self.adapter is None:
            return function
        options = {
            "name": function.__name__.strip("<>"),
            "state": state or self.state,
        } | self.options
        self.steps.append(self.adapter.torch.step(function, **options))
        return self.steps[-1]

    def backward(self, x):
        loss = (self.model(x) - x[:, :1]).square().mean()
        loss.backward()
        return loss.detach()

    def update(self):
        norm = nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return norm

    def whole(self, x):
        return self.backward(x), self.update()

    def evaluate(self, x):
        return self.model(x).detach()

    def note(self, *values):
        gradients = [p.grad is not None and p.grad.clone() for p in self.model.parameters()]
        self.seen.append((values, gradients))

    def outcome(self):
        saved = {name: part.state_dict() for name, part in self.state.items() if name != "count"}
        saved["optimizer"] = saved["optimizer"]["state"]
        order = [
            list(state).index("step") for state in saved["optimizer"].values() if "step" in state
        ]
        return copy.deepcopy((self.seen, saved, order))


def agree(adapter, script, is_exact=True, **options):
    outcomes = []
    for wrapper in (None, adapter):
        loop = Loop(wrapper, **options)
        script(loop)
        outcomes.append(loop.outcome())
    # The recorded updates round as PyTorch's kernels for CUDA do, and those for the CPU don't.
    is_exact = is_exact and DEVICE == "cuda"
    tolerances = {"rtol": 0, "atol": 0} if is_exact else {"rtol": 1e-4, "atol": 2e-6}
    torch.testing.assert_close(outcomes[1], outcomes[0], **tolerances)
    return loop


MOMENTUM = functools.partial(SGD, momentum=0.9, weight_decay=0.01)
OPTIMIZERS = {
    f"{name}-{way}": functools.partial(make, **options)
    for name, make in [("adamw", AdamW), ("adam", Adam), ("sgd", MOMENTUM)]
    for way, options in [
        ("default", {}),
        ("foreach", {"foreach": True}),
        ("fused", {"fused": True}),
    ]
} | {
    "adamw-capturable": functools.partial(AdamW, capturable=True),
    "adam-single": functools.partial(Adam, foreach=False, amsgrad=True, weight_decay=0.1),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_rate_that_is_assigned_needs_one_recording(adapter, name):
    if name == "adamw-capturable" and DEVICE != "cuda":
        pytest.skip("PyTorch's capturable update needs a GPU")
    keys = set()

    def script(loop):
        step = loop.wrap(loop.whole)
        for index, x in enumerate(loop.batches):
            loop.optimizer.param_groups[0]["lr"] = 0.003 * index
            loop.note(step(x))
            keys.update(one.key for one in loop.steps)

    agree(adapter, script, name != "adam-single", make=OPTIMIZERS[name])
    assert len(keys) == 1


@pytest.mark.filterwarnings("error:Detected call of")
@pytest.mark.parametrize("name", ["adamw-default", "adam-fused", "sgd-default", "sgd-fused"])
def test_a_scheduler_can_cycle_the_momentum_too(adapter, name):
    def script(loop):
        scheduler = lr_scheduler.OneCycleLR(loop.optimizer, 0.02, total_steps=9)
        step = loop.wrap(loop.whole)
        for x in loop.batches:
            loop.note(step(x))
            scheduler.step()

    agree(adapter, script, name != "adam-fused", make=OPTIMIZERS[name])


@pytest.mark.parametrize("name", ["adamw-default", "adamw-fused", "sgd-default", "sgd-fused"])
def test_a_scaler_skips_the_steps_that_overflow(adapter, name):
    def script(loop):
        scaler = loop.state["scaler"] = torch.GradScaler(DEVICE, growth_interval=2)

        def scaled(x):
            loss = loop.model(x).square().mean()
            scaler.scale(loss).backward()

        def update():
            scaler.step(loop.optimizer)
            scaler.update()
            loop.optimizer.zero_grad()

        steps = loop.wrap(scaled), loop.wrap(update)
        # PyTorch's fused SGD starts from uninitialised memory if its first step overflows.
        overflows = (3, 4) if name == "sgd-fused" else (0, 3, 4)
        for index, x in enumerate(loop.batches):
            steps[0](x)
            if index in overflows:
                loop.model[0].bias.grad[0] = torch.inf
            steps[1]()
            loop.note(scaler.get_scale())

    seen = agree(adapter, script, make=OPTIMIZERS[name]).seen
    assert seen[4][0][0] == seen[2][0][0] / 4


def accumulate_and_update(loop):
    accumulate, update = loop.wrap(loop.backward), loop.wrap(loop.update)
    evaluate = loop.wrap(loop.evaluate, {"net": loop.model})
    for count in (1, 3, 2):
        for x in loop.batches[:count]:
            loop.note(accumulate(x), evaluate(x), loop.evaluate(x))
        loop.note(update())


def update_in_the_last(loop):
    accumulate, last = loop.wrap(loop.backward), loop.wrap(loop.whole)
    for count in (2, 0, 1):
        for x in loop.batches[:count]:
            accumulate(x)
        loop.note(last(loop.batches[-1]))


def zero_between_steps(loop):
    def unzeroed(x):
        loss = loop.backward(x)
        loop.optimizer.step()
        return loss

    step = loop.wrap(unzeroed)
    for index, x in enumerate(loop.batches):
        if index % 3:
            loop.optimizer.zero_grad(set_to_none=index % 2 == 0)
        loop.note(step(x))


def zero_in_place(loop):
    def wiping(x):
        loop.optimizer.zero_grad(set_to_none=False)
        loss = loop.backward(x)
        loop.optimizer.step()
        return loss

    step = loop.wrap(wiping)
    for x in loop.batches[:3]:
        loop.note(step(x))


def mixed_with_plain_code(loop):
    accumulate, update = loop.wrap(loop.backward), loop.wrap(loop.update)
    for x in loop.batches[:2]:
        loop.backward(x)
        loop.note(accumulate(x), loop.backward(x), accumulate(x))
        loop.model[0].bias.grad.data = loop.model[0].bias.grad * 2
        loop.note(update(), accumulate(x), loop.update())


def another_optimizer_outside(loop):
    other = torch.optim.RMSprop(loop.model.parameters())
    accumulate = loop.wrap(loop.backward, {"model": loop.model})
    for x in loop.batches[:3]:
        loop.note(accumulate(x), accumulate(-x))
        other.step()
        other.zero_grad()


@pytest.mark.parametrize("has_unused", [False, True])
@pytest.mark.parametrize(
    "script",
    [
        accumulate_and_update,
        update_in_the_last,
        zero_between_steps,
        zero_in_place,
        mixed_with_plain_code,
        another_optimizer_outside,
    ],
)
def test_gradients_are_what_they_would_be(adapter, script, has_unused):
    agree(adapter, script, has_unused=has_unused)


def test_an_update_can_be_given_the_count(adapter):
    def script(loop):
        def divided(count):
            for parameter in loop.model.parameters():
                parameter.grad /= count
            return loop.update()

        accumulate, update = loop.wrap(loop.backward), loop.wrap(divided)
        for count in (1, 3):
            losses = [accumulate(x) for x in loop.batches[:count]]
            loop.note(losses, update(torch.tensor(count, device=DEVICE)))

    agree(adapter, script)


def test_an_update_with_no_gradients_is_refused(adapter):
    loop = Loop(adapter)
    with pytest.raises(adapter.UsageError, match="reads gradients, and no parameter has one"):
        loop.wrap(loop.update)()


@pytest.mark.parametrize("name", ["adamw-default", "sgd-default"])
def test_a_step_can_be_compiled_with_its_optimizer(adapter, name):
    def script(loop):
        loop.model.eval()
        step = (
            loop.wrap(torch.compile(loop.whole, backend="aot_eager"))
            if loop.adapter
            else loop.whole
        )
        for index, x in enumerate(loop.batches):
            loop.optimizer.param_groups[0]["lr"] = 0.001 * index
            loop.note(step(x))

    agree(adapter, script, False, make=OPTIMIZERS[name])


def test_averages_and_plain_tensors_are_state(adapter):
    def script(loop):
        ema = loop.state["ema"] = copy.deepcopy(loop.model).requires_grad_(False)
        swa = loop.state["swa"] = swa_utils.AveragedModel(loop.model)
        count = loop.state["count"] = torch.zeros((), device=DEVICE)

        def averaging(x):
            loop.whole(x)
            with torch.no_grad():
                torch._foreach_lerp_([*ema.parameters()], [*loop.model.parameters()], 0.25)
            count.add_(1)

        def averaged(x):
            return ema(x), swa(x)

        step, evaluate = loop.wrap(averaging), loop.wrap(averaged, {"ema": ema, "swa": swa})
        for x in loop.batches:
            step(x)
            swa.update_parameters(loop.model)
            with torch.inference_mode():
                loop.note([one.tolist() for one in evaluate(x)], count.item())

    agree(adapter, script)


def saved(loop):
    state = {name: part.state_dict() for name, part in loop.state.items()}
    torch.save(state | {"random": torch.cuda.get_rng_state()}, file := io.BytesIO())
    return file.getvalue()


def restore(loop, file):
    state = torch.load(io.BytesIO(file))
    torch.cuda.set_rng_state(state["random"])
    for name, part in loop.state.items():
        part.load_state_dict(state[name])


@pytest.mark.parametrize("name", ["adamw-default", "adamw-fused", "sgd-default"])
def test_checkpoints_go_both_ways_before_and_after_the_first_step(adapter, name):
    files = {}

    def script(loop):
        step = loop.wrap(loop.whole)
        for one in loop.steps:
            one.prepare(loop.batches[0])
        early = saved(loop)
        for x in loop.batches[:3]:
            step(x)
        files[bool(loop.adapter)] = early, saved(loop)
        for file in files[False]:
            restore(loop, file)
            loop.note([step(x) for x in loop.batches[3:]])

    expected = agree(adapter, script, make=OPTIMIZERS[name], has_unused=True).seen[-1][0][0]
    assert all(
        len(ours) <= len(plain) for ours, plain in zip(files[True], files[False], strict=True)
    )
    for wrapper, file in [(None, files[True][1]), (adapter, files[False][1])]:
        loop = Loop(wrapper, OPTIMIZERS[name], has_unused=True, on_miss="error")
        restore(loop, file)
        step = loop.wrap(loop.whole)
        torch.testing.assert_close([step(x) for x in loop.batches[3:]], expected, rtol=1e-4, atol=0)


def swapping_weights(loop):
    step, evaluate = loop.wrap(loop.whole), loop.wrap(loop.evaluate)
    weight = loop.model[0].weight
    other = torch.zeros_like(weight)
    for x in loop.batches[:2]:
        step(x)
        kept, weight.data = weight.data, other
        loop.note(evaluate(x), kept.clone())
        weight.data = kept


def views_taken_at_the_start(loop):
    views = [*loop.model.state_dict().values(), loop.model[0].weight.data[3].t()]

    def viewing(x):
        loop.whole(x)
        return views[0].sum()

    step = loop.wrap(viewing)
    for x in loop.batches[:2]:
        loop.note(step(x), [view.clone() for view in views])


def keeping_gradients(loop):
    def clamped(x):
        loop.optimizer.zero_grad()
        with torch.no_grad():
            loop.model[0].bias.clamp_(-0.2, 0.2)
        return loop.backward(x)

    for step in (loop.wrap(loop.backward), loop.wrap(clamped)):
        step(loop.batches[0])
        kept = loop.model[0].bias.grad
        loop.optimizer.zero_grad()
        loop.note(step(loop.batches[1]), kept.clone(), loop.update())


def modes_set_inside(loop):
    def validate(x):
        before = loop.evaluate(x)
        loop.model.eval()
        return before, loop.evaluate(x)

    step, evaluate = loop.wrap(loop.whole), loop.wrap(validate)
    for x in loop.batches[:2]:
        loop.note(evaluate(x), loop.model[1].training, step(x))


def freezing_in_turn(loop):
    step, homes = loop.wrap(loop.whole), set()
    for index, x in enumerate(loop.batches[:5]):
        loop.model[0].requires_grad_(index % 2 == 0)
        loop.note(step(x))
        homes.add(loop.model[0].weight.data_ptr())
    assert len(homes) == 1


@pytest.mark.parametrize(
    "script",
    [
        swapping_weights,
        views_taken_at_the_start,
        keeping_gradients,
        modes_set_inside,
        freezing_in_turn,
    ],
)
def test_what_the_trainer_keeps_or_sets_means_the_same(adapter, script):
    agree(adapter, script)


def test_what_cannot_be_kept_right_raises_when_it_is_used(adapter):
    loop = Loop(adapter)
    flat = torch.zeros(64, device=DEVICE)
    loop.model[0].bias.data = flat[:32]
    accumulate = loop.wrap(loop.backward)
    accumulate(loop.batches[0])
    view = loop.model[0].bias.grad.detach()
    loop.optimizer.zero_grad()
    accumulate(loop.batches[1])
    with pytest.raises(RuntimeError, match=r"an earlier gradient of model\.0\.bias"):
        view + 1
    with pytest.raises(RuntimeError, match=r"held model\.0\.bias and more"):
        flat + 1
    with pytest.raises(adapter.UsageError, match=r"leaves model\.0\.bias\.requires_grad changed"):
        loop.wrap(lambda: loop.model.requires_grad_(False) and None)()
    assert loop.model[0].bias.requires_grad


@pytest.mark.parametrize("has_unused", [False, True])
def test_what_is_prepared_trains_nothing_and_then_hits(adapter, has_unused):
    loop = Loop(adapter, has_unused=has_unused)
    before = saved(loop)
    steps = loop.wrap(loop.backward), loop.wrap(loop.update)
    steps[0].prepare((loop.batches[0][:5],) if has_unused else loop.batches[0][:5])
    steps[1].prepare()
    states = (torch.load(io.BytesIO(file)) for file in (before, saved(loop)))
    torch.testing.assert_close(
        *((s["model"], s["optimizer"]["state"], s["random"]) for s in states), rtol=0, atol=0
    )
    assert all(parameter.grad is None for parameter in loop.model.parameters())
    del loop, steps

    def script(loop):
        accumulate, update = loop.wrap(loop.backward), loop.wrap(loop.update)
        loop.note(accumulate(loop.batches[1][:5]), accumulate(loop.batches[2][:5]), update())

    agree(adapter, script, has_unused=has_unused, on_miss="error")


def test_a_miss_can_fall_back_on_the_function(adapter, monkeypatch):
    def script(loop):
        loop.model[1].p = 0.125
        accumulate_and_update(loop)

    with pytest.warns(UserWarning, match="there is no bundle of 'backward'"):
        assert agree(adapter, script, on_miss="eager").steps[0].key is None
    monkeypatch.setenv("MEGAAOT_ON_MISS", "error")
    with pytest.raises(adapter.MissError):
        script(Loop(adapter, on_miss="eager"))
