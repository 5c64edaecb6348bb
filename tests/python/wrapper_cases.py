"""Tensor subclasses that wrap other tensors, on a GPU and on the simulated one.

Each case needs the fixture `adapter`.
"""

import dataclasses
import gc
import itertools

import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree
from tree_cases import DEVICE, assert_same, batches, check

aten = torch.ops.aten
_numbers = itertools.count()


@dataclasses.dataclass(frozen=True)
class Recipe:
    gain: float = 1.0


class Packed(torch.Tensor):
    """Stands for `codes * scale * recipe.gain`. Most operators give a plain tensor, so its gradient
    is a plain one, as a quantized weight's is."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, codes, scale, recipe):
        made = cls._make_wrapper_subclass(cls, codes.shape, dtype=scale.dtype, device=codes.device)
        made.codes, made.scale, made.recipe = codes, scale, recipe
        return made

    @classmethod
    def of(cls, values, gain=1.0):
        scale = values.detach().abs().amax() + 1
        return cls((values.detach() / scale).double(), scale, Recipe(gain))

    def unpacked(self):
        return self.codes.float() * self.scale * self.recipe.gain

    def __tensor_flatten__(self):
        return ["codes", "scale"], self.recipe

    @staticmethod
    def __tensor_unflatten__(inner, recipe, shape, strides):
        return Packed(inner["codes"], inner["scale"], recipe)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func in (aten.detach.default, aten.clone.default):
            return cls(func(args[0].codes), func(args[0].scale), args[0].recipe)
        plain, named = pytree.tree_map_only(cls, cls.unpacked, (args, kwargs or {}))
        result = func(*plain, **named)
        if not func._schema.is_mutable or not isinstance(args[0], cls):
            return result
        args[0].scale.copy_(result.abs().amax() + 1)
        args[0].codes.copy_(result / args[0].scale / args[0].recipe.gain)
        return args[0]


def twice(values):
    """PyTorch's own example, which does each operator to two tensors. Its gradient is one too."""
    kind = pytest.importorskip("torch.testing._internal.two_tensor").TwoTensor
    return kind(values.detach().clone(), values.detach() * 2)


def packed_twice(values):
    pair = twice(values)
    return type(pair)(Packed.of(pair.a), Packed.of(pair.b))


def opened(value):
    """Its class and all that it holds, in a form that can be compared."""
    if not torch.is_tensor(value):
        return value
    if not hasattr(value, "__tensor_flatten__"):
        return value.detach().clone()
    names, context = value.__tensor_flatten__()
    return type(value), context, [opened(getattr(value, name)) for name in names]


def test_a_wrapper_is_taken_and_returned_and_its_metadata_is_in_the_key(calls):
    def use(layer, x):
        y = layer(x)
        return y, Packed.of(y, x.recipe.gain + 1)

    def wrap(x, index):
        return Packed.of(x, 2.0 + index % 2)

    check(calls, use, wrap, lambda result: [*map(opened, result)], most=2)


@pytest.mark.parametrize("make", [twice, packed_twice, lambda x: twice(x.repeat(1, 2))[:, ::2]])
def test_a_wrapper_may_hold_wrappers_or_have_gaps(calls, make):
    def use(layer, x):
        with torch.no_grad():
            return layer(x) + x.reshape(-1)[:4]

    with torch.no_grad():
        check(calls, use, lambda x, _: make(x), opened, most=1)


class PackedProduct(torch.autograd.Function):
    """Packs its operands for each product, and saves them packed, as FP8 training does."""

    @staticmethod
    def forward(ctx, x, weight):
        x, weight = Packed.of(x), Packed.of(weight)
        ctx.save_for_backward(x, weight)
        return x @ weight.t()

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return Packed.of(gradient) @ weight, Packed.of(gradient).t() @ x


class Packing(nn.Linear):
    def forward(self, x):
        return PackedProduct.apply(x, self.weight) + self.bias


def with_temporaries():
    return nn.Sequential(Packing(4, 4), nn.Tanh(), Packing(4, 4)).to(DEVICE)


def with_weights(wrap, is_trained=True):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)).to(DEVICE)
    for layer in model[::2]:
        layer.weight = nn.Parameter(wrap(layer.weight), is_trained)
        if wrap is twice and is_trained:
            layer.bias = nn.Parameter(wrap(layer.bias))
    return model


class Averaging(nn.Linear):
    def __init__(self):
        super().__init__(4, 4, device=DEVICE)
        self.register_buffer("mean", Packed.of(self.bias))

    def forward(self, x):
        self.mean.lerp_(x.detach().mean(0), 0.5)
        return super().forward(x) - self.mean


class Rescaling(Averaging):
    """Gives its buffer a new inner tensor at each call."""

    def forward(self, x):
        self.mean.scale = self.mean.scale * 0.5 + x.detach().abs().mean()
        return super().forward(x)


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.1)


def loss_of(y):
    loss = y.square().mean()
    return loss if type(loss) is torch.Tensor else loss.clone()


def train(adapter, name, make, way="step", optimizer=sgd, between=None, **options):
    """Returns the losses, the gradients and the state, after a few steps."""
    gc.collect()
    torch.manual_seed(0)
    model = make()
    optimizer = optimizer([one for one in model.parameters() if one.requires_grad])

    def backward(x):
        loss = loss_of(model(x))
        loss.backward()
        return loss.detach()

    def step(x):
        optimizer.zero_grad()
        loss = backward(x)
        optimizer.step()
        return loss

    if adapter and way == "block":
        adapter.torch.block(model, name=name, **options)
    elif adapter and way == "step":
        state = {"model": model, "optimizer": optimizer}
        step = adapter.torch.step(step, name=name, state=state, **options)
    elif adapter:
        backward = adapter.torch.step(backward, name=name, state={"model": model}, **options)
    trace = []
    for index, x in enumerate(batches()):
        if way == "accumulating":
            trace += [backward(x), backward(-x), [opened(one.grad) for one in model.parameters()]]
            optimizer.step()
            optimizer.zero_grad()
        else:
            trace.append(step(x))
        if between:
            between(model, index)
    return pytree.tree_map(opened, [trace, dict(model.state_dict())])


def check_training(adapter, make, way="step", **options):
    name = f"wrappers{next(_numbers)}"
    expected = train(None, name, make, way, **options)
    for on_miss in ("record", "error"):
        assert_same(train(adapter, name, make, way, on_miss=on_miss, **options), expected)


def frozen():
    return with_weights(Packed.of, is_trained=False)


@pytest.mark.parametrize("make", [with_temporaries, frozen, Averaging, Rescaling])
def test_wrappers_serve_as_temporaries_frozen_weights_and_buffers(adapter, way, make):
    check_training(adapter, make, way)


@pytest.mark.parametrize("make", [with_temporaries, frozen])
def test_wrappers_serve_in_compiled_code(adapter, way, make, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    torch.compiler.reset()
    check_training(adapter, lambda: torch.compile(make(), backend="aot_eager"), way)


@pytest.mark.parametrize("wrap", [Packed.of, twice])
@pytest.mark.parametrize("optimizer", [sgd, torch.optim.AdamW, torch.optim.RMSprop])
def test_a_wrapper_is_trained(adapter, way, wrap, optimizer):
    check_training(adapter, lambda: with_weights(wrap), way, optimizer=optimizer)


class PackedMomentum(torch.optim.Optimizer):
    """Keeps its state in wrappers, as an 8-bit optimizer does."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for one in group["params"]:
                if not self.state[one]:
                    self.state[one]["mean"] = Packed.of(torch.zeros_like(one))
                one.sub_(self.state[one]["mean"].lerp_(one.grad, 0.5), alpha=group["lr"])


def test_an_optimizer_may_keep_its_state_in_wrappers(adapter):
    check_training(adapter, with_temporaries, optimizer=PackedMomentum)


class Pack(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: Packed.of(x))
    backward = staticmethod(lambda ctx, gradient: gradient)


class Repacking(nn.Linear):
    def forward(self, x):
        return Pack.apply(super().forward(x))


def test_a_gradient_passes_through_the_wrappers_that_a_block_takes_and_returns(adapter):
    gradients = []
    for is_recorded in (False, True):
        torch.manual_seed(0)
        model = nn.Sequential(*(Repacking(4, 4) for _ in range(2))).to(DEVICE)
        for layer in model if is_recorded else ():
            adapter.torch.block(layer, name="repacking")
        inputs = [x.requires_grad_() for x in batches(2)]
        for x in inputs:
            model(Pack.apply(x)).square().sum().backward()
        gradients.append([one.grad for one in (*inputs, *model.parameters())])
    assert_same(gradients[1], gradients[0])


class PackedGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, gradient: Packed.of(gradient))


class Odd(nn.Module):
    """Its weight's gradient is a wrapper, though the weight's zeros are plain."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(Packed.of(batches()[0]))

    def forward(self, x):
        return x * PackedGradient.apply(self.weight)


@pytest.mark.parametrize("way", ["step", "accumulating", "block"])
def test_a_gradient_of_an_unforeseen_class_is_refused(adapter, way):
    with pytest.raises(adapter.UsageError, match=r"gradient of .* is a Packed that is unlike"):
        train(adapter, "odd", Odd, way)


@pytest.mark.parametrize("wrap", [Packed.of, twice])
def test_a_wrappers_gradient_accumulates(adapter, wrap):
    check_training(adapter, lambda: with_weights(wrap), "accumulating")


def changes_the_recipe(model, index):
    model[0].weight.recipe = Recipe(2.0 + index // 2)


def replaces_an_inner_tensor(model, index):
    model[0].weight.scale = model[0].weight.scale + index


def loads_other_values(model, index):
    model.load_state_dict({name: one * 0.5 for name, one in model.state_dict().items()})


@pytest.mark.parametrize(
    "between", [changes_the_recipe, replaces_an_inner_tensor, loads_other_values]
)
def test_a_change_to_a_wrapper_between_calls_is_followed(adapter, way, between):
    check_training(adapter, frozen, way, between=between)


def test_a_wrapper_that_is_only_reached_is_an_input(calls):
    table = Packed.of(batches()[0])

    def wrap(x, index):
        table.codes.copy_(x)
        table.recipe = Recipe(2.0 + index % 2)
        return x

    check(calls, lambda layer, x: layer(x) * table, wrap, most=2)


def test_the_inner_tensors_are_the_state_and_a_change_to_them_is_counted(adapter):
    model = Averaging()
    step = adapter.torch.step(model.forward, name="inner", state={"model": model})
    with torch.no_grad():
        step(batches()[0])
        before = model.mean._version
        step(batches()[1])
    assert model.mean._version > before
    assert step.tensors()["model.mean.codes"].data_ptr() == model.mean.codes.data_ptr()


class Own(torch.Tensor):
    """It says that it can be flattened, and has values besides."""

    __tensor_flatten__ = lambda self: ([], None)  # noqa: E731
    __tensor_unflatten__ = staticmethod(lambda *_: None)


@pytest.mark.parametrize(
    ("wrap", "cause"),
    [
        (lambda x: x.as_subclass(Own), "given is a Own with memory of its own"),
        (
            lambda x: torch.nested.as_nested_tensor(x, layout=torch.jagged),
            "given is a NestedTensor",
        ),
    ],
)
def test_a_subclass_that_a_copy_would_not_stand_for_is_refused(adapter, calls, wrap, cause):
    with pytest.raises(adapter.UsageError, match=cause):
        calls(lambda layer, x: layer(x))(wrap(batches()[0]))


@pytest.mark.parametrize("way", ["step"])
def test_a_step_refuses_a_wrapper_that_requires_a_gradient(adapter, calls):
    with pytest.raises(adapter.UsageError, match=r"given\..* requires a gradient; detach"):
        calls(lambda layer, x: layer(x))(Packed.of(batches()[0]).requires_grad_())


@pytest.mark.parametrize("is_compiled", [False, True])
def test_torchaos_float8_training(adapter, way, is_compiled, monkeypatch, tmp_path):
    float8 = pytest.importorskip("torchao.float8")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    torch.compiler.reset()
    is_emulated = DEVICE == "cpu" or torch.cuda.get_device_capability() < (8, 9)
    config = float8.Float8LinearConfig(emulate=is_emulated, pad_inner_dim=True)

    def make():
        inner = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))
        float8.convert_to_float8_training(inner, config=config)
        model = nn.Sequential(nn.Linear(4, 512), nn.Unflatten(1, (16, 32)), inner).to(DEVICE)
        backend = "inductor" if DEVICE == "cuda" else "aot_eager"
        return torch.compile(model, backend=backend) if is_compiled else model

    check_training(adapter, make, way)
