"""A step that is only a decorated function: its state is found, and it leaves its gradients.

The cases run on a GPU and on the simulated one. Each needs the fixture `adapter`.
"""

import functools
import gc
import types

import pytest
import torch
from loop_cases import DEVICE, Loop, agree
from torch import nn


def fresh(loop, x):
    loop.optimizer.zero_grad()
    loss = loop.backward(x)
    nn.utils.clip_grad_norm_(loop.model.parameters(), 0.5)
    loop.optimizer.step()
    return loss


def reading(loop, x):
    """It stops for an answer before it clears the gradients."""
    return fresh(loop, x * 2 if x[0, 0] > 0 else x)


def whole_step(loop, body):
    def train(x):
        return body(loop, x)

    return loop.wrap(train)


@pytest.mark.parametrize("body", [fresh, reading])
@pytest.mark.parametrize("make", [torch.optim.AdamW, torch.optim.Adafactor])
@pytest.mark.filterwarnings("ignore:.*between two graphs")
def test_gradients_can_be_read_after_a_whole_step(adapter, body, make):
    def script(loop):
        step, evaluate = whole_step(loop, body), loop.wrap(loop.evaluate)
        for x in loop.batches[:3]:
            loop.note(step(x))
        # Each of these uses or frees the scratch, and the gradients must outlast that.
        loop.note(evaluate(loop.batches[0]))
        loop.note(step(loop.batches[3]), step(loop.batches[4][:5]))
        for one in loop.steps:
            one.release_scratch()
        loop.note()
        step(loop.batches[5])
        for one in loop.steps:
            one.close()
        loop.note()

    agree(adapter, script, is_exact=False, make=make, has_unused=True)


def test_clearing_some_gradients_leaves_their_neighbours(adapter):
    def script(loop):
        backward, parameters = loop.wrap(loop.backward), list(loop.model.parameters())
        for x, cleared in zip(loop.batches, [[], [0, 1], [1, 3], [2], []], strict=False):
            for number in cleared:
                parameters[number].grad = None
            loop.note(backward(x))

    agree(adapter, script)


def test_gradients_that_are_kept_changed_or_added_to_are_as_they_would_be(adapter):
    def script(loop):
        step, backward = whole_step(loop, fresh), loop.wrap(loop.backward)
        weight, kept = loop.model[0].weight, []
        for x in loop.batches[:3]:
            step(x)
            kept.append(weight.grad)
        loop.optimizer.zero_grad()
        loop.note(step(loop.batches[3]), kept)
        # Only C++ holds this one.
        shadow = torch.zeros_like(weight, requires_grad=True)
        shadow.grad = weight.grad
        loop.note(step(loop.batches[0]), shadow.grad.clone())
        weight.grad.mul_(3)
        loop.note(backward(loop.batches[4]))
        step(loop.batches[5])
        loop.note(loop.backward(loop.batches[6]))
        loop.note(step(loop.batches[7]))

    agree(adapter, script, is_exact=False)


def test_a_steady_loop_neither_copies_its_gradients_nor_keeps_a_second_set(adapter):
    loop = Loop(adapter)
    step, weight, places = whole_step(loop, fresh), loop.model[0].weight, set()
    for x in loop.batches[:3]:
        step(x)
        places.add((id(weight.grad), weight.grad.data_ptr()))
    ((_, address),) = places
    # The scratch follows the state's part of an arena, where a second set would be.
    assert address >> 39 == (weight.data_ptr() >> 39) + 1
    view = weight.grad.detach()
    step(loop.batches[3])
    with pytest.raises(RuntimeError, match=r"an earlier gradient of model\.0\.weight"):
        view + 1


def test_the_state_and_the_name_come_from_the_function(adapter):
    gc.collect()

    @adapter.torch.step
    def train(x):
        scaler.scale(loss_of(x)).backward()
        scaler.step(optimizers[0])
        scaler.update()
        optimizers[0].zero_grad()

    @adapter.torch.step(on_miss="error")
    @torch.no_grad()
    def evaluate(x):
        return loss_of(x)

    def loss_of(x):
        return sum(parts.model(row).sum() for row in x)

    parts = types.SimpleNamespace(
        model=nn.Linear(2, 1, bias=False).to(DEVICE), unused=nn.Linear(1, 1)
    )
    optimizers, scaler = [torch.optim.SGD(parts.model.parameters(), 0.5)], torch.GradScaler(DEVICE)
    before, x = parts.model.weight.detach().clone(), torch.eye(2, device=DEVICE)
    train(x)
    torch.testing.assert_close(parts.model.weight, before - 0.5)
    assert {"model.weight", "optimizers.0.0.lr", "scaler.scale"} <= train.tensors().keys()
    with pytest.raises(adapter.MissError, match="no bundle of 'evaluate'"):
        evaluate(x)


def test_the_state_of_a_method_a_partial_and_a_module_is_found(adapter):
    def script(loop):
        wrap = adapter.torch.step if loop.adapter else lambda function: function
        steps = map(wrap, (loop.whole, functools.partial(Loop.evaluate, loop), loop.model))
        whole, evaluate, model = steps
        with torch.no_grad():
            loop.note(model(loop.batches[0]))
        loop.note(whole(loop.batches[1]), evaluate(loop.batches[2]))

    agree(adapter, script, is_exact=False)


def test_a_state_that_isnt_found_is_asked_for(adapter):
    held = {"count": 1, "model": nn.Linear(1, 1).to(DEVICE), "other": nn.Linear(1, 1).to(DEVICE)}
    x, named = torch.ones(1, device=DEVICE), held["other"]
    with pytest.raises(adapter.UsageError, match=r"names no module.*state=\{"):
        adapter.torch.step(lambda x: held["model"](x).detach())(x)
    with pytest.raises(adapter.UsageError, match=r"model\.weight; add its module to `state`"):
        adapter.torch.step(lambda x: named(held["model"](x)).detach())(x)


def test_a_check_may_refuse_a_recording_and_a_hit_doesnt_call_it(adapter):
    gc.collect()
    model, seen = nn.Linear(2, 1).to(DEVICE).requires_grad_(False), []

    def check(x):
        seen.append(len(x))
        if len(x) == 3:
            raise ValueError("not three")

    def call(rows, **options):
        adapter.torch.step(model, name="checked", check=check, **options)(
            torch.randn(rows, 2).to(DEVICE)
        )

    call(2)
    call(2, on_miss="error")
    assert seen == [2]
    with pytest.raises(ValueError, match="not three"):
        call(3)
    with pytest.raises(adapter.MissError):
        call(3, on_miss="error")
    with pytest.raises(ValueError, match="not three"), pytest.warns(UserWarning, match="no bundle"):
        call(3, on_miss="eager")


def test_a_batch_whose_rows_are_all_alike_can_be_recorded(adapter):
    gc.collect()
    model = nn.Embedding(4, 2).to(DEVICE).requires_grad_(False)
    ids = torch.arange(4, device=DEVICE).repeat(3, 1)
    assert torch.equal(adapter.torch.step(model)(ids), model(ids))
