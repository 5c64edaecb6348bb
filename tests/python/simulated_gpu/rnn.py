"""The dropout state of cuDNN's RNNs, by the rules that megaaot.torch._compat.rnn describes.

Here an RNN module that trains with dropout masks its output, by a small buffer that it advances.
"""

import contextlib
import functools
import types

import torch

from simulated_gpu import draws

_shared = types.SimpleNamespace(buffer=None, replace=None, on_seeding=None)


def dropout_state(_device):
    generator = draws.GENERATOR
    if _shared.buffer is None or generator.is_rnn_stale:
        generator.graphsafe_get_state().set_offset(generator.get_offset() + 4)
        seed = hash((generator.initial_seed(), generator.get_offset())) % 1000
        if _shared.on_seeding:
            _shared.on_seeding()
        _shared.buffer, generator.is_rnn_stale = torch.full((2,), seed), False
    return _shared.buffer


@contextlib.contextmanager
def replacing_dropout_state(replace, on_seeding):
    _shared.replace, _shared.on_seeding = replace, on_seeding
    try:
        yield
    finally:
        _shared.replace = _shared.on_seeding = None


def _run(operator, *args):
    # A packed sequence's sizes come before the list of weights.
    at = 6 if isinstance(args[3], list) else 5
    rate, trains = args[at : at + 2]
    output, *hidden = operator(*args[:at], 0.0, *args[at + 1 :])
    if trains and rate > 0:
        state = dropout_state(None)
        state = _shared.replace(state) if _shared.replace else state
        waves = torch.arange(output.numel()).view(output.shape) * state.add_(1)[0]
        output = output * (waves.sin() > 0)
    return output, *hidden


def install(compat):
    """`compat` is the adapter's module, whose two functions are replaced."""
    compat.dropout_state, compat.replacing_dropout_state = dropout_state, replacing_dropout_state
    for name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        setattr(torch._VF, name, functools.partial(_run, getattr(torch._VF, name)))
