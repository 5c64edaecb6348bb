"""Tests of `megaaot.torch.block` that run both on a GPU and on the simulated one.

Each needs the fixture `gpu`, with the package, a device and that device's generator.
"""

import collections
import contextlib
import copy
import ctypes
import functools
import gc
import importlib
import itertools
import pickle
import random
import sys
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

WIDTH = 16
_names = itertools.count()


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


def draws_like(x):
    return torch.rand_like(x) if x.is_cuda else torch.ops.simulated.rand_like(x.detach())


class Dropping(Layer):
    def forward(self, x):
        return super().forward(x * (draws_like(x) > 0.5))


class NoisyGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * draws_like(gradient)


class DrawingBackward(Layer):
    def forward(self, x):
        return super().forward(NoisyGradient.apply(x))


class Normalising(Layer):
    """One buffer is changed without a trace, and another is read after it is changed."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(WIDTH)
        self.register_buffer("gain", torch.ones(WIDTH))

    def forward(self, x):
        return super().forward(x) * self.gain.mul_(1.1).clone()


class Keeper(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.kept = x, weight
        return x * weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.kept
        return gradient * weight, (gradient * x).sum(0)


class Keeping(Layer):
    def forward(self, x):
        return Keeper.apply(x.tanh(), self.up.bias[:WIDTH])


class Checkpointing(Layer):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False, preserve_rng_state=False)


class Branching(Layer):
    def __init__(self):
        super().__init__()
        self.unused, self.side = nn.Linear(2, 2), nn.Linear(WIDTH, 1)
        self.norm.bias.requires_grad_(False)

    def forward(self, x, extra, *, scale=1.0):
        main = super().forward(x) * scale + extra["shift"]
        return {"main": main, "side": self.side(x).expand(-1, 3), "same": [x, main]}, x.argmax(1), 3


@pytest.fixture
def bench(gpu, monkeypatch):
    """Makes twins, and counts what the wrapped one records and launches."""
    inner, counts = gpu.megaaot.torch._block, collections.Counter()
    recorder = importlib.import_module("megaaot.torch._block.recording.recorder")
    record, launch = recorder.record, inner.launcher.BlockLauncher.launch
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(recorder, "record", lambda *a: (counts.update(["record"]), record(*a)))
    monkeypatch.setattr(
        inner.launcher.BlockLauncher, "launch", lambda *a: counts.update([a[1]]) or launch(*a)
    )
    name = f"case{next(_names)}"

    def wrap(module, **options):
        return gpu.megaaot.torch.block(module.to(gpu.device), name=name, **options)

    def twins(kind=Layer, count=2, **options):
        torch.manual_seed(0)
        plain = nn.Sequential(*(kind() for _ in range(count))).to(gpu.device)
        return plain, nn.Sequential(*(wrap(one, **options) for one in copy.deepcopy(plain)))

    def batch(rows=4):
        return torch.randn(rows, WIDTH).to(gpu.device).requires_grad_()

    def check(models, run, steps=2):
        """`run` returns tensors. They, the gradients and the state must be the twin's."""
        traces = []
        for model in models:
            torch.manual_seed(1)
            gpu.generator.manual_seed(1)
            optimizer, trace = torch.optim.SGD(model.parameters(), 0.01, weight_decay=0.1), []
            for _ in range(steps):
                optimizer.zero_grad()
                trace += [run(model), [one.grad for one in model.parameters()]]
                optimizer.step()
            traces.append([trace, dict(model.state_dict()), gpu.generator.get_offset()])
        torch.testing.assert_close(traces[1], traces[0])

    def train(model, rows=4):
        x = batch(rows)
        y = model(x)
        y.square().mean().backward()
        return y, x.grad

    yield types.SimpleNamespace(**locals(), refusal=gpu.megaaot.UsageError)
    gc.collect()


@pytest.mark.parametrize("kind", [Layer, Dropping, Normalising, Keeping, Checkpointing])
def test_blocks_train_as_their_plain_twins_do(bench, kind):
    bench.check(bench.twins(kind), bench.train, steps=3)
    assert bench.counts == {"record": 2, "forward": 6, "backward": 6}


@pytest.mark.parametrize("has_kernel", [True, False])
def test_a_pass_copies_in_and_out_with_one_launch_each_or_through_pytorch(
    bench, monkeypatch, has_kernel
):
    load, launches = bench.inner.copy_kernel.load, []
    if has_kernel and load(bench.batch().device) is None:
        pytest.skip("the kernel needs driver 580")

    def counting(device):
        return lambda copies, stream: (launches.append(copies), load(device)(copies, stream))

    monkeypatch.setattr(bench.inner.copy_kernel, "load", counting if has_kernel else lambda _: None)
    bench.check(bench.twins(count=1), bench.train, steps=1)
    # Six parameters and the input, the output, its gradient with the input and four parameters,
    # seven gradients. Those of the parameters come first, and give way in the cache.
    counts = [(6, 1), (0, 1), (4, 2), (6, 1)] if has_kernel else []
    expected = [[True] * weights + [False] * others for weights, others in counts]
    assert [[gives_way for *_, gives_way in copies] for copies in launches] == expected


def test_a_hit_never_calls_the_module(bench, monkeypatch):
    bench.train(bench.twins()[1])
    gc.collect()
    plain, wrapped = bench.twins(on_miss="error")
    monkeypatch.setattr(bench.inner.recording.passes.Pass, "__init__", None)
    bench.check([plain, wrapped], bench.train)
    with pytest.raises(bench.gpu.megaaot.MissError):
        bench.train(wrapped, rows=5)


@pytest.mark.parametrize("mode", ["block", "off"])
def test_blocks_run_in_every_graph_mode(bench, monkeypatch, mode):
    monkeypatch.setenv("MEGAAOT_GRAPHS", mode)
    bench.check(bench.twins(count=1), bench.train)


def test_a_miss_can_run_the_module_plainly(bench):
    with pytest.warns(UserWarning, match="megaaot: "):
        bench.check(bench.twins(on_miss="eager"), bench.train)
    assert not bench.counts


@pytest.mark.parametrize("kind", [Layer, Dropping, Normalising])
def test_several_forward_passes_before_a_backward_one_each_get_their_gradients(bench, kind):
    def run(model):
        inputs = [bench.batch(rows) for rows in (4, 6, 4)]
        losses = [model(x).square().mean() for x in inputs]
        with torch.no_grad():
            model(bench.batch())
        for index in (0, 2, 1):
            losses[index].backward()
        return losses, [x.grad for x in inputs]

    bench.check(bench.twins(kind, 1), run)


def test_a_layer_used_twice_and_a_graph_that_is_retained(bench):
    def run(model):
        y = model(model(bench.batch()))
        y.sum().backward(retain_graph=True)
        y.square().sum().backward()
        return y

    bench.check(bench.twins(count=1), run)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_layers_share_one_saved_area_and_recompute_once(bench, reentrant):
    def run(model):
        x = y = bench.batch()
        for layer in model:
            y = checkpoint(layer, y, use_reentrant=reentrant)
        y.square().mean().backward()
        return y, x.grad

    bench.check(bench.twins(count=3), run, steps=2)
    assert bench.counts == {"record": 1 + reentrant, "forward": 12, "backward": 6}


def on_the_host(model, x):
    with torch.autograd.graph.save_on_cpu():
        return model(x)


@pytest.mark.parametrize("kind", [Dropping, DrawingBackward])
@pytest.mark.parametrize(
    "call",
    [
        nn.Module.__call__,
        on_the_host,
        functools.partial(checkpoint, use_reentrant=False),
        functools.partial(checkpoint, use_reentrant=True),
    ],
    ids=["plain", "on_the_host", "checkpoint", "reentrant"],
)
def test_a_pass_that_is_run_again_draws_the_same_numbers(bench, kind, call):
    def run(model):
        inputs = [bench.batch(), bench.batch()]
        losses = [call(model, x).square().mean() for x in inputs]
        for loss in losses:
            loss.backward()
        return losses, [x.grad for x in inputs]

    bench.check(bench.twins(kind), run)


def test_a_rare_shape_is_not_taken_up_between_a_pass_and_its_recomputation(bench, monkeypatch):
    budget = importlib.import_module("megaaot.torch._engine.budget")
    monkeypatch.setattr(budget, "FREE_VARIANTS", 1)
    monkeypatch.setattr(budget, "CALLS_PER_VARIANT", 2)

    def run(model):
        outputs = [checkpoint(model, bench.batch(n), use_reentrant=False) for n in (4, 5, 5, 5)]
        torch.cat(outputs).square().mean().backward()
        return outputs

    with pytest.warns(UserWarning, match="a rare one now runs plainly"):
        bench.check(bench.twins(count=1), run)
    assert (bench.counts["record"], bench.counts["backward"]) == (2, 1 + 4)


def test_a_checkpoint_around_several_calls(bench):
    def run(model):
        y = checkpoint(lambda x: model(model(x)), bench.batch(), use_reentrant=False)
        y.square().mean().backward()
        return y

    bench.check(bench.twins(), run)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_identical_layers_share_one_recording_for_evaluation(bench, mode):
    def run(model):
        with mode():
            return [model.eval()(bench.batch().detach()) for _ in range(2)]

    bench.check(bench.twins(Normalising, 3), run)
    assert bench.counts == {"record": 1, "forward": 12}


class Numbered(Layer):
    """Like a layer of transformers, it has an index that it reads only for some settings."""

    def __init__(self, indices, is_scaled):
        super().__init__()
        self.index, self.is_scaled = next(indices), is_scaled

    def forward(self, x):
        return super().forward(x / (self.index + 1) if self.is_scaled else x)


@pytest.mark.parametrize(("is_scaled", "recordings"), [(False, 1), (True, 3)])
def test_a_layers_index_costs_a_recording_only_if_it_is_read(bench, is_scaled, recordings):
    def run(model):
        y = bench.batch()
        for layer in model:
            y = checkpoint(layer, y, use_reentrant=False)
        y.square().mean().backward()
        return y

    bench.check(bench.twins(functools.partial(Numbered, itertools.count(), is_scaled), 3), run)
    assert bench.counts["record"] == recordings


def test_under_autocast_the_weights_are_not_copied_in_again(bench):
    def run(model):
        with torch.autocast(bench.gpu.device, torch.bfloat16):
            y = model(bench.batch())
        y.square().mean().backward()
        return y

    plain, wrapped = bench.twins(count=1)
    bench.check([plain, wrapped], run)
    ((loaded,),) = wrapped[0].forward._finder.by_call.values()
    assert "block.norm.weight" in loaded.note.restaged
    assert "block.up.weight" not in loaded.note.restaged


class Gaining(Layer):
    """It saves a buffer that it changes, and autograd doesn't count the change."""

    def __init__(self):
        super().__init__()
        self.register_buffer("gain", torch.ones(WIDTH))

    def forward(self, x):
        self.gain.data.mul_(1.1)
        return super().forward(x) * self.gain


class Masker(torch.autograd.Function):
    """It keeps its input without saving it, and a NaN there wouldn't reach the gradient."""

    @staticmethod
    def forward(ctx, x):
        ctx.kept = x
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (ctx.kept > 0)


class Masking(Layer):
    def forward(self, x):
        return super().forward(Masker.apply(x))


def write_through_data(model, x):
    x.data.sub_(0.5)
    for tensor in model.state_dict().values():
        tensor.data.mul_(0.5)


def with_hooks_that_copy_nothing(model, x):
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda one: one):
        return model(x)


@pytest.mark.parametrize("kind", [Layer, Gaining, Masking])
def test_the_backward_pass_sees_what_was_written_through_data(bench, kind):
    def run(model):
        x = bench.batch()
        y = model(x)
        write_through_data(model, x)
        y.square().mean().backward()
        return x.grad

    bench.check(bench.twins(kind, 1), run)


class Exponential(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.kept = x.exp()
        return ctx.kept.detach()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.kept


@pytest.mark.parametrize("call", [nn.Module.__call__, with_hooks_that_copy_nothing])
@pytest.mark.parametrize(
    "result",
    [lambda y: y.tanh(), lambda y: y.tanh()[:, ::2], lambda y: Exponential.apply(y)],
    ids=["saved", "with_gaps", "kept"],
)
def test_the_backward_pass_sees_a_write_through_data_to_an_output(bench, call, result):
    def run(model):
        y = call(model, bench.batch())
        y.data.mul_(0.5)
        y.square().mean().backward()

    bench.check(bench.twins(lambda: Returning(result), 1), run)


@pytest.mark.parametrize("call", [nn.Module.__call__, with_hooks_that_copy_nothing])
@pytest.mark.parametrize("between", ["a call", "a recording", "a backward pass"])
def test_what_a_displaced_call_saved_is_from_before_a_write_through_data(bench, call, between):
    def run(model):
        x = bench.batch()
        loss = call(model, x).square().mean()
        write_through_data(model, x)
        if between == "a backward pass":
            loss.backward(retain_graph=True)
        else:
            call(model, bench.batch(4 if between == "a call" else 6))
        loss.backward()
        return x.grad

    bench.check(bench.twins(Gaining, 1), run)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_write_through_data_after_a_checkpoint_has_recomputed(bench, reentrant):
    def run(model):
        def both(x):
            y = model[0](x)
            if y.requires_grad:
                y.register_hook(lambda _: write_through_data(model[0], x))
            return model[1](y)

        x = bench.batch()
        checkpoint(both, x, use_reentrant=reentrant).square().mean().backward()
        return x.grad

    bench.check(bench.twins(), run)


@pytest.mark.parametrize(
    "call", [nn.Module.__call__, on_the_host, functools.partial(checkpoint, use_reentrant=False)]
)
def test_usual_training_copies_no_saved_area_out(bench, monkeypatch, call):
    monkeypatch.setattr(bench.inner.areas.Pending, "copy_out", None)

    def run(model):
        y = call(model[1], call(model[0], bench.batch()))
        y.square().mean().backward()
        return y

    bench.check(bench.twins(), run)


def test_a_saved_buffer_that_the_next_call_changes_is_an_error_as_it_is_unwrapped(bench):
    class Growing(Gaining):
        def forward(self, x):
            return self.up(x)[:, :WIDTH] * self.gain.mul_(1.1)

    for model in bench.twins(Growing, 1):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            model(model(bench.batch())).sum().backward()


class Measuring(Layer):
    """For a row of zeros, the slopes of its second and third outputs are infinite."""

    def forward(self, x):
        first, second = self.up(x).chunk(2, 1)
        size = (second * x).abs().sum(1).sqrt()
        return first + x, size, size.log()


@pytest.mark.parametrize("used", [[1], [0, 2]], ids=str)
def test_an_infinity_behind_an_output_without_a_gradient_does_no_harm(bench, used):
    def run(model):
        gradients = []
        for outputs in ([0, 1, 2], [0], used):
            x = bench.batch()
            if outputs == [0]:
                x.data[0] = 0
            results = model(x)
            sum(results[index].mean() for index in outputs).backward()
            gradients.append(x.grad)
        return gradients

    bench.check(bench.twins(Measuring, 1), run)
    assert bench.counts["record"] == 1


class Pair(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, fills):
        ctx.set_materialize_grads(fills)
        return x * 2, x * 3

    @staticmethod
    def backward(ctx, first, second):
        return first if second is None else first * 2 + second * 3, None


class Returning(Layer):
    def __init__(self, results):
        super().__init__()
        self.results = results

    def forward(self, x):
        return self.results(super().forward(x))


@pytest.mark.parametrize(
    "results", [lambda y: torch.std_mean(y, 1), lambda y: Pair.apply(y, False)]
)
def test_a_gradient_for_part_of_an_operator_that_could_tell_is_refused(bench, results):
    layer = bench.wrap(Returning(results))
    sum(layer(bench.batch())).sum().backward()
    with pytest.raises(bench.refusal, match=r"detach output\.1 in the block"):
        layer(bench.batch())[0].sum().backward()


def test_a_function_behind_an_argument_that_gets_no_gradient_is_not_run_on_zeros(bench):
    class Aside(Layer):
        def forward(self, x, other):
            return super().forward(x), other * 2

    layer, other = bench.wrap(Aside()), bench.batch()
    layer(bench.batch(), other.exp())[0].sum().backward()
    assert other.grad is None
    made = Exponential.apply(other)
    (layer(bench.batch(), made)[0] + made).sum().backward()
    with pytest.raises(bench.refusal, match=r"pass other\.detach\(\)"):
        layer(bench.batch(), Exponential.apply(other) * 2)[0].sum().backward()


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_function_that_is_given_zeros_anyway_may_have_an_unused_result(bench, is_compiled):
    def run(model):
        model(bench.batch())[0].square().mean().backward()

    def make():
        if is_compiled:
            return torch.compile(Returning(lambda y: (y.sin(), y.cos())), backend="aot_eager")
        return Returning(lambda y: Pair.apply(y, True))

    bench.check(bench.twins(make, 1), run)


def test_a_call_that_is_interrupted_spoils_no_earlier_one(bench, monkeypatch):
    stage = bench.inner.launcher.BlockLauncher.stage

    def interrupted(*arguments):
        stage(*arguments)
        raise KeyboardInterrupt

    def run(model):
        y = model(bench.batch())
        with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
            patch.setattr(bench.inner.launcher.BlockLauncher, "stage", interrupted)
            model(bench.batch())
        y.square().mean().backward()
        return y

    bench.check(bench.twins(count=1), run)


@pytest.mark.parametrize("used", ["main", "side"])
def test_nested_values_and_what_gets_no_gradient(bench, used):
    def run(model):
        x, shift = bench.batch(), bench.batch(1).detach().expand(4, -1)
        outputs, index, number = model[0](x, {"shift": shift}, scale=0.5)
        assert number == 3 and not index.requires_grad
        (outputs[used].square().sum() + outputs["same"][0].sum()).backward()
        return outputs, index, x.grad

    bench.check(bench.twins(Branching, 1), run)


def test_hooks_of_the_block_and_its_parameters_run_in_pytorch(bench):
    logs = []
    plain, wrapped = bench.twins()
    for model in (plain, wrapped):
        logs.append(log := [])
        for index, layer in enumerate(model):
            layer.register_forward_pre_hook(lambda m, a, i=index, log=log: log.append(f"pre {i}"))
            layer.register_forward_hook(lambda module, args, y: y * 2)
            layer.register_full_backward_hook(lambda *_, i=index, log=log: log.append(f"back {i}"))
            layer.up.weight.register_hook(lambda g, i=index, log=log: log.append(i) or g * 3)
    bench.check([plain, wrapped], bench.train)
    assert logs[0] == logs[1] and len(logs[0]) == 12


def test_what_changes_between_calls_is_never_stale(bench):
    models = bench.twins(count=1)
    changes = [
        lambda layer: None,
        lambda layer: setattr(layer.up, "weight", nn.Parameter(layer.up.weight.detach() * 2)),
        lambda layer: setattr(layer.up.weight, "data", layer.up.weight.detach() + 0.1),
        lambda layer: setattr(layer.norm, "eps", 0.5),
        lambda layer: layer.down.weight.requires_grad_(False),
        lambda layer: layer.down.weight.requires_grad_(True),
    ]
    recordings = []
    for change in changes:
        for model in models:
            change(model[0])
        bench.check(models, bench.train)
        recordings.append(bench.counts["record"])
    assert recordings == [1, 1, 1, 2, 3, 3]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda one: pickle.loads(pickle.dumps(one))])
def test_a_copy_runs_on_its_own_weights(bench, duplicate):
    originals = bench.twins(count=1)
    bench.check(originals, bench.train)
    copies = [duplicate(model) for model in originals]
    nn.init.zeros_(originals[1][0].up.weight)
    bench.check(copies, bench.train)
    assert bench.counts["backward"] == 4


@pytest.mark.skipif(torch.__version__ < "2.10", reason="there a recording compiles again")
def test_identical_compiled_layers_compile_once_and_without_inductors_graphs(bench):
    from torch._inductor import config

    seen = []

    def backend(graph, inputs):
        seen.append(config.triton.cudagraphs)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    plain, _ = bench.twins(count=3)
    layers = [bench.wrap(torch.compile(one, backend=backend)) for one in copy.deepcopy(plain)]
    wrapped = nn.Sequential(*layers)
    wrapped.state_dict = nn.Sequential(*(one._orig_mod for one in layers)).state_dict
    with config.patch({"triton.cudagraphs": True}):
        bench.check([plain, wrapped], bench.train)
    assert seen == [False] and bench.counts["record"] == 3


def test_compiling_the_model_around_its_blocks_leaves_them_alone(bench):
    plain, wrapped = bench.twins()
    wrapped.compile(backend="eager")
    bench.check([plain, wrapped], bench.train)
    assert bench.counts == {"record": 2, "forward": 4, "backward": 4}


class Counting(Layer):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.up.bias[0] * self.calls


class InPlace(Layer):
    def forward(self, x):
        return self.up(x.relu_())


class Spoiling(Layer):
    def forward(self, x):
        return self.up(x).exp().add_(1)


class Hiding(Layer):
    def __init__(self):
        super().__init__()
        self.hidden = [torch.ones(1)]

    def _apply(self, *args, **kwargs):
        self.hidden = [args[0](self.hidden[0]).requires_grad_()]
        return super()._apply(*args, **kwargs)


class OnHost(Layer):
    def forward(self, x):
        return self.up(x) * random.random()


class Doing(Layer):
    def __init__(self, effect):
        super().__init__()
        self.effect, self.loss = effect, torch.zeros(())
        self.register_buffer("peak", torch.full((), 100.0))

    def forward(self, x, *more):
        y = super().forward(x)
        self.effect(self, y, *more)
        return y


def doing(effect):
    return lambda: Doing(effect)


def test_a_buffer_is_copied_back_though_recording_did_not_see_it_change(bench):
    def raise_peak(layer, y):
        layer.peak.data.copy_(torch.maximum(layer.peak, y.detach().max()))

    def run(model):
        return model(bench.batch()), model(bench.batch() * 1000)

    models = bench.twins(doing(raise_peak), 1)
    bench.check(models, run, steps=1)
    assert models[1][0].peak > 100


def unknown_to_pytorch(tensor):
    """The tensor's memory by its address alone, as an extension's kernel has it."""
    if not tensor.is_cuda:
        memory = (ctypes.c_float * tensor.numel()).from_address(tensor.data_ptr())
        return torch.frombuffer(memory, dtype=torch.float32).view(tensor.shape)
    data = tensor.data_ptr(), False
    interface = {"shape": tuple(tensor.shape), "typestr": "<f4", "data": data, "version": 2}
    return torch.as_tensor(types.SimpleNamespace(__cuda_array_interface__=interface), device="cuda")


@torch.library.custom_op("block_cases::bump", mutates_args=())
def bump(tensor: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Adds 1 if a value is huge, and doesn't declare that it writes."""
    unknown_to_pytorch(tensor).add_(values.abs().max() > 500)
    return values.clone()


class Bumper(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y, tensor, graph):
        ctx.kept, ctx.graph = tensor, graph
        return bump(tensor, y) if graph == "forward" else y.clone()

    @staticmethod
    def backward(ctx, gradient):
        return bump(ctx.kept, gradient) if ctx.graph == "backward" else gradient, None, None


class Bumping(Doing):
    def forward(self, x, count):
        target, graph = self.effect
        tensor = {"buffer": self.peak, "parameter": self.down.bias, "argument": count}[target]
        return Bumper.apply(Layer.forward(self, x), tensor.detach(), graph)


@pytest.mark.parametrize("graph", ["forward", "backward"])
@pytest.mark.parametrize("target", ["buffer", "parameter", "argument"])
def test_an_extensions_write_arrives_though_recording_did_not_see_it(bench, target, graph):
    def run(model):
        count = torch.zeros(3).to(bench.gpu.device)
        for scale in (1, 1024):
            y = model[0](bench.batch() * scale, count)
            y.backward(torch.full_like(y, scale))
        return count

    bench.check(bench.twins(lambda: Bumping((target, graph)), 1), run, steps=1)


class Fused(Bumping):
    def forward(self, x, count):
        if not torch.compiler.is_compiling():
            raise torch.OutOfMemoryError("it fits only when fused")
        return self.hidden(x, count)

    hidden = torch.compiler.disable(Bumping.forward)


def test_a_block_that_runs_only_when_compiled_has_all_its_tensors_copied_back(bench):
    def run(model):
        count = torch.zeros(3).to(bench.gpu.device)
        for scale in (1, 1024):
            model[0](bench.batch() * scale, count).mean().backward()
        return count

    def make():
        return torch.compile(Fused(("argument", "forward")), backend="eager")

    with pytest.warns(UserWarning, match="fails uncompiled"):
        bench.check(bench.twins(make, 1), run, steps=1)


def test_a_write_through_data_is_found_in_code_that_never_names_it(bench):
    def raise_peak(layer, y):
        getattr(layer.peak, "DATA".lower()).clamp_(min=y.detach().max())

    def run(model):
        return model(bench.batch()), model(bench.batch() * 1000)

    bench.check(bench.twins(doing(raise_peak), 1), run, steps=1)


class Sharing(Doing):
    def forward(self, x):
        y = Layer.forward(self, x)
        return self.effect(self, x, y)


def sharing(effect):
    return lambda: Sharing(effect)


def test_outputs_share_memory_as_they_do_unwrapped(bench):
    def results(layer, x, y):
        first, second = (y * 2).chunk(2, 1)
        return y[:, 0], y, y.detach(), x, x[1:].T, layer.peak, first, second, second

    def run(model):
        x = bench.batch()
        outputs = model(x)
        sum(one.square().mean() for one in outputs).backward()
        for index, one in enumerate(outputs):
            one.data.add_(index)
        return [one.detach().clone() for one in (x, x.grad, *outputs)]

    bench.check(bench.twins(sharing(results), 1), run)


def test_sharing_that_a_call_cannot_repeat_is_refused(bench):
    with pytest.raises(bench.refusal, match=r"output\.1 shares memory with output\.0"):
        bench.wrap(Sharing(lambda layer, x, y: (y[:3], y[2:])))(bench.batch())
    for results in (lambda layer, x, y: (y, x.contiguous()), lambda layer, x, y: (y, x[0])):
        layer = bench.wrap(Sharing(results))
        with pytest.raises(bench.refusal, match=r"output\.1 shares memory with x"):
            layer(bench.batch(8)[::2])
    with pytest.raises(RuntimeError, match="is a view and is being modified inplace"):
        layer(bench.batch() * 2)[1].mul_(2)


def test_a_changed_buffer_that_is_also_an_argument_is_refused(bench):
    layer = bench.wrap(Doing(lambda layer, y, other: layer.peak.add_(other)))
    layer(bench.batch(), layer.peak.clone())
    with pytest.raises(bench.refusal, match=r"block\.peak, which shares memory with"):
        layer(bench.batch(), layer.peak)


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        (
            doing(lambda m, y: y.register_hook(lambda g: setattr(m, "loss", g.sum()))),
            "assigns block.loss in the block's backward pass",
        ),
        (doing(lambda m, y: setattr(m.up.bias, "data", m.up.bias.sign())), "block.up.bias.data"),
        (doing(lambda m, y: m.up.bias.data.clamp_(-9, 9)), "changes block.up.bias in place"),
        (
            doing(lambda m, y: y.register_hook(lambda g: (m.peak.copy_(g.max()), g)[1])),
            "backward pass changes block.peak",
        ),
        (Counting, "the block changes block.calls at every call"),
        (InPlace, "changes one of its arguments or parameters in place"),
        (Spoiling, "changes a tensor in place that its backward pass needs"),
        (Hiding, "block.hidden.0, which requires a gradient"),
        (OnHost, "a generator of random numbers"),
        (nn.ReLU, "has no parameter or buffer on the GPU"),
    ],
)
def test_what_a_graph_cannot_do_is_refused_and_leaves_the_module_as_it_was(bench, kind, cause):
    layer = bench.wrap(kind())
    before = list(map(id, layer.parameters())), copy.deepcopy(layer.state_dict())
    with pytest.raises(bench.refusal, match=cause):
        layer(bench.batch())
    assert list(map(id, layer.parameters())) == before[0] and "calls" not in vars(layer)
    torch.testing.assert_close(layer.state_dict(), before[1])


def test_calls_that_cannot_be_served_are_refused(bench):
    layer, x = bench.wrap(Layer()), bench.batch()
    with pytest.raises(bench.refusal, match="create_graph"):
        torch.autograd.grad(layer(x).sum(), x, create_graph=True)
    y = layer(x)
    nn.init.zeros_(layer.up.weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
    with (
        FlopCounterMode(display=False),
        pytest.raises(bench.refusal, match="TorchDispatchMode"),
    ):
        layer(x)
    with layer.up.register_forward_hook(print), pytest.raises(bench.refusal, match="up has hooks"):
        layer(x)
    with pytest.raises(bench.refusal, match=r"block\.0 is a block inside a block"):
        bench.wrap(nn.Sequential(layer))(x)
    with pytest.raises(bench.refusal, match="is a block already"):
        bench.wrap(layer)
    with pytest.raises(bench.refusal, match="changes x in place"):
        bench.wrap(InPlace())(x.detach().clone())
    with pytest.raises(bench.refusal, match="changes a list or a dict"):
        bench.wrap(Doing(lambda layer, y, losses: losses.append(y.sum())))(x, [])
    with pytest.raises(bench.refusal, match="compiled with graphs of its own"):
        bench.wrap(torch.compile(Layer(), mode="reduce-overhead"))
    (compiled := Layer()).compile()
    with pytest.raises(bench.refusal, match=r"use block\(torch.compile\(module\)\)"):
        bench.wrap(compiled)


def test_a_collective_inside_a_block_is_refused_before_it_starts(bench):
    dist = torch.distributed
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with pytest.raises(bench.refusal, match=r"the block calls torch\.distributed"):
            bench.wrap(Doing(lambda layer, y: torch.distributed.all_reduce(y.detach())))(
                bench.batch()
            )
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("is_loaded", [False, True])
@pytest.mark.parametrize("freed", ["x", "up.weight", "gain"])
@pytest.mark.parametrize(("left", "fate"), [(0, "freed"), (60, "shrunk to 60 bytes")])
def test_a_tensor_whose_memory_was_freed_is_refused(bench, freed, is_loaded, left, fate):
    layer, x = bench.wrap(Normalising()), bench.batch()
    if is_loaded:
        layer(x)
    (layer.state_dict() | {"x": x})[freed].untyped_storage().resize_(left)
    with pytest.raises(bench.refusal, match=f"memory was {fate}"):
        layer(x)


def test_a_shared_bundle_keeps_its_arena_when_the_first_layer_goes(bench):
    with torch.no_grad():
        first, second = bench.twins()[1]
        second(first(bench.batch()))
    del first
    gc.collect()
    ((loaded,),) = second.forward._finder.by_call.values()
    assert list(bench.inner.forward._arenas.values()) == [loaded.arena]


def test_disabled_it_leaves_the_module_alone(bench, monkeypatch):
    monkeypatch.setenv("MEGAAOT_DISABLE", "1")
    assert "forward" not in vars(bench.wrap(Layer()))


class Blocked(Layer):
    def forward(self, x, block):
        return super().forward(x) + block["norm"]["bias"]


def test_an_argument_cannot_stand_in_for_a_parameter_of_its_name(bench):
    x = bench.batch()
    with pytest.raises(bench.refusal, match=r"named block\.norm\.bias; rename an argument"):
        bench.wrap(Blocked())(x, {"norm": {"bias": x[0]}})


def counting_in(file, device, monkeypatch):
    """A layer with a buffer and an output called gain. It counts in a global of that name."""

    class Counting(Normalising):
        def forward(self, x):
            return {"gain": super().forward(x) * self.count()}

    layer, home = Counting().to(device), types.ModuleType(file)
    monkeypatch.setitem(sys.modules, file, home)
    home.gain = torch.ones(WIDTH, device=device)
    exec("def count(): return gain.add_(1)", vars(home))
    layer.count = home.count
    return layer


def test_a_global_does_not_stand_in_for_a_buffer_of_its_name(bench, monkeypatch):
    x, results = bench.batch(), []
    for wrap in (lambda layer: layer, bench.wrap):
        torch.manual_seed(0)
        layer = wrap(counting_in("block", x.device, monkeypatch))
        results.append([layer(x), layer(x), layer.gain, sys.modules["block"].gain])
    torch.testing.assert_close(*results)


def test_a_global_cannot_stand_in_for_an_output_of_its_name(bench, monkeypatch):
    x = bench.batch()
    with pytest.raises(bench.refusal, match=r"two tensors would be named output\.gain"):
        bench.wrap(counting_in("output", x.device, monkeypatch))(x)


class Routing(Layer):
    """It leaves a loss for the trainer to add, and keeps a running statistic."""

    def __init__(self):
        super().__init__()
        self.loss = None
        self.register_buffer("mean", torch.zeros(WIDTH))

    def forward(self, x):
        y = super().forward(x - self.mean)
        self.loss = y.square().mean()
        self.mean = 0.5 * self.mean + x.detach().mean(0)
        return y


def test_what_a_block_assigns_is_assigned_again_and_keeps_its_gradient(bench):
    def run(model):
        y = model(bench.batch())
        (y.sum() + 5 * model[0].loss).backward()
        return y, model[0].loss

    bench.check(bench.twins(Routing, 1), run, steps=3)
    assert bench.counts["record"] == 1


class Caching(Layer):
    def __init__(self):
        super().__init__()
        self.table = None
        self.register_buffer("rates", torch.linspace(0, 1, WIDTH))

    def forward(self, x):
        if self.table is None:
            self.table = self.rates.cos()
        return super().forward(x * self.table)


@pytest.mark.parametrize(
    "call", [nn.Module.__call__, functools.partial(checkpoint, use_reentrant=False)]
)
def test_a_block_fills_its_cache_from_its_own_buffer(bench, call):
    def run(model):
        x = bench.batch()
        y = call(model[0], x)
        y.square().mean().backward()
        return y, x.grad, model[0].table

    bench.check(bench.twins(Caching, 1), run, steps=3)


def test_a_models_keys_do_not_depend_on_one_that_was_wrapped_and_trained_before(bench):
    _, earlier = bench.twins()
    bench.train(earlier)
    bench.check(bench.twins(on_miss="error"), bench.train)
    bench.train(earlier)
    assert bench.counts["record"] == 2
