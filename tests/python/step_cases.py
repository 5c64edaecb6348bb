"""What a step refuses, and what it leaves as it was, on a GPU and on the simulated one.

Each case needs the fixture `adapter`. One process runs them all.
"""

import gc
import itertools
import random

import pytest
import torch
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Trainer:
    def __init__(self, adapter, extra=None, **options):
        gc.collect()
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 32), nn.Dropout(0.5), nn.Linear(32, 1)).to(DEVICE)
        optimizer = torch.optim.Adam(model.parameters())

        def function(x):
            optimizer.zero_grad()
            loss = model(x).square().mean()
            loss = extra(loss, x) if extra else loss
            loss.backward()
            optimizer.step()
            return loss.detach()

        self.model, self.optimizer, self.function = model, optimizer, function
        state = {"model": model, "optimizer": optimizer}
        self.step = adapter.torch.step(function, name="small", state=state, **options)
        self.x = torch.randn(16, 8, device=DEVICE)


def same_losses(adapter, script):
    plain, recorded = Trainer(adapter), Trainer(adapter)
    torch.manual_seed(5)
    expected = script(plain, plain.function)
    torch.manual_seed(5)
    # The recorded Adam rounds as PyTorch's kernels for CUDA do, and those for the CPU don't.
    gap = 0 if DEVICE == "cuda" else 1e-5
    torch.testing.assert_close(script(recorded, recorded.step), expected, rtol=gap, atol=0)


def test_a_baked_value_that_changes_selects_another_key(adapter):
    def script(trainer, step):
        losses = []
        for eps, training in [(1e-2, True), (1e-1, True), (1e-1, False), (1e-2, True)]:
            trainer.optimizer.param_groups[0]["eps"] = eps
            trainer.model.train(training)
            losses += [step(trainer.x) for _ in range(2)]
        return losses

    same_losses(adapter, script)


def test_the_assembler_that_inductor_chooses_for_itself_changes_no_key(adapter, monkeypatch):
    model, keys = nn.Linear(4, 1).to(DEVICE).requires_grad_(False), []
    step = adapter.torch.step(model, name="assembled", state={"model": model})
    monkeypatch.delenv("TRITON_PTXAS_PATH", raising=False)
    for path in (f"{torch.__path__[0]}/bin/ptxas", "/opt/ptxas", "/usr/bin/ptxas"):
        step(torch.ones(4, device=DEVICE))
        keys.append(step.key)
        monkeypatch.setenv("TRITON_PTXAS_PATH", path)
    assert keys[0] == keys[1] != keys[2]


@pytest.mark.parametrize(("name", "width"), [("earlier", 4), ("later", 5)])
def test_a_model_that_was_wrapped_earlier_changes_no_key(adapter, name, width):
    def called(name, width, **options):
        model = nn.Linear(width, 1).to(DEVICE).requires_grad_(False)
        step = adapter.torch.step(model, name=name, state={"model": model}, **options)
        step(torch.ones(width, device=DEVICE))
        return step

    gc.collect()
    alone = called("later", 4).key
    earlier = called(name, width)
    assert called("later", 4, on_miss="error").key == alone != earlier.key


def test_replaced_tensors_are_taken_back(adapter):
    def script(trainer, step):
        losses = [step(trainer.x) for _ in range(2)]
        saved = trainer.optimizer.state_dict()
        saved["state"] = {i: {k: v * 2 for k, v in s.items()} for i, s in saved["state"].items()}
        trainer.optimizer.load_state_dict(saved)
        trainer.model[0].weight.data = trainer.model[0].weight.data * 3
        with (
            torch.cuda.stream(torch.cuda.Stream()) if step is trainer.step else torch.enable_grad()
        ):
            torch.cuda.synchronize()
            losses += [step(trainer.x) for _ in range(2)]
            torch.cuda.synchronize()
        return losses

    same_losses(adapter, script)


def test_an_input_whose_values_are_not_at_its_address_is_copied_or_refused(adapter):
    def script(trainer, step):
        zeros = torch._efficientzerotensor(32, 8, device=DEVICE)[16:]
        return [step(x) for x in (trainer.x, torch._neg_view(trainer.x), zeros)]

    same_losses(adapter, script)
    trainer = Trainer(adapter)
    trainer.step(trainer.x)
    trainer.x.untyped_storage().resize_(0)
    with pytest.raises(adapter.UsageError, match=r"x is f32.*memory was freed"):
        trainer.step(trainer.x)


def test_a_value_may_change_wherever_that_is_allowed(adapter):
    trainer, keys = Trainer(adapter), set()
    for index in range(5):
        trainer.optimizer.param_groups[0]["tag"] = f"epoch {index}"
        trainer.step.allow_changes()
        trainer.step(trainer.x)
        keys.add(trainer.step.key)
    assert len(keys - {None}) == 5


def test_a_value_that_keeps_changing_is_named(adapter):
    trainer = Trainer(adapter)
    with pytest.raises(adapter.UsageError, match=r"optimizer\.0\.tag keeps changing"):
        for index in range(9):
            trainer.optimizer.param_groups[0]["tag"] = 1e-3 * (index + 1)
            trainer.step(trainer.x)


def test_a_miss_names_what_changed(adapter):
    trainer = Trainer(adapter)
    trainer.step(trainer.x)
    del trainer
    trainer = Trainer(adapter, on_miss="error")
    trainer.step(trainer.x)
    trainer.model[1].p = 0.25
    with pytest.raises(adapter.MissError, match=r'model\.1\.p \(wanted "0\.25", found "0\.5"'):
        trainer.step(trainer.x)


def test_a_miss_names_the_object_whose_tensors_differ(adapter):
    def call(width, on_miss):
        model = nn.Linear(4, width).to(DEVICE).requires_grad_(False)
        step = adapter.torch.step(model, name="widened", state={"net": model}, on_miss=on_miss)
        step(torch.ones(4, device=DEVICE))

    call(1, "record")
    with pytest.raises(adapter.MissError, match=r'state:net \(wanted "2 tensors, 10 elements"'):
        call(2, "error")


def check_refused(adapter, extra, cause, **options):
    trainer = Trainer(adapter, extra, **options)
    before = {name: tensor.clone() for name, tensor in trainer.step.tensors().items()}
    generators = torch.cuda.get_rng_state(), torch.get_rng_state(), random.getstate()
    with pytest.raises(adapter.UsageError, match=cause):
        trainer.step(trainer.x)
    assert all(torch.equal(tensor, before[name]) for name, tensor in trainer.step.tensors().items())
    assert torch.equal(torch.cuda.get_rng_state(), generators[0])
    assert torch.equal(torch.get_rng_state(), generators[1])
    assert random.getstate() == generators[2]


def waits(loss, x):
    return loss * loss.item()


def draws(loss, x):
    return loss * random.random()


def draws_in_pytorch(loss, x):
    return loss * torch.rand(())


def changes_its_input(loss, x):
    return loss + x.clone().sum() + x.data.mul_(2).sum()


def counting():
    calls = [0]

    def extra(loss, x):
        calls[0] += 1
        return loss

    return extra


def hidden_counter():
    take = (count for count in range(1, 1000)).__next__
    return lambda loss, x: loss * take()


def hidden_tensor():
    give = itertools.repeat(torch.full((), 2.0, device=DEVICE)).__next__
    return lambda loss, x: loss * give()


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: waits, r"step_cases.py:\d+: `return loss \* loss.item\(\)` can't be captured"),
        (counting, r"changes step_cases\..*extra.calls at every call"),
        (lambda: draws, r"step_cases.py:\d+: .* a generator of random numbers"),
        (lambda: draws_in_pytorch, "draws from PyTorch's CPU generator"),
        (lambda: changes_its_input, "the step changes x"),
        (hidden_counter, r"step_cases.py:\d+: .* \(generator\), an iterator"),
        (hidden_tensor, r"step_cases.py:\d+: .* \(repeat\), an iterator"),
    ],
)
def test_what_a_graph_would_get_wrong_is_refused_and_changes_nothing(adapter, make, cause):
    check_refused(adapter, make(), cause)


@pytest.mark.parametrize(
    ("make", "name", "cause"),
    [
        (hidden_counter, "builtins.generator", "the recording doesn't do what the plain step does"),
        (hidden_tensor, "itertools.repeat", "may use memory outside the arena"),
    ],
)
def test_verification_refuses_what_was_wrongly_vouched_for(adapter, make, name, cause):
    check_refused(adapter, make(), cause, vouch=[name])


def test_a_launch_advances_the_versions_of_what_it_writes(adapter):
    trainer = Trainer(adapter)
    trainer.model[2].requires_grad_(False)
    trainer.step(trainer.x)
    trained, frozen = trainer.model[0].weight, trainer.model[2].weight
    before = trained._version, frozen._version
    trainer.step(trainer.x)
    assert trained._version > before[0] and frozen._version == before[1]


def test_a_question_about_the_class_of_a_rate_is_refused(adapter):
    def extra(loss, x):
        return loss * (2 if isinstance(trainer.optimizer.param_groups[0]["lr"], float) else 1)

    trainer = Trainer(adapter, extra)
    with pytest.raises(adapter.UsageError, match=r"asks for the class of optimizer\.0\.lr"):
        trainer.step(trainer.x)


def test_one_tensor_under_two_names_is_refused_if_the_step_could_tell(adapter):
    gc.collect()
    model, x = nn.Linear(2, 2).to(DEVICE).requires_grad_(False), torch.ones(2, device=DEVICE)
    blind, telling = (
        adapter.torch.step(function, name=name, state={"model": model})
        for name, function in [
            ("blind", lambda a, b: model(a) - b),
            ("telling", lambda a, b: model(a) - (0 if a is b else b)),
        ]
    )
    torch.testing.assert_close(blind(x, x), model(x) - x)
    torch.testing.assert_close(telling(x, x.clone()), model(x) - x)
    for _ in range(2):
        with pytest.raises(adapter.UsageError, match="a and b are one tensor"):
            telling(x, x)


def test_a_miss_names_an_allocator_that_cannot_record(adapter, monkeypatch):
    monkeypatch.setattr("torch.version.cuda", torch.version.cuda or "13.0")
    monkeypatch.setattr("torch.cuda.get_allocator_backend", lambda: "cudaMallocAsync")
    model = nn.Linear(3, 1).to(DEVICE).requires_grad_(False)
    step = adapter.torch.step(model, name="no_pools", state={"model": model})
    with pytest.raises(adapter.MachineError, match=r"cannot record: .* take `backend` out of"):
        step(torch.ones(3, device=DEVICE))


def test_the_state_cannot_be_sent_to_another_process(adapter):
    trainer = Trainer(adapter)
    trainer.step(trainer.x)
    with pytest.raises(adapter.UsageError, match="send a clone"):
        trainer.model[0].weight.untyped_storage()._share_cuda_()


@pytest.mark.skipif(torch.cuda.is_available(), reason="it may take CUPTI from later cases")
def test_a_profile_has_a_range_for_each_launch_and_may_hold_a_recording(adapter):
    counts = []

    def script(trainer, step):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            losses = [step(trainer.x[:13]) for _ in range(2)]
        counts.append([one.name for one in profile.events()].count("megaaot::small.step"))
        return [*losses, step(trainer.x[:13])]

    same_losses(adapter, script)
    assert counts == [0, 2]


def test_the_figure_for_memory_has_the_state_and_the_scratch(adapter):
    def in_arenas():
        gc.collect()
        torch.cuda.empty_cache()
        return adapter.torch.memory_allocated() - torch.cuda.memory_allocated()

    weight, before = torch.ones(1 << 21, device=DEVICE), in_arenas()
    step = adapter.torch.step(lambda x: (weight * x).sum(), name="large", state={"weight": weight})
    step(weight[:1].clone())
    with_scratch = in_arenas()
    step.release_scratch()
    assert with_scratch - in_arenas() >= weight.nbytes
    assert weight.nbytes <= in_arenas() - before < 2 * weight.nbytes
    step.close()
