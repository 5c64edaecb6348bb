"""Random numbers that follow a seed and an offset, as a GPU's do.

Every device is "cpu" here, so the size tells two kinds of draw apart: one number, such as a coin,
is drawn on the host, and more are drawn on the GPU. `Generator` stands for torch.Generator("cuda").
"""

import contextlib
import ctypes
import functools
import types
import warnings
import weakref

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
SEEK = "simulated.seek.default"


class _State:
    """What `graphsafe_get_state` shares. During a capture the offset counts from the graph's."""

    def __init__(self, seed, offset):
        self.seed, self.offset = seed, offset
        self.words = None  # where a graph reads the seed and the offset, once it is registered

    def fill(self):
        self.words[0].fill_(self.seed)
        self.words[1].fill_(self.offset)


def _refuse_in_capture(what):
    if Counters.capturing:
        raise RuntimeError(f"Cannot call CUDAGeneratorImpl::{what} during CUDA graph capture")


# The dispatcher gives a kernel another Python object for the same generator.
_by_implementation = weakref.WeakValueDictionary()


class Generator(torch.Generator):
    __module__ = torch.Generator.__module__  # or the key would take it for a tool's object

    def __new__(cls, *_):
        return super().__new__(cls)

    def __init__(self, seed=0, offset=0, state=None):
        if state is None:
            _refuse_in_capture("CUDAGeneratorImpl")
        self._state = state or _State(seed, offset)
        self.is_rnn_stale = True  # see rnn.py
        _by_implementation[self._cdata] = self

    def initial_seed(self):
        return self._state.seed

    def get_offset(self):
        _refuse_in_capture("get_offset")
        return self._state.offset

    def set_offset(self, offset):
        _refuse_in_capture("set_offset")
        self._state.offset, self.is_rnn_stale = offset, True

    def manual_seed(self, seed):
        if seed != self._state.seed:
            _refuse_in_capture("set_current_seed")
        if not Counters.capturing:
            self._state.seed, self._state.offset, self.is_rnn_stale = seed, 0, True
        return self

    def get_state(self):
        words = self._state.seed, self._state.offset
        return memory.on_host(torch.tensor(words, dtype=torch.uint64))

    def set_state(self, state):
        seed, offset = state.tolist()
        self.manual_seed(seed)._state.offset = offset

    def clone_state(self):
        return Generator(self._state.seed, self._state.offset)

    def graphsafe_get_state(self):
        return Generator(None, None, self._state)

    def graphsafe_set_state(self, other):
        self._state = other._state


def is_on_gpu(generator):
    return isinstance(generator, Generator)


def _state_for(generator):
    """The state that a draw with this argument advances, or None if it is one of the host's."""
    source = GENERATOR if generator is None else _by_implementation.get(generator._cdata)
    return source and source._state


class Counters:
    """The generators that are registered with one graph."""

    capturing = None  # those of the graph that is being captured

    # As from PyTorch 2.14: a generator is registered by its first draw, in no pool of ours.
    is_lazy = torch.__version__ >= "2.14"

    def __init__(self):
        self._states, self._starts = [], []

    def register(self, generator):
        if not self.is_lazy:
            self._add(generator._state)

    def _add(self, state):
        state.words = [torch.empty((), dtype=torch.int64) for _ in ("seed", "offset")]
        self._states.append(state)

    def _start(self, state):
        if state not in self._states:
            with memory.allocating_from(None):
                self._add(state)
        self._starts.append(state.offset)
        state.offset = 0

    def begin(self):
        for state in self._states or [GENERATOR._state]:
            self._start(state)
            if not self.is_lazy:
                state.fill()
        Counters.capturing = self

    def note(self, graph, func, kwargs):
        """Ahead of an operator that may draw, adds a node that moves the default generator to where
        that draws from. Returns the operator's keywords without its generator."""
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return kwargs
        state = _state_for(kwargs.get("generator"))
        if self.is_lazy and state and state not in self._states:
            self._start(state)
        if state not in self._states:
            raise RuntimeError(
                "Attempt to increase offset for a CUDA generator not in capture mode"
            )
        addresses = [word.data_ptr() for word in state.words]
        graph.nodes.append((SEEK, False, (*addresses, state.offset), {}, {}))
        return {name: None if name == "generator" else one for name, one in kwargs.items()}

    def end(self, graph):
        """Also tells the graph of the default generator's counter, which the library writes."""
        Counters.capturing = None
        self._increments = [state.offset for state in self._states]
        for state, start in zip(self._states, self._starts, strict=True):
            state.offset = start
        graph.increment = self._increments[0]
        if graph.increment:
            graph.counter = [word.data_ptr() for word in self._states[0].words]

    def replay(self):
        for state, increment in zip(self._states, self._increments, strict=True):
            if increment:
                state.fill()
            state.offset += increment

    def release(self):
        for state in self._states:
            state.words = None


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
    state = _state_for(generator)
    if state and (generator is not None or (tensor.numel() > 1 and memory.is_on_gpu(tensor))):
        state.offset += _INCREMENT
        generator = torch.Generator().manual_seed(hash((state.seed, state.offset)) % 2**32)
    return kernel.call_boxed(keys, tensor, *args, generator=generator)


def _let_checkpoints_rewind():
    """PyTorch saves and restores a GPU's generator only if it has found a real GPU."""

    def get_rng_state():
        return torch.get_rng_state(), GENERATOR.get_state()

    def set_rng_state(state):
        torch.set_rng_state(state[0])
        torch.cuda.set_rng_state(state[1])

    overlay = types.ModuleType("torch")
    vars(overlay).update(vars(torch), get_rng_state=get_rng_state, set_rng_state=set_rng_state)
    torch.random.torch = torch.utils.checkpoint.torch = overlay


def _rand_like(like: torch.Tensor) -> torch.Tensor:
    return torch.rand_like(like)


def _seek(seed_at: int, offset_at: int, further: int) -> None:
    seed, offset = (ctypes.c_uint64.from_address(at).value for at in (seed_at, offset_at))
    GENERATOR.graphsafe_set_state(Generator(seed, offset + further))


_overrides = torch.library.Library("aten", "IMPL")


def install():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in _KERNELS:
            kernel = torch.library.get_kernel(f"aten::{name}", "CPU")
            _overrides.impl(name, functools.partial(_draw, kernel), "CPU", with_keyset=True)
    torch.library.custom_op("simulated::rand_like", _rand_like, mutates_args=())
    torch.library.custom_op("simulated::seek", _seek, mutates_args=())
    _let_checkpoints_rewind()
