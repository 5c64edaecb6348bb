"""Random numbers that follow a seed and an offset, as a GPU's do.

Every device is "cpu" here, so the size tells two kinds of draw apart: one number, such as a coin,
is drawn on the host, and more are drawn on the GPU.
"""

import contextlib
import functools
import types
import warnings

import torch
import torch.utils.checkpoint

from simulated_gpu import memory
from simulated_gpu.hiding import hidden_from_dynamo

# Every other random operator that the tests use ends in one of these.
_KERNELS = (
    *("bernoulli_.Tensor", "bernoulli_.float", "exponential_", "normal_", "uniform_"),
    *("random_", "random_.from", "random_.to"),
)
_INCREMENT = 4


class Generator:
    device = torch.device("cpu")

    def __init__(self, seed=0, offset=0):
        self._state = [seed, offset]

    def initial_seed(self):
        return self._state[0]

    def get_offset(self):
        return self._state[1]

    def set_offset(self, offset):
        self._state[1] = offset

    def manual_seed(self, seed):
        self._state[:] = seed, 0

    def get_state(self):
        return memory.on_host(torch.tensor(self._state, dtype=torch.uint64))

    def set_state(self, state):
        self._state[:] = state.tolist()

    def clone_state(self):
        return Generator(*self._state)

    def graphsafe_get_state(self):
        shared = Generator()
        shared._state = self._state
        return shared

    def graphsafe_set_state(self, other):
        self._state = other._state


GENERATOR = Generator()


@contextlib.contextmanager
def starting_at(seed, offset):
    """Draws from there meanwhile, and leaves the GPU's generator as it was."""
    before = GENERATOR.graphsafe_get_state()
    GENERATOR.graphsafe_set_state(Generator(seed, offset))
    try:
        yield
    finally:
        GENERATOR.graphsafe_set_state(before)


@hidden_from_dynamo
def _draw(kernel, keys, tensor, *args, generator=None):
    if generator is None and tensor.numel() > 1 and memory.is_on_gpu(tensor):
        GENERATOR.set_offset(GENERATOR.get_offset() + _INCREMENT)
        seed = hash((GENERATOR.initial_seed(), GENERATOR.get_offset())) % 2**32
        generator = torch.Generator().manual_seed(seed)
    return kernel.call_boxed(keys, tensor, *args, generator=generator)


def _let_checkpoints_rewind():
    """PyTorch saves and restores a GPU's generator only if it has found a real GPU."""

    def get_rng_state():
        return torch.get_rng_state(), GENERATOR.get_state()

    def set_rng_state(state):
        torch.set_rng_state(state[0])
        GENERATOR.set_state(state[1])

    overlay = types.ModuleType("torch")
    vars(overlay).update(vars(torch), get_rng_state=get_rng_state, set_rng_state=set_rng_state)
    torch.random.torch = torch.utils.checkpoint.torch = overlay


def _rand_like(like: torch.Tensor) -> torch.Tensor:
    return torch.rand_like(like)


_overrides = torch.library.Library("aten", "IMPL")


def install():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in _KERNELS:
            kernel = torch.library.get_kernel(f"aten::{name}", "CPU")
            _overrides.impl(name, functools.partial(_draw, kernel), "CPU", with_keyset=True)
    torch.library.custom_op("simulated::rand_like", _rand_like, mutates_args=())
    _let_checkpoints_rewind()
