"""As compat_cases.py, for the modules that reach accumulators, generators and cuDNN's RNNs."""

import importlib
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no GPU")


@pytest.fixture
def accumulators(adapter):
    return importlib.import_module("megaaot.torch._compat.accumulators")


@pytest.fixture
def generator_errors(adapter):
    return importlib.import_module("megaaot.torch._compat.generator_errors")


@pytest.fixture
def rnn(adapter):
    return importlib.import_module("megaaot.torch._compat.rnn")


def accumulator_under(tensor):
    return tensor.grad_fn.next_functions[0][0]


def test_an_accumulator_lives_as_long_as_a_graph(accumulators):
    weight = nn.Parameter(torch.ones(2))
    assert accumulators.live_accumulator(weight) is None
    held = weight.sum()
    assert accumulators.live_accumulator(weight) is accumulator_under(held)
    assert not accumulator_under(held).metadata
    del held
    assert accumulators.live_accumulator(weight) is None


@pytest.mark.parametrize("register", ["register_hook", "register_prehook"])
def test_a_nodes_hooks_are_found(accumulators, register):
    node = accumulator_under(nn.Parameter(torch.ones(2)).sum())
    assert not accumulators.has_hooks(node)
    with getattr(node, register)(print):
        assert accumulators.has_hooks(node)
    assert not accumulators.has_hooks(node)


def test_a_parameter_is_another_leaf_for_a_while(accumulators):
    weight, calls = nn.Parameter(torch.ones(2)), []
    weight.register_hook(lambda gradient: 3 * gradient)
    held, address = weight.square().sum(), weight.data_ptr()
    with accumulators.without_accumulator(weight):
        assert accumulators.live_accumulator(weight) is None
        assert type(weight) is nn.Parameter and weight.data_ptr() == address
        weight.register_post_accumulate_grad_hook(calls.append)
        weight.sum().backward()
        assert weight.grad.tolist() == [3, 3]
        torch.autograd.graph.increment_version(weight)
    assert weight.grad is None
    held.backward(inputs=[weight])
    assert (
        weight.grad.tolist() == [6, 6] and all(one is weight for one in calls) and len(calls) == 2
    )


def error_in_capture(run):
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), pytest.raises(RuntimeError) as caught:
        torch.ones(1, device="cuda")
        run()
    return caught.value


@needs_cuda
def test_the_errors_of_generators_in_a_capture_are_told_apart(generator_errors):
    from torch._prims.rng_prims import graphsafe_run_with_rng_state

    generator, x = torch.Generator("cuda:0"), torch.ones(2, device="cuda")
    default = torch.cuda.default_generators[0]
    own = default.graphsafe_get_state()
    tests = (
        generator_errors.is_generator_change,
        generator_errors.is_unregistered_draw,
        generator_errors.is_compilers_draw,
    )

    def kinds(run):
        error = error_in_capture(run)
        return [test(error) for test in tests]

    def as_compiled():
        try:
            graphsafe_run_with_rng_state(torch.ops.aten.rand_like.default, x, rng_state=generator)
        finally:
            default.graphsafe_set_state(own)

    assert kinds(lambda: generator.manual_seed(1)) == [True, False, False]
    assert kinds(lambda: torch.Generator("cuda")) == [True, False, False]
    assert kinds(lambda: x.normal_(generator=generator)) == [False, True, False]
    assert kinds(as_compiled) == [False, True, True]


def test_the_setting_for_the_compilers_generators_exists(generator_errors):
    module, _, name = generator_errors.NO_COMPILERS_GENERATORS.split(" = ")[0].rpartition(".")
    assert getattr(importlib.import_module(module), name) is True


@pytest.fixture
def run_lstm():
    lstm, x = nn.LSTM(8, 8, 2, dropout=0.5).cuda(), torch.randn(5, 4, 8, device="cuda")

    def run():
        output = lstm(x)[0]
        return output, *torch.autograd.grad(output.sum(), list(lstm.parameters()))

    run.module, run.device = lstm, x.device
    return run


@needs_cuda
def test_the_dropout_state_is_the_one_that_an_rnn_uses(rnn, run_lstm):
    generator = torch.cuda.default_generators[0]
    torch.manual_seed(1)
    first, second = run_lstm(), run_lstm()
    seeded_at = generator.get_offset()
    torch.manual_seed(1)
    with torch.inference_mode(), torch.autocast("cuda"):
        buffer = rnn.dropout_state(run_lstm.device)
    assert generator.get_offset() == seeded_at > 0
    saved = buffer.clone()
    torch.testing.assert_close(run_lstm(), first, rtol=0, atol=0)
    generator.graphsafe_get_state().set_offset(400)
    assert rnn.dropout_state(run_lstm.device).data_ptr() == buffer.data_ptr()
    torch.testing.assert_close(run_lstm(), second, rtol=0, atol=0)
    buffer.copy_(saved)
    torch.testing.assert_close(run_lstm(), first, rtol=0, atol=0)
    generator.set_offset(400)
    assert rnn.dropout_state(run_lstm.device).data_ptr() != buffer.data_ptr()


@needs_cuda
def test_an_rnn_can_be_given_another_dropout_state(rnn, run_lstm):
    torch.manual_seed(1)
    own, seedings = rnn.dropout_state(run_lstm.device).clone(), []
    expected, address = run_lstm(), run_lstm.module.weight_ih_l0.data_ptr()
    torch.manual_seed(2)
    with rnn.replacing_dropout_state(lambda _: own, lambda: seedings.append(True)):
        run_lstm.module.flatten_parameters()
        torch.testing.assert_close(run_lstm(), expected, rtol=0, atol=0)
    assert len(seedings) == 1 and run_lstm.module.weight_ih_l0.data_ptr() == address
    run_lstm.module.flatten_parameters()
    assert run_lstm.module.weight_ih_l0.data_ptr() != address


@needs_cuda
@pytest.mark.filterwarnings("error:RNN module weights")
def test_the_warning_of_separate_weights_is_left_out_meanwhile(rnn, run_lstm):
    for weight in run_lstm.module.parameters():
        weight.data = weight.data.clone()
    with rnn.replacing_dropout_state(lambda buffer: buffer, lambda: None):
        run_lstm()
    with pytest.raises(UserWarning, match="flatten_parameters"):
        run_lstm()


@needs_cuda
def test_a_checkpoint_is_seen_to_restore_the_generator(rnn):
    x, restores = torch.ones(2, device="cuda", requires_grad=True), []
    with rnn.noting_restores(lambda: restores.append(True)):
        output = checkpoint(torch.sin, x, use_reentrant=False)
        assert not restores
        output.sum().backward()
    assert restores


@needs_cuda
def test_finding_the_dropout_state_imports_no_compiler(adapter):
    script = f"""
import sys; sys.path.insert(0, {str(Path(adapter.__file__).parents[1])!r})
from megaaot.torch._compat import rnn
import torch
rnn.dropout_state(torch.device("cuda", 0))
assert "torch._dynamo" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
