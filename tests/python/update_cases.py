"""Any optimizer trains as it does plainly: in the graph where it can, and otherwise between two.

The cases run on a GPU and on the simulated one. Each needs the fixture `adapter`.
"""

import collections
import copy
import functools
import gc
import io
import math
import os
import warnings

import pytest
import torch
from torch import nn, optim

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BACKEND = "inductor" if DEVICE == "cuda" else "aot_eager"
BETWEEN = "between two graphs"


class Run:
    """With no adapter, its steps are the plain functions."""

    def __init__(self, adapter, make, **options):
        gc.collect()
        torch.manual_seed(0)
        layers = nn.Linear(8, 16), nn.Dropout(0.25), nn.Tanh(), nn.Linear(16, 8, bias=False)
        self.model = nn.Sequential(*layers).to(DEVICE)
        made = make(list(self.model.parameters()))
        self.optimizers = made if isinstance(made, list) else [made]
        self.optimizer = self.optimizers[0]
        self.state = {"model": self.model, "optimizers": self.optimizers}
        self.batches = torch.randn(7, 16, 8).to(DEVICE)
        self.adapter, self.options = adapter, options
        self.seen, self.keys = [], set()
        self.groups = [(g, dict(g)) for one in self.optimizers for g in one.param_groups]

    def wrap(self, function):
        if self.adapter is None:
            return function
        # A bundle that pauses would serve the other tests' optimizers too.
        options = {"config": {"test": os.environ["PYTEST_CURRENT_TEST"]}} | self.options
        return self.adapter.torch.step(function, name="run", state=self.state, **options)

    def backward(self, x):
        loss = (self.model(x) - x).square().mean()
        loss.backward()
        return loss.detach()

    def whole(self, x):
        loss = self.backward(x)
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return loss

    def schedule(self, index, keys=("lr", "weight_decay", "momentum", "betas")):
        groups = [group for one in self.optimizers for group in one.param_groups]
        for group, (_, first) in zip(groups, self.groups, strict=True):
            for key in first.keys() & keys:
                share, value = 1 - index / 32, first[key]
                group[key] = (value[0] * share, value[1]) if key == "betas" else value * share

    def train(self, step, indices=range(7), **how):
        for index in indices:
            self.schedule(index, **how)
            self.seen.append(step(self.batches[index]))
            if hasattr(step, "key"):
                self.keys.add(step.key)

    def saved(self):
        parts = [self.model.state_dict(), *(one.state_dict() for one in self.optimizers)]
        torch.save([*parts, torch.cuda.get_rng_state()], file := io.BytesIO())
        return file.getvalue()

    def restore(self, file):
        *parts, random = torch.load(io.BytesIO(file))
        torch.cuda.set_rng_state(random)
        for one, part in zip([self.model, *self.optimizers], parts, strict=True):
            one.load_state_dict(part)

    def outcome(self):
        """The checkpoint's tensors apart from the rest of it, which must be equal."""
        leaves, shape = torch.utils._pytree.tree_flatten(torch.load(io.BytesIO(self.saved())))
        rest = [(type(one), one.device if torch.is_tensor(one) else one) for one in leaves]
        return [copy.deepcopy(self.seen), list(filter(torch.is_tensor, leaves))], [shape, rest]


def train(run):
    run.train(run.wrap(run.whole))


def agree(adapter, make, script=train, paused=0, tolerance=0.0, **options):
    """`paused` is how many of the optimizers must run between two graphs."""
    outcomes = []
    for wrapper in (None, adapter):
        run = Run(wrapper, make, **options)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            script(run)
        outcomes.append(run.outcome())
    run.reasons = [str(one.message) for one in caught if BETWEEN in str(one.message)]
    assert len(run.reasons) == paused, run.reasons
    assert all(one.filename == __file__ for one in caught if BETWEEN in str(one.message))
    # The recorded updates round as PyTorch's kernels for CUDA do, and those for the CPU don't.
    if DEVICE != "cuda" and paused < len(run.optimizers):
        tolerance = max(tolerance, 2e-5)
    torch.testing.assert_close(outcomes[1][0], outcomes[0][0], rtol=tolerance, atol=tolerance)
    assert outcomes[1][1] == outcomes[0][1]
    return run


def beside_adamw(make):
    def both(parameters):
        matrices, rest = ([p for p in parameters if (p.dim() == 2) == is_] for is_ in (True, False))
        return [make(matrices), optim.AdamW(rest, lr=0.01)]

    return both


class Textbook(optim.Optimizer):
    """Adam as most write it: the count is Python's, and so is the arithmetic on it."""

    def __init__(self, parameters, lr=0.01, weight_decay=0.1):
        super().__init__(parameters, {"lr": lr, "betas": (0.9, 0.99), "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure and closure()
        for group in self.param_groups:
            for p in (one for one in group["params"] if one.grad is not None):
                self.update(p, self.state[p], group)
        return loss

    def update(self, p, state, group):
        if not state:
            state.update(step=0, mean=torch.zeros_like(p), square=torch.full_like(p, 1e-4))
        state["step"] += 1
        first, second = group["betas"]
        if group["weight_decay"] != 0:
            p.mul_(1 - group["lr"] * group["weight_decay"])
        state["mean"].mul_(first).add_(p.grad, alpha=1 - first)
        state["square"].lerp_(p.grad.square(), 1 - second)
        size = group["lr"] * math.sqrt(1 - second ** state["step"]) / (1 - first ** state["step"])
        p.addcdiv_(state["mean"], state["square"].sqrt(), value=-size)


def stacked_update(weights, gradients, mean, count, momentum, rate, decay, power):
    mean.lerp_(gradients, 1 - momentum)
    direction = mean / (1 - momentum**count)
    weights.mul_(1 - rate * decay)
    weights.add_(direction / direction.norm() ** power, alpha=-rate)


class Stacked(optim.Optimizer):
    """Its settings are scalar CPU tensors, which one function is given for each shape in turn."""

    def __init__(self, parameters, update=stacked_update):
        groups = [{"params": [parameter]} for parameter in parameters]
        super().__init__(groups, {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.1, "power": 0.5})
        self.update, self.scalars = update, [torch.tensor(0.0, device="cpu") for _ in range(3)]

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            weights, state = torch.stack(group["params"]), self.state[group["params"][0]]
            if "mean" not in state:
                state["step"], state["mean"] = 0, torch.zeros_like(weights)
            state["step"] += 1
            count, momentum, rate = self.scalars
            count.fill_(state["step"])
            momentum.fill_(group["momentum"])
            rate.fill_(group["lr"] * weights.shape[-1] ** -0.5)
            decay = torch.tensor(group["weight_decay"], device="cpu")
            gradients = torch.stack([p.grad for p in group["params"]])
            self.update(
                weights, gradients, state["mean"], count, momentum, rate, decay, group["power"]
            )
            torch._foreach_copy_(group["params"], list(weights.unbind()))


def with_decay(kind, **settings):
    return functools.partial(kind, **{"lr": 0.01, "weight_decay": 0.01} | settings)


IN_THE_GRAPH = {
    "adadelta": with_decay(optim.Adadelta),
    "adagrad": with_decay(optim.Adagrad, lr_decay=0.1),
    "adam": with_decay(optim.Adam),
    "adamax": with_decay(optim.Adamax, foreach=True),
    "adamw": with_decay(optim.AdamW),
    "nadam": with_decay(optim.NAdam),
    "rmsprop": with_decay(optim.RMSprop, momentum=0.5, lr=1e-3),
    "rprop": optim.Rprop,
    "sgd": with_decay(optim.SGD, momentum=0.9, nesterov=True),
    "textbook": Textbook,
    "scalars": Stacked,
}
BETWEEN_GRAPHS = {
    "adafactor": (with_decay(optim.Adafactor), "it reads a value from the GPU"),
    "asgd": (with_decay(optim.ASGD), "it reads a value from the GPU"),
    "radam": (with_decay(optim.RAdam), "it uses its step in a way that no kernel can"),
    "dampened": (with_decay(optim.SGD, momentum=0.9, dampening=0.5), "isn't simply a constant"),
}


@pytest.mark.parametrize("name", IN_THE_GRAPH)
def test_settings_are_scheduled_with_one_recording(adapter, name):
    assert len(agree(adapter, IN_THE_GRAPH[name]).keys) == 1


@pytest.mark.parametrize("name", BETWEEN_GRAPHS)
def test_the_rest_run_between_two_graphs_and_say_why_once(adapter, name):
    make, reason = BETWEEN_GRAPHS[name]
    run = agree(adapter, make, paused=1)
    assert len(run.keys) == 1 and reason in run.reasons[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_muon_beside_adamw_is_in_the_graph(adapter, dtype):
    def script(run):
        run.model.to(dtype)
        run.batches = run.batches.to(dtype)
        run.train(run.wrap(run.whole), keys=("lr", "momentum"))

    # Its iteration, in 16 bits, amplifies the rounding by which the CPU's kernels differ.
    tolerance = 0 if DEVICE == "cuda" else 0.02
    make = beside_adamw(with_decay(optim.Muon))
    assert len(agree(adapter, make, script, tolerance=tolerance).keys) == 1


def test_a_setting_is_not_rounded_to_16_bits(adapter):
    class Shrinking(Textbook):
        def update(self, p, state, group):
            p.copy_(p.grad.sign() * 129).mul_(group["lr"] + 1)

    def script(run):
        run.model.bfloat16()
        run.wrap(run.whole)(run.batches[0].bfloat16())

    # 129 times 1.0039 rounds to 130, and the factor itself to 1.
    run = agree(adapter, functools.partial(Shrinking, lr=0.0039), script)
    assert run.model[0].bias.abs().max() == 130


@pytest.mark.skipif(torch.__version__ < "2.10", reason="there it runs between two graphs")
def test_a_compiled_update_is_in_the_graph_and_a_hit_compiles_nothing(adapter):
    graphs = []

    def make(parameters):
        torch.compiler.reset()
        graphs.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
        update = torch.compile(stacked_update, backend=BACKEND, dynamic=False, fullgraph=True)
        return Stacked(parameters, update)

    expected = agree(adapter, make, tolerance=1e-5).seen
    run = Run(adapter, make, on_miss="error")
    train(run)
    torch.testing.assert_close(run.seen, expected, rtol=0, atol=0)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs[-1] > graphs[0]


@pytest.mark.skipif(torch.__version__ < "2.10", reason="there it runs between two graphs")
def test_a_compiled_update_is_found_in_a_frozen_heap(adapter):
    torch.compiler.reset()
    update = torch.compile(stacked_update, backend=BACKEND, dynamic=False, fullgraph=True)
    gc.collect()
    gc.freeze()
    try:
        agree(adapter, lambda parameters: Stacked(parameters, update), tolerance=1e-5)
    finally:
        gc.unfreeze()


def test_a_step_that_multiplies_batches_of_matrices_is_in_the_graph(adapter):
    class Squaring(Textbook):
        def update(self, p, state, group):
            if not state:
                state["mean"] = torch.zeros_like(p)
            batch = state["mean"].add_(p.grad).reshape(1, 1, -1)
            p.sub_((batch @ batch.mT @ batch).view_as(p).tanh(), alpha=group["lr"])

    agree(adapter, Squaring)


def test_a_compiler_that_would_round_a_scalar_to_16_bits_runs_between_graphs(adapter):
    shrink = torch.compile(lambda p, factor: p.mul_(factor), backend="aot_eager", dynamic=False)

    class Shrinking(Textbook):
        def update(self, p, state, group):
            shrink(p.detach(), torch.tensor(1 - group["lr"]))

    def script(run):
        run.model.bfloat16()
        run.wrap(run.whole)(run.batches[0].bfloat16())

    assert "16 bits" in agree(adapter, Shrinking, script, paused=1).reasons[0]


def test_a_scalar_that_compiled_code_reaches_by_itself_is_not_baked(adapter):
    class Reaching(Stacked):
        def __init__(self, parameters):
            super().__init__(parameters, None)

        @torch.no_grad()
        def step(self):
            for group in self.param_groups:
                self.scalars[0].fill_(group["lr"])
                self.descend(group["params"][0])

        @torch.compile(backend="aot_eager")
        def descend(self, parameter):
            parameter.sub_(parameter.grad * self.scalars[0])

    agree(adapter, Reaching, paused=1)


@pytest.mark.parametrize("how", ["method", "function", "replaced"])
def test_a_whole_step_can_be_compiled(adapter, how):
    def script(run):
        torch.compiler.reset()
        optimizer, compile_ = run.optimizer, functools.partial(torch.compile, backend="aot_eager")
        # Only a step that runs as it is gets compiled, and Dynamo then moves its counts to the GPU.
        if run.adapter is None and how != "replaced":
            compile_ = functools.partial
        update = compile_((lambda: optimizer.step()) if how == "function" else optimizer.step)
        if how == "replaced":
            optimizer.step, update = update, lambda: optimizer.step()

        def whole(x):
            run.backward(x)
            update()
            optimizer.zero_grad()

        run.train(run.wrap(whole), range(3), keys=["lr"])

    make = functools.partial(optim.RMSprop, lr=torch.tensor(1e-3), foreach=False)
    agree(adapter, make, script, paused=how == "replaced", tolerance=1e-5)


def test_a_comparison_of_a_setting_is_in_the_key(adapter):
    def script(run):
        step = run.wrap(run.whole)
        for x, decay in zip(run.batches, [0.0, 0.0, 0.5, 0.25, 0.0, 0.125], strict=False):
            run.optimizer.param_groups[0]["weight_decay"] = decay
            run.seen.append(step(x))
            run.keys.add(getattr(step, "key", None))

    assert len(agree(adapter, Textbook, script).keys) == 2


def test_a_setting_that_no_kernel_can_follow_moves_it_between_two_graphs(adapter):
    def script(run):
        run.train(run.wrap(run.whole), keys=["power"])

    run = agree(adapter, Stacked, script, paused=1, tolerance=1e-5)
    assert len(run.keys) == 2 and "its power changes" in run.reasons[0]


def test_so_does_an_attribute_that_is_scheduled(adapter):
    class Blending(Textbook):
        def update(self, p, state, group):
            p.sub_(p.grad, alpha=self.blend)

    def script(run):
        step = run.wrap(run.whole)
        for index in range(6):
            run.optimizer.blend = 0.1 / (index + 1)
            run.train(step, [index])

    assert len(agree(adapter, Blending, script, paused=1, tolerance=1e-6).keys) == 2


@pytest.mark.parametrize(
    ("make", "key"),
    [
        (with_decay(optim.AdamW, fused=True), "weight_decay"),
        (with_decay(optim.SGD, fused=True, momentum=0.9), "momentum"),
        (with_decay(optim.Adam, eps=1e-3), "eps"),
    ],
)
def test_a_setting_that_is_baked_for_speed_is_recorded_once_more_when_it_changes(
    adapter, make, key
):
    def script(run, indices=range(7)):
        run.train(run.wrap(run.whole), indices, keys=[key])

    assert len(agree(adapter, make, script, tolerance=1e-5).keys) == 2
    script(Run(adapter, make, on_miss="error"), range(3, 7))


@pytest.mark.parametrize(
    ("make", "paused"),
    [(Textbook, 0), (optim.NAdam, 0), (optim.Rprop, 0), (BETWEEN_GRAPHS["dampened"][0], 1)],
)
def test_checkpoints_go_both_ways_and_resuming_hits(adapter, make, paused):
    files = {}

    def with_unused(parameters):
        return make([*parameters, nn.Parameter(torch.ones(3, device=DEVICE))])

    def script(run):
        step = run.wrap(run.whole)
        if run.adapter:
            step.prepare(run.batches[0])
        assert not run.optimizer.state
        early = run.saved()
        run.train(step, range(2, 4))
        files[bool(run.adapter)] = run.saved()
        for file in (early, files[False]):
            run.restore(file)
            run.train(step, range(4, 7))

    expected = agree(adapter, with_unused, script, paused).seen[-3:]
    assert len(files[True]) <= len(files[False])
    for wrapper, file in [(None, files[True]), (adapter, files[False])]:
        run = Run(wrapper, with_unused, on_miss="error")
        run.restore(file)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            run.train(run.wrap(run.whole), range(4, 7))
        torch.testing.assert_close(run.seen, expected)


@pytest.mark.parametrize(("make", "paused"), [(Textbook, 0), (optim.Adafactor, 1)])
def test_plain_calls_and_accumulation_mix_with_recorded_ones(adapter, make, paused):
    def script(run):
        def update():
            run.optimizer.step()
            run.optimizer.zero_grad()

        accumulate, apply = run.wrap(run.backward), run.wrap(update)
        for x in run.batches[:2]:
            run.seen += [run.whole(x), accumulate(x), accumulate(-x)]
            apply()

    agree(adapter, make, script, paused)


@pytest.mark.parametrize(("make", "paused"), [(Textbook, 0), (optim.Adafactor, 1)])
def test_a_closure_and_the_rest_of_the_step_keep_their_places(adapter, make, paused):
    def script(run):
        average = run.state["average"] = torch.zeros(16, device=DEVICE)

        def whole(x):
            run.optimizer.zero_grad()
            loss = run.optimizer.step(lambda: run.backward(x))
            average.lerp_(run.model[0].bias.detach(), 0.5)
            return loss, run.model(x).detach(), average * run.optimizer.param_groups[0]["lr"]

        run.train(run.wrap(whole))

    assert len(agree(adapter, make, script, paused).keys) == 1


def test_a_step_can_begin_with_its_optimizer(adapter):
    def script(run):
        def late(x):
            run.optimizer.step()
            run.optimizer.zero_grad()
            return run.backward(x)

        run.train(run.wrap(late))

    agree(adapter, optim.Adafactor, script, paused=1)


class Forwarding(optim.Optimizer):
    """As accelerate's and Lightning's are: no more than a view of another."""

    def __init__(self, optimizer):
        self.optimizer = optimizer

    state = property(lambda self: self.optimizer.state)
    defaults = property(lambda self: self.optimizer.defaults)
    param_groups = property(lambda self: self.optimizer.param_groups)

    def step(self, closure=None):
        return self.optimizer.step(closure)

    def zero_grad(self):
        self.optimizer.zero_grad()

    def state_dict(self):
        return self.optimizer.state_dict()


class Counting(Forwarding):
    steps = 0

    def step(self):
        self.steps += 1
        self.optimizer.step()

    def state_dict(self):
        return self.optimizer.state_dict() | {"steps": self.steps}


class Lookahead:
    """It is no subclass, and keeps its count and its slow weights in the other's dicts."""

    def __init__(self, optimizer):
        self.base, self.param_groups = optimizer, optimizer.param_groups
        self.state, self.state_dict = collections.defaultdict(dict), optimizer.state_dict

    def zero_grad(self):
        for parameter in (one for group in self.param_groups for one in group["params"]):
            parameter.grad = None

    @torch.no_grad()
    def step(self):
        self.base.step()
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            for p in group["params"] if group["count"] % 2 == 0 else ():
                p.copy_(self.base.state[p].setdefault("slow", p.clone()).lerp_(p, 0.5))


class Delegating(Textbook):
    """It has a parameter of its own, and leaves the rest to another that refers back to it."""

    def __init__(self, optimizer):
        super().__init__([optimizer.param_groups[0]["params"].pop()])
        self.other, optimizer.parent = optimizer, self

    def step(self):
        self.other.step()
        self.other.zero_grad()
        super().step()


@pytest.mark.parametrize(
    ("wrapper", "inner", "paused"),
    [
        (Forwarding, optim.AdamW, 0),
        (Forwarding, Textbook, 0),
        (Forwarding, optim.Adafactor, 1),
        (Counting, optim.AdamW, 1),
        (Counting, Textbook, 1),
        (Lookahead, optim.AdamW, 1),
        (Delegating, optim.AdamW, 1),
    ],
)
def test_wrappers(adapter, wrapper, inner, paused):
    assert len(agree(adapter, lambda p: wrapper(inner(p)), paused=paused).keys) == 1


@pytest.mark.parametrize("make", [Textbook, lambda p: Forwarding(optim.AdamW(p))])
def test_a_scaler_skips_the_steps_that_overflow(adapter, make):
    def script(run):
        scaler = run.state["scaler"] = torch.GradScaler(DEVICE, 4.0, growth_interval=2)

        def scaled(x, factor):
            scaler.scale(run.model(x).square().mean() * factor).backward()
            scaler.unscale_(run.optimizer)
            nn.utils.clip_grad_norm_(run.model.parameters(), 0.1)
            scaler.step(run.optimizer)
            scaler.update()
            run.optimizer.zero_grad()

        step = run.wrap(scaled)
        for index, x in enumerate(run.batches):
            step(x, torch.tensor(torch.inf if index in (2, 3) else 1.0, device=DEVICE))
            run.seen.append(scaler.get_scale())

    seen = agree(adapter, make, script, paused=1).seen
    assert seen[3] == seen[1] / 4


def keeps_the_gradient(p, state, group):
    p.sub_(p.grad + state.get("last", 0), alpha=group["lr"])
    state["last"] = p.grad


def keeps_a_view(p, state, group):
    p.sub_(p.grad + state.get("last", 0), alpha=group["lr"])
    state["last"] = p.grad.detach()[...]


def rebinds(p, state, group):
    p.grad = p.grad * 2
    state["last"], p.data = p.data, p.data - group["lr"] * p.grad


def moves_the_gradient(p, state, group):
    p.grad.data = p.grad / p.grad.abs().max().item()
    p.sub_(p.grad, alpha=group["lr"])


def reads_the_modes(p, state, group):
    scale = p.grad.abs().max().item() + torch.is_autocast_enabled(DEVICE)
    p.sub_(p.grad, alpha=group["lr"] / scale)


def draws_on_the_host(p, state, group):
    p.sub_(p.grad, alpha=group["lr"] * float(torch.rand((), generator=HOST_GENERATOR)))


def counts_in_a_global(p, state, group):
    COUNTS.append(1)
    p.sub_(p.grad, alpha=group["lr"] / len(COUNTS))


def differs_at_first(p, state, group):
    is_first = not state
    mean = state.setdefault("mean", torch.zeros_like(p))
    p.sub_(mean.copy_(p.grad) if is_first else mean.lerp_(p.grad, 0.5), alpha=group["lr"])


def draws_on_the_gpu(p, state, group):
    p.sub_(p.grad + torch.randn_like(p), alpha=group["lr"] / (1 + p.grad.max().item() ** 2))


COUNTS, HOST_GENERATOR = [], torch.Generator()


def odd(update):
    def make(parameters):
        COUNTS.clear()
        HOST_GENERATOR.manual_seed(1)
        return type("Odd", (Textbook,), {"update": staticmethod(update)})(parameters)

    return make


@pytest.mark.parametrize(
    "update",
    [
        keeps_the_gradient,
        keeps_a_view,
        rebinds,
        moves_the_gradient,
        reads_the_modes,
        draws_on_the_host,
        counts_in_a_global,
        differs_at_first,
        draws_on_the_gpu,
    ],
)
def test_an_optimizer_between_two_graphs_may_do_as_it_likes(adapter, update):
    def script(run):
        def whole(x):
            run.backward(x)
            with torch.autocast(DEVICE, torch.bfloat16):
                run.optimizer.step()
            after = run.model[0].bias + run.model[0].bias.grad
            run.optimizer.zero_grad()
            return after.detach(), (run.model[0](x) * 3).sum().detach()

        run.train(run.wrap(whole), range(4))

    agree(adapter, odd(update), script, paused=1)


@pytest.mark.parametrize("make", [optim.AdamW, Textbook])
def test_hooks_that_count_run_at_every_step(adapter, make):
    def script(run):
        calls = []
        run.optimizer.register_step_post_hook(lambda *_: calls.append(len(calls)))
        train(run)
        assert len(calls) == 7

    agree(adapter, make, script, paused=1)


@pytest.mark.parametrize(
    "read", [lambda g: g["mode"], lambda g: g.get("mode"), lambda g: {**g}["mode"]]
)
def test_a_paused_group_is_in_the_key_only_where_the_rest_of_the_step_reads_it(adapter, read):
    def noting(p, state, group):
        group["note"] = f"{p.grad.max().item():.3}"
        p.sub_(p.grad, alpha=group["lr"])

    def script(run, function):
        step, group = run.wrap(functools.partial(function, run)), run.optimizer.param_groups[0]
        group["note"] = ""
        for index in range(3):
            group["mode"] = "ab"[index // 2]
            run.train(step, [index])

    def reading(run, x):
        return run.whole(x * (2 if read(run.optimizer.param_groups[0]) == "b" else 1))

    blind, seeing = (functools.partial(script, function=one) for one in (Run.whole, reading))
    assert len(agree(adapter, odd(noting), blind, paused=1).keys) == 1
    assert len(agree(adapter, optim.Adafactor, seeing, paused=1).keys) == 2


class Marked(Textbook):
    """It can't step without what its constructor puts in the state, and makes the rest later."""

    def __init__(self, parameters):
        super().__init__(parameters)
        for p in parameters:
            self.state[p]["share"] = "whole" if p.dim() == 2 else "half"

    def update(self, p, state, group):
        rate = group["lr"] * {"whole": 1, "half": 0.5}[state["share"]]
        if "mean" not in state:
            state["mean"] = torch.zeros_like(p)
        p.sub_(state["mean"].lerp_(p.grad, 0.5), alpha=rate)


class CountingInGroups(Textbook):
    def update(self, p, state, group):
        if p is group["params"][0]:
            group["step"] = group.get("step", 0) + 1
        p.sub_(p.grad, alpha=group["lr"] / group["step"])


@pytest.mark.parametrize("make", [Marked, CountingInGroups])
def test_what_a_resumed_run_has_recorded_serves_a_new_one(adapter, make):
    resumed = Run(adapter, make)
    resumed.whole(resumed.batches[0])
    resumed.train(resumed.wrap(resumed.whole), [1])
    del resumed
    agree(adapter, make, on_miss="error")


@pytest.mark.parametrize("zero_at", [0, 2])
def test_a_path_that_an_arithmetic_error_chooses_is_not_kept(adapter, zero_at):
    class Catching(Textbook):
        def update(self, p, state, group):
            try:
                share = group["lr"] ** 2 / group["lr"]
            except ZeroDivisionError:
                share = 0
            p.sub_(p.grad, alpha=share)

    def script(run):
        step = run.wrap(run.whole)
        for index, x in enumerate(run.batches):
            run.optimizer.param_groups[0]["lr"] = abs(index - zero_at) / 32
            run.seen.append(step(x))

    agree(adapter, Catching, script, tolerance=1e-6)


@pytest.mark.parametrize("order", ["bsbs", "sb", "szb"])
def test_a_backward_pass_can_follow_a_paused_step_that_clears_gradients(adapter, order):
    def script(run):
        optimizer = run.optimizer
        optimizer.register_step_post_hook(lambda one, *_: one.zero_grad())

        def whole(x):
            for part in order:
                if part == "b":
                    loss = run.backward(x)
                else:
                    (optimizer.step if part == "s" else optimizer.zero_grad)()
            return loss

        run.backward(run.batches[0])
        run.train(run.wrap(whole), range(3))

    agree(adapter, optim.Adafactor, script, paused=1)


@pytest.mark.filterwarnings(f"ignore:.*{BETWEEN}")
def test_a_paused_step_that_clears_what_a_later_one_uses_is_found_out(adapter):
    run = Run(adapter, lambda p: [optim.Adafactor(p[:1]), optim.AdamW(p[1:])])
    run.optimizer.register_step_post_hook(lambda *_: run.model.zero_grad())
    with pytest.raises(adapter.UsageError, match="clears a gradient that a later update uses"):
        run.wrap(run.whole)(run.batches[0])


@pytest.mark.parametrize("key", ["momentum", "weight_decay"])
def test_the_rest_of_the_step_finds_a_number_in_a_setting(adapter, key):
    def script(run):
        def whole(x):
            loss = run.whole(x)
            return loss.add(loss, alpha=run.optimizer.param_groups[0][key])

        run.train(run.wrap(whole), range(2), keys=["lr"])

    run = agree(adapter, with_decay(optim.SGD, momentum=0.9), script, paused=1)
    assert f"since the step reads its {key}" in run.reasons[0]


def test_a_step_that_returns_a_setting_is_refused(adapter):
    run = Run(adapter, Textbook)
    with pytest.raises(adapter.UsageError, match="returns an optimizer's setting"):
        run.wrap(lambda x: (run.whole(x), run.optimizer.param_groups[0]["lr"]))(run.batches[0])


def test_a_paused_groups_number_can_give_way_to_something_else(adapter):
    def script(run):
        group = run.optimizer.param_groups[0]
        step = run.wrap(lambda x: run.whole(x if group["noise"] is None else x * 2))
        for index, group["noise"] in enumerate([1.0, 1.0, None, None]):
            run.train(step, [index])

    assert len(agree(adapter, optim.Adafactor, script, paused=1).keys) == 2


def test_an_error_of_the_optimizers_own_is_raised_and_training_goes_on(adapter):
    def fussy(p, state, group):
        if group["lr"] > 0.5 and p.grad.any():
            raise OverflowError("too fast")
        p.sub_(p.grad, alpha=group["lr"] * bool(p.grad.any()))

    def script(run):
        step = run.wrap(run.whole)
        run.train(step, range(1))
        run.optimizers[1].param_groups[0]["lr"] = 1.0
        with pytest.raises(OverflowError, match="too fast"):
            step(run.batches[0])
        run.seen.append(run.model[0].bias.grad)
        run.model.zero_grad()
        run.train(step, range(1, 3))

    agree(adapter, lambda p: [Textbook(p[:1]), odd(fussy)(p[1:])], script, paused=1)


def reads_its_state(run, x):
    run.whole(x)
    return run.optimizer.state[run.model[0].bias]["step"]


def assigns_its_rate(run, x):
    run.optimizer.param_groups[0]["lr"] = 0.5
    run.whole(x)


def sets_a_switch(run, x):
    with torch.backends.cudnn.flags(enabled=False):
        run.whole(x)


def chooses_afterwards(run, x):
    run.optimizer.step()
    return run.backward(x if (x > 100).any() else -x)


def stashes_for_a_hook(run, x):
    run.optimizer.stash["x"] = x * 2
    run.whole(x)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (reads_its_state, "but the step reads its state; read that between steps"),
        (assigns_its_rate, r"the step assigns optimizers\.0\.0\.lr"),
        (sets_a_switch, "has changed PyTorch's setting"),
        (chooses_afterwards, r"any\(\).*it waits for the GPU after the step has changed model"),
        (stashes_for_a_hook, r"it can reach optimizers\.0\.stash\.x, which the step assigns"),
    ],
)
def test_what_a_pause_cannot_serve_is_refused_and_changes_nothing(adapter, function, cause):
    run = Run(adapter, optim.Adafactor)
    run.optimizer.stash = {}
    before = run.outcome()
    with pytest.raises(adapter.UsageError, match=cause):
        run.wrap(functools.partial(function, run))(run.batches[0])
    torch.testing.assert_close(run.outcome()[0], before[0], rtol=0, atol=0)
    assert run.outcome()[1] == before[1]


@pytest.mark.parametrize(
    "make", [lambda: torch.full((), 0.5, device=DEVICE), lambda: torch.tensor(0.5, device="cpu")]
)
def test_a_cached_function_is_left_with_no_stand_in(adapter, make):
    half = functools.cache(make)

    def script(run):
        half.cache_clear()
        train(run)
        assert half().item() == 0.5

    agree(adapter, odd(lambda p, _, group: p.sub_(p.grad * half(), alpha=group["lr"])), script)


def test_an_optimizer_that_needs_its_closure_is_refused(adapter):
    run = Run(adapter, optim.LBFGS)
    with pytest.raises(adapter.UsageError, match="calls its closure as often as it needs"):
        run.wrap(lambda x: run.optimizer.step(lambda: run.backward(x)))(run.batches[0])


@pytest.mark.filterwarnings(f"ignore:.*{BETWEEN}")
def test_a_hook_that_changes_what_the_rest_of_the_step_reads_is_found_out(adapter):
    run = Run(adapter, optim.Adafactor)
    run.optimizer.register_step_post_hook(lambda *_: setattr(run.model[1], "p", 0.5))
    with pytest.raises(adapter.UsageError, match="changes something that the rest of the step"):
        run.wrap(lambda x: (run.whole(x), run.model(x).detach()))(run.batches[0])
