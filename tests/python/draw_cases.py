"""Steps with other generators, RNN dropout, the caller's autocast, held autograd graphs and
selective checkpoints, on a GPU and on the simulated one.

Each case needs the fixture `adapter`. One process runs them all.
"""

import contextlib
import functools
import gc
import importlib
import itertools
import types
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils import checkpoint

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="PyTorch has no GPU")
_names = (f"draws{number}" for number in itertools.count())


def gpu_generator(seed):
    if DEVICE == "cuda":
        return torch.Generator(DEVICE).manual_seed(seed)
    return importlib.import_module("simulated_gpu.draws").Generator(seed)


def default_generator():
    return torch.cuda.default_generators[0 if DEVICE == "cuda" else None]


def position(generator):
    return generator.initial_seed(), generator.get_offset()


def layers():
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Dropout(0.25), nn.Linear(16, 8))


def through_model(job, x):
    return job.model(x)


class Job:
    """`forward(job, x)` gives the prediction. `step` is `plain` until `wrap` is called."""

    def __init__(self, forward, make_model, seed):
        gc.collect()
        torch.manual_seed(seed)
        self.forward, self.model = forward, make_model().to(DEVICE)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        self.noise, self.other = gpu_generator(seed), gpu_generator(2**63 + seed)
        self.default = default_generator()
        self.x = torch.randn(5, 4, 8, device=DEVICE)
        self.step = self.plain

    def plain(self, x):
        self.optimizer.zero_grad()
        loss = self.forward(self, x).float().square().mean()
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def wrap(self, adapter, name, **options):
        state = {"model": self.model, "optimizer": self.optimizer}
        self.step = adapter.torch.step(self.plain, name=name, state=state, **options)

    def steps(self, count=3):
        return [self.step(self.x) for _ in range(count)]

    def positions(self):
        return [position(one) for one in (default_generator(), self.noise, self.other)]


def check_trains_plainly(adapter, forward, script=Job.steps, make_model=layers, reference=None):
    """The script's results, the weights and the generators are those of a plain run: from a miss,
    and from a hit with another seed. `reference` is the plain run's script, if it has its own."""
    name = next(_names)

    def outcome(seed, on_miss):
        job = Job(forward, make_model, seed)
        if on_miss:
            job.wrap(adapter, name, on_miss=on_miss)
        results = (script if on_miss else reference or script)(job)
        assert not on_miss or job.step.key
        return [results, [one.detach().clone() for one in job.model.parameters()]], job.positions()

    for seed, on_miss in [(1, "record"), (2, "error")]:
        (expected, expected_positions), (got, positions) = outcome(seed, ""), outcome(seed, on_miss)
        torch.testing.assert_close(got, expected, rtol=1e-5, atol=1e-6)
        assert positions == expected_positions


def check_refuses(adapter, forward, cause, make_model=layers, prepare=None, **options):
    job = Job(forward, make_model, 1)
    if prepare:
        prepare(job)
    job.wrap(adapter, next(_names), **options)
    before = job.positions(), [one.detach().clone() for one in job.model.parameters()]
    with pytest.raises(adapter.UsageError, match=cause):
        job.step(job.x)
    assert job.positions() == before[0]
    assert all(map(torch.equal, job.model.parameters(), before[1]))


# Generators


def noise_like(x, generator):
    return torch.randn(x.shape, device=x.device, generator=generator)


def with_noise(job, x):
    return job.model(x + noise_like(x, job.noise))


def with_two_noises(job, x):
    kept = torch.empty_like(x).bernoulli_(0.8, generator=job.other)
    return with_noise(job, x) * kept + noise_like(x, job.noise)


def with_noise_taken_back(job, x):
    state = job.noise.get_state()
    prediction = with_noise(job, x)
    job.noise.set_state(state)
    return prediction


def with_unused_generator(job, x):
    return job.model(x if job.noise is None else 2 * x)


def with_noise_in_the_backward_pass(job, x):
    hidden = job.model(x)
    hidden.register_hook(lambda gradient: gradient + 1e-2 * noise_like(gradient, job.noise))
    return hidden


@pytest.mark.parametrize(
    "forward",
    [
        with_noise,
        with_two_noises,
        with_noise_taken_back,
        with_unused_generator,
        with_noise_in_the_backward_pass,
    ],
)
def test_other_generators_give_the_plain_runs_numbers(adapter, forward):
    # From 2.14, nothing shows where a graph reads the seed of a generator that doesn't advance.
    is_refused = forward is with_noise_taken_back and torch.__version__ >= "2.14"
    with pytest.raises(adapter.UsageError) if is_refused else contextlib.nullcontext():
        check_trains_plainly(adapter, forward)


def test_a_generator_is_followed_through_whatever_happens_between_steps(adapter):
    def script(job):
        losses, state = job.steps(2), job.noise.get_state()
        losses += [job.plain(job.x[:2]), noise_like(job.x, job.noise), *job.steps(2)]
        job.noise.set_state(state)
        losses += job.steps(2)
        for seed in range(5):
            job.noise = gpu_generator(seed)
            job.other.manual_seed(seed)
            losses += job.steps(1)
        return losses

    check_trains_plainly(adapter, with_two_noises, script)


def test_two_names_for_one_generator_and_the_default_one_by_name_have_their_own_keys(adapter):
    def script(job):
        losses = job.steps(2)
        job.other = job.noise
        losses += job.steps(2)
        job.noise = default_generator()
        return losses + job.steps(2)

    check_trains_plainly(adapter, with_two_noises, script)


def test_a_generator_may_be_an_argument(adapter):
    def outcome(seed, on_miss):
        job = Job(through_model, layers, seed)

        def step(x, generator):
            return job.plain(x + noise_like(x, generator) * noise_like(x, job.noise))

        if on_miss:
            state = {"model": job.model, "optimizer": job.optimizer}
            step = adapter.torch.step(step, name="given", state=state, on_miss=on_miss)
        given = [job.other, *map(gpu_generator, range(5)), job.noise, job.other]
        return [step(job.x, one) for one in given], [*map(position, given)]

    for seed, on_miss in [(1, "record"), (2, "error")]:
        torch.testing.assert_close(outcome(seed, on_miss), outcome(seed, ""))


def choosing(forward):
    """Reads the GPU to choose how much to draw before `forward`."""

    def chosen(job, x):
        if x.max() > 100:
            x = functional.dropout(x.sign()) + noise_like(x, job.noise)
        return forward(job, x)

    return chosen


def along_both_paths(job):
    losses = []
    for index, scale in enumerate((1, 1000, 1, 1, 1000, 1000, 1)):
        if index in (2, 4):
            torch.manual_seed(index)
        losses.append(job.step(job.x * scale))
    return losses


def test_a_launch_that_stops_at_an_assumption_draws_nothing(adapter):
    check_trains_plainly(adapter, choosing(with_two_noises), along_both_paths)


class Noisy(torch.optim.Optimizer):
    """Reads the GPU, so it runs plainly between two graphs."""

    def __init__(self, parameters, generator):
        super().__init__(parameters, {})
        self.generator = generator

    @torch.no_grad()
    def step(self):
        for one in self.param_groups[0]["params"]:
            rate = 0.1 / max(1, one.grad.norm().item())
            one.sub_(rate * one.grad + 1e-2 * noise_like(one, self.generator))


@pytest.mark.filterwarnings("ignore:megaaot. optimizer runs as plain")
def test_an_optimizer_between_two_graphs_draws_after_the_first_and_not_before_the_second(adapter):
    def outcome(wraps, later):
        job = Job(with_noise, layers, 1)
        job.optimizer = Noisy(job.model.parameters(), job.noise)

        def step(x):
            return job.plain(x) + noise_like(x, getattr(job, later))

        if wraps:
            state = {"model": job.model, "optimizer": job.optimizer}
            step = adapter.torch.step(step, name=next(_names), state=state)
        return [step(job.x) for _ in range(3)], job.positions()

    torch.testing.assert_close(outcome(True, "other"), outcome(False, "other"))
    with pytest.raises(adapter.UsageError, match=r"draws from \S*noise, and so does the rest"):
        outcome(True, "noise")


def test_preparing_a_step_draws_nothing(adapter):
    job = Job(with_two_noises, layers, 1)
    job.wrap(adapter, next(_names))
    before = job.positions()
    job.step.prepare(job.x)
    assert job.step.key and job.positions() == before


def reseeds(job, x):
    return job.model(x + noise_like(x, job.noise.manual_seed(1)))


def reseeds_last(job, x):
    prediction = job.model(x)
    job.noise.manual_seed(1)
    return prediction


def reseeds_the_default(job, x):
    job.default.manual_seed(1)
    return job.model(x)


def makes_a_generator(job, x):
    return job.model(x + noise_like(x, job.noise.clone_state()))


@pytest.mark.parametrize("forward", [reseeds, reseeds_last, reseeds_the_default, makes_a_generator])
def test_seeding_or_making_a_generator_in_the_step_is_refused_by_line(adapter, forward):
    check_refuses(adapter, forward, r"draw_cases.py:\d+: .* makes or seeds a generator")


@pytest.fixture
def seeds_outside(adapter, monkeypatch):
    """Has PyTorch keep a graph's seeds outside the arena, as it does from 2.12. The simulated GPU
    also registers each generator at its first draw. The case must redirect some seed."""
    capture = importlib.import_module("megaaot.torch._engine.recording.capture")
    library = importlib.import_module("megaaot._native.library").library()
    usual, redirect = capture.capture, mock.Mock(wraps=library.megaaot_record_redirect)

    def with_graph_made_beforehand(run, pool, scratch, counters):
        graph = counters.new_graph()
        counters.new_graph = lambda: graph
        return usual(run, pool, scratch, counters)

    monkeypatch.setattr(capture, "capture", with_graph_made_beforehand)
    monkeypatch.setattr(library, "megaaot_record_redirect", redirect)
    if DEVICE != "cuda":
        monkeypatch.setattr("simulated_gpu.draws.Counters.is_lazy", True)
    yield
    assert redirect.called


def with_dropped_attention(job, x):
    heads = job.model(x)[None].bfloat16()
    return functional.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.25)


@pytest.mark.parametrize(
    "forward",
    [
        through_model,
        with_two_noises,
        with_unused_generator,
        pytest.param(with_dropped_attention, marks=needs_cuda),
    ],
)
def test_seeds_that_lie_outside_the_arena_are_moved_in(adapter, seeds_outside, forward):
    check_trains_plainly(adapter, forward)


@pytest.mark.parametrize("is_lazy", [False, True])
def test_a_draw_from_a_generator_that_the_key_lacks_is_refused(adapter, monkeypatch, is_lazy):
    if DEVICE != "cuda":
        monkeypatch.setattr("simulated_gpu.draws.Counters.is_lazy", is_lazy)
    monkeypatch.setattr("megaaot.torch._key.generators.others_among", lambda *_: {})
    job = Job(with_noise, layers, 1)
    job.wrap(adapter, next(_names))
    with pytest.raises(adapter.UsageError, match="a generator that a later process couldn't find"):
        job.step(job.x)


def test_two_generators_with_one_state_are_refused(adapter):
    def share(job):
        job.other = job.noise.graphsafe_get_state()

    check_refuses(
        adapter, with_two_noises, r"noise and .*other are two .* one state", prepare=share
    )


# The dropout of cuDNN's RNNs


def rnn_of(kind=nn.LSTM, **options):
    return functools.partial(kind, 8, 8, **{"num_layers": 2, "dropout": 0.5} | options)


def through_rnn(job, x):
    return job.model(x)[0]


def between_draws(job, x):
    return functional.dropout(through_rnn(job, functional.dropout(x)) + noise_like(x, job.noise))


def twice(job, x):
    return through_rnn(job, functional.dropout(through_rnn(job, x)))


def flattening(job, x):
    job.model.flatten_parameters()
    return through_rnn(job, x)


def under_autocast(job, x):
    with torch.autocast(DEVICE, torch.float16):
        return through_rnn(job, x)


def between_checkpoints(job, x):
    x = checkpoint.checkpoint(torch.sin, x * job.model.bias_ih_l0[0], use_reentrant=False)
    return checkpoint.checkpoint(functional.dropout, through_rnn(job, x), use_reentrant=False)


def by_the_operator(job, x):
    """The module has no dropout, so nothing shows before the first call that the step has any."""
    weights, hidden = list(job.model.parameters()), x.new_zeros(2, x.shape[1], 8)
    return torch.gru(x, hidden, weights, True, 2, 0.5, True, False, False)[0]


def with_plain_calls_and_seeds(job):
    losses = [*job.steps(), job.plain(job.x[:2]), *job.steps(2)]
    with torch.no_grad():
        losses += [job.model.eval()(job.x)[0], job.model.train()(job.x)[0]]
    losses += job.steps(2)
    torch.manual_seed(7)
    losses += job.steps(2)
    torch.cuda.set_rng_state(torch.cuda.get_rng_state())
    losses += [job.plain(job.x[:2]), *job.steps(2)]
    # This is recorded while cuDNN's state is in use.
    return [*losses, job.step(job.x[:3]), job.plain(job.x[:2]), *job.steps(1)]


@pytest.mark.parametrize(
    ("forward", "make_model"),
    [
        (through_rnn, rnn_of()),
        (through_rnn, rnn_of(nn.GRU, num_layers=3, bidirectional=True, batch_first=True)),
        (through_rnn, rnn_of(nn.RNN, bias=False)),
        (through_rnn, rnn_of(proj_size=4)),
        (through_rnn, rnn_of(dropout=0)),
        (between_draws, rnn_of()),
        (twice, rnn_of()),
        (flattening, rnn_of()),
        pytest.param(under_autocast, rnn_of(), marks=needs_cuda),
        (between_checkpoints, rnn_of()),
        pytest.param(by_the_operator, rnn_of(nn.GRU, dropout=0), marks=needs_cuda),
    ],
)
def test_an_rnn_drops_what_it_would_in_the_plain_run(adapter, forward, make_model):
    check_trains_plainly(adapter, forward, with_plain_calls_and_seeds, make_model)


def test_a_first_hidden_state_of_zeros_is_not_taken_for_the_batch(adapter):
    job = Job(through_rnn, rnn_of(nn.GRU, dropout=0), 1)
    model = job.model.requires_grad_(False)

    def function(tokens, hidden):
        return model((tokens[..., None] + torch.arange(8, device=DEVICE)).sin(), hidden)

    step = adapter.torch.step(function, name="zeros", state={"model": model})
    inputs = torch.randint(8, (5, 4), device=DEVICE), torch.zeros(2, 4, 8, device=DEVICE)
    torch.testing.assert_close(step(*inputs), function(*inputs))


def test_a_launch_that_stops_at_an_assumption_seeds_no_rnn(adapter):
    check_trains_plainly(adapter, choosing(between_draws), along_both_paths, rnn_of())


def through_a_checkpoint(job, x):
    return checkpoint.checkpoint(job.model, x, use_reentrant=False)


@pytest.mark.parametrize("forward", [through_model, through_a_checkpoint])
def test_a_step_reseeds_an_rnn_outside_it_only_if_the_plain_one_does(adapter, forward):
    def script(job):
        rnn = rnn_of()().to(DEVICE).requires_grad_(False)
        return [(rnn(job.x)[0], job.step(job.x)) for _ in range(3)]

    check_trains_plainly(adapter, forward, script)


def test_a_checkpointed_rnn_with_dropout_is_refused(adapter):
    def forward(job, x):
        return checkpoint.checkpoint(through_rnn, job, x, use_reentrant=False)

    check_refuses(adapter, forward, "leave the RNN out of the checkpoint", rnn_of())


# The caller's autocast


def in_autocast_each(job):
    losses = []
    for x in (job.x, job.x, job.x[:2], job.x):
        with torch.autocast(DEVICE, torch.bfloat16):
            losses.append(job.step(x))
    return losses


def with_own_autocast(job, x):
    with torch.autocast(DEVICE, torch.bfloat16):
        return job.model(x)


@pytest.mark.parametrize("forward", [through_model, with_own_autocast])
def test_a_step_is_called_in_the_callers_autocast(adapter, forward):
    check_trains_plainly(adapter, forward, in_autocast_each)


def test_a_loop_in_one_autocast_never_computes_from_old_weights(adapter):
    def script(job, after_each=lambda: None):
        results = []
        with torch.autocast(DEVICE, torch.bfloat16):
            for _ in range(3):
                results += [job.model(job.x).detach(), job.step(job.x)]
                after_each()
        return results

    reference = functools.partial(script, after_each=torch.clear_autocast_cache)
    check_trains_plainly(adapter, through_model, script, reference=reference)


def test_a_plain_call_of_a_step_in_one_autocast_never_computes_from_old_weights(adapter):
    job = Job(through_model, layers, 1)
    expected = [torch.autocast(DEVICE, torch.bfloat16)(job.step)(job.x) for _ in range(3)]
    job = Job(through_model, layers, 1)
    job.wrap(adapter, next(_names), on_miss="eager")
    with torch.autocast(DEVICE, torch.bfloat16), pytest.warns(match="megaaot"):
        torch.testing.assert_close(job.steps(), expected, rtol=0, atol=0)


def test_a_disabled_autocast_around_a_step_keeps_casts_across_its_update(adapter):
    def forward(job, x):
        with_own_autocast(job, x)
        with torch.no_grad():
            job.model[0].weight.mul_(0.5)
        return with_own_autocast(job, x)

    def script(job):
        with torch.autocast(DEVICE, enabled=False):
            first = job.step(job.x)
        return [first, *job.steps(2)]

    check_trains_plainly(adapter, forward, script)


# Autograd graphs that the trainer holds


def test_a_step_follows_a_plain_pass_whose_loss_is_held(adapter):
    def script(job):
        job.model[0].weight.register_hook(lambda gradient: 2 * gradient)
        held = job.model(job.x).square().mean()
        held.backward()
        return [*job.steps(), held.detach(), job.plain(job.x), job.step(job.x[:2])]

    check_trains_plainly(adapter, through_model, script)


def test_a_held_graph_can_be_differentiated_after_a_recording(adapter):
    job = Job(through_model, layers, 1)
    job.wrap(adapter, next(_names))
    parameters, called = list(job.model.parameters()), []
    held = job.model(job.x).square().mean()
    expected = torch.autograd.grad(held, parameters, retain_graph=True)
    job.step.prepare(job.x)
    torch.testing.assert_close(torch.autograd.grad(held, parameters, retain_graph=True), expected)
    parameters[0].register_post_accumulate_grad_hook(called.append)
    held.backward()
    torch.testing.assert_close(tuple(one.grad for one in parameters), expected)
    assert len(called) == 1


def test_a_hook_on_an_accumulator_is_refused(adapter):
    held = types.SimpleNamespace()

    def hook(job):
        held.node = torch.autograd.graph.get_gradient_edge(job.model[0].bias).node
        held.node.register_hook(lambda *_: None)

    check_refuses(adapter, through_model, r"node of model\.0\.bias has a hook", prepare=hook)


def test_a_step_that_differentiates_through_a_held_graph_is_refused(adapter):
    def keep(job):
        job.shift = job.model[3].bias + 1

    def forward(job, x):
        return job.model(x) + job.shift

    check_refuses(adapter, forward, r"computed from model\.3\.bias before the step", prepare=keep)


# Selective checkpoints

aten = torch.ops.aten


def saving_matmuls(context, operator, *args, **kwargs):
    policies = checkpoint.CheckpointPolicy
    is_matmul = operator in (aten.mm.default, aten.addmm.default)
    return policies.MUST_SAVE if is_matmul else policies.PREFER_RECOMPUTE


def selectively(function, policy=saving_matmuls):
    contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, policy)
    return lambda job, x: checkpoint.checkpoint(
        function, job.model, x, use_reentrant=False, context_fn=contexts
    )


def two_passes(model, x):
    return model(model(x))


def with_attention(model, x):
    heads = model(x)[None]
    return model(functional.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.5)[0])


@pytest.mark.parametrize("policy", [saving_matmuls, [aten.addmm.default], []])
@pytest.mark.parametrize("function", [two_passes, with_attention])
def test_a_selective_checkpoint_repeats_its_dropout(adapter, function, policy):
    check_trains_plainly(adapter, selectively(function, policy))


def test_a_checkpoints_policy_is_in_the_key(adapter):
    saved = [aten.addmm.default]
    job = Job(selectively(two_passes, saved), layers, 1)
    job.wrap(adapter, next(_names))
    job.step(job.x)
    first, saved[0] = job.step.key, aten.tanh.default
    job.step(job.x)
    assert first != job.step.key


def test_the_order_of_a_set_of_operators_is_not_in_the_key(adapter):
    """It follows their addresses, and selective checkpointing itself reads such a set."""
    operators = [getattr(aten.add, overload) for overload in aten.add.overloads()]
    orders = {}
    for size in (0, 100, 1000, 10_000):
        # A set keeps its larger table, which orders the same members differently.
        saved = {*range(size), *operators}
        for number in range(size):
            saved.remove(number)
        orders[tuple(saved)] = saved
    assert len(orders) > 1

    def policy(context, operator, *args, **kwargs):
        return operator in saved

    job = Job(selectively(two_passes, policy), layers, 1)
    job.wrap(adapter, next(_names))
    keys = set()
    for order in orders:
        saved = orders[order]
        job.step(job.x)
        keys.add(job.step.key)
    assert len(keys) == 1


@pytest.fixture
def compiler():
    """Fails the case if Dynamo has left the code to run uncompiled."""
    torch.compiler.reset()
    counts = torch._dynamo.utils.counters["stats"]
    before = counts["unique_graphs"]
    yield functools.partial(torch.compile, backend="inductor" if DEVICE == "cuda" else "aot_eager")
    assert counts["unique_graphs"] > before
    torch.compiler.reset()


def test_a_compiled_selective_checkpoint_repeats_its_dropout(adapter, compiler):
    # Compiled code rewinds only the CPU's generator there, and not the simulated GPU's.
    make_model = layers if DEVICE == "cuda" else lambda: layers().eval()
    check_trains_plainly(adapter, compiler(selectively(two_passes)), make_model=make_model)


@needs_cuda
def test_a_draw_from_the_compilers_own_generators_is_refused(adapter, compiler):
    check_refuses(adapter, compiler(selectively(with_attention)), "only the compiler holds")


@needs_cuda
def test_that_refusals_setting_cures_it(adapter, compiler, monkeypatch):
    monkeypatch.setattr("torch._functorch.config.graphsafe_rng_functionalization", False)
    check_trains_plainly(adapter, compiler(selectively(with_attention)))
