"""`megaaot.torch.compile`, and what a step reads through a compiled module.

The cases run on a GPU and on the simulated one. Each needs the fixture `adapter`.
"""

import copy
import functools
import gc
import pickle

import pytest
import torch
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BACKEND = "inductor" if DEVICE == "cuda" else "aot_eager"


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.scale, self.inner_scale = nn.Linear(4, 4), 2.0, 1.0

    def forward(self, x):
        return self.layer(x).tanh() * self.inner_scale

    def penalty(self):
        return self.layer.weight.square().sum() * self.scale


def compilers(adapter):
    return {"torch": torch.compile, "megaaot": adapter.torch.compile}


def losses_of(compile_, wrap, changes=(), **options):
    gc.collect()
    torch.manual_seed(0)
    inner = Scaled().to(DEVICE)
    model, optimizer = compile_(inner, **options), torch.optim.SGD(inner.parameters(), 0.1)

    def train(x):
        loss = model(x).sum() * model.scale + model.penalty()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    step, x = wrap(train), torch.randn(3, 4).to(DEVICE)
    losses = [step(x), step(x)]
    for name in changes:
        setattr(inner, name, 3.0)
        losses.append(step(x))
    return losses


@pytest.mark.parametrize("maker", ["torch", "megaaot"])
def test_what_is_read_through_a_compiled_module_is_in_the_key(adapter, maker):
    changes, compile_ = ["scale", "inner_scale"], compilers(adapter)[maker]
    recorded = losses_of(compile_, adapter.torch.step, changes, backend=BACKEND)
    torch.testing.assert_close(recorded, losses_of(lambda m: m, lambda f: f, changes))


@pytest.mark.parametrize("maker", ["torch", "megaaot"])
def test_what_is_assigned_to_a_compiled_module_or_function_is_in_the_key(adapter, maker):
    gc.collect()
    compile_, x = compilers(adapter)[maker], torch.randn(3, 4).to(DEVICE)
    model = compile_(Scaled().to(DEVICE).requires_grad_(False), backend=BACKEND)
    function = compile_(lambda y: y + 1, backend=BACKEND)
    function.scale = 2.0

    def call(x):
        return function(model(x)) * function.scale

    step, own = adapter.torch.step(call), model.forward
    torch.testing.assert_close(step(x), call(x))
    for change in [(function, "scale", 3.0), (model, "forward", lambda y: own(y) * 9)]:
        setattr(*change)
        torch.testing.assert_close(step(x), call(x))


def test_a_hit_doesnt_call_torch_compile_and_other_arguments_miss(adapter, monkeypatch):
    def run(on_miss, **options):
        wrap = adapter.torch.step(name="lazy", on_miss=on_miss)
        return losses_of(adapter.torch.compile, wrap, backend=BACKEND, **options)

    recorded = run("record")
    monkeypatch.setattr(torch, "compile", lambda model=None, **_: pytest.fail("it compiles"))
    torch.testing.assert_close(run("error"), recorded)
    with pytest.raises(adapter.MissError, match=r"compile\.dynamic"):
        run("error", dynamic=False)


def test_a_wrapper_around_torch_compile_is_passed_over(adapter, monkeypatch):
    """Lightning puts one there as it is imported."""
    wrapper = functools.wraps(torch.compile)(lambda *_, **__: pytest.fail("it is called"))
    monkeypatch.setattr(torch, "compile", wrapper)
    wrap = adapter.torch.step(name="wrapped")
    recorded = losses_of(adapter.torch.compile, wrap, backend=BACKEND)
    torch.testing.assert_close(recorded, losses_of(lambda m: m, lambda f: f))


def test_a_function_is_compiled_at_its_first_call_and_keyed_by_its_code(adapter):
    graphs, weight = [], torch.ones(3, device=DEVICE)

    def backend(graph, _):
        graphs.append(graph)
        return graph

    @adapter.torch.compile(backend=backend)
    def double(x):
        return x * 2

    assert not graphs and double.__name__ == "double"
    assert double(weight).tolist() == [2, 2, 2] and len(graphs) == 1
    for factor, function in [(2, lambda x: x * 2), (3, lambda x: x * 3)]:
        compiled = adapter.torch.compile(function, backend=BACKEND)
        step = adapter.torch.step(compiled, name="times", state={"weight": weight})
        assert step(torch.arange(2.0).to(DEVICE)).tolist() == [0, factor]


def test_it_stands_for_the_module_as_torch_compiles_wrapper_does(adapter):
    x = torch.ones(4)
    for compile_ in compilers(adapter).values():
        inner = Scaled()
        model = compile_(inner, backend="eager")
        assert list(model.state_dict()) == ["_orig_mod.layer.weight", "_orig_mod.layer.bias"]
        model.scale = 5.0
        assert (inner.scale, model.layer, model.eval().training) == (5.0, inner.layer, False)
        assert not inner.training and not hasattr(model, "absent")
        assert torch.equal(model(x), inner(x))
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        other.inner_scale = 2.0
        assert torch.equal(other(x), 2 * model(x))


def test_the_modes_with_graphs_of_their_own_are_taken_without(adapter, monkeypatch):
    modes = []
    monkeypatch.setattr(torch, "compile", lambda f=None, *, mode: modes.append(mode) or f)
    for mode in ("reduce-overhead", "max-autotune"):
        adapter.torch.compile(abs, mode=mode)(1)
    assert modes == ["default", "max-autotune-no-cudagraphs"]


def test_a_wrong_argument_is_refused_at_once(adapter):
    with pytest.raises(adapter.UsageError, match="unexpected keyword argument 'fulgraph'"):
        adapter.torch.compile(Scaled(), fulgraph=True)
    with pytest.raises(adapter.UsageError, match="can be compiled, not int"):
        adapter.torch.compile(3)
