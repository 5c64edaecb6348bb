"""Finds where a captured graph reads each generator's seed and offset, and how far it advances.

PyTorch has no public interface that says where, and its releases differ in when they allocate the
two words and from which pool. But all fill them in before a replay, first the seed and then the
offset, and older ones also as a capture begins. So each generator gets a seed that can be
recognised, and the fills are watched. With that seed, a step that sets one of its own also fails
the capture.
"""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from megaaot._errors import UsageError
from megaaot.torch import _compat
from megaaot.torch._compat import generator_errors, graphs, rnn
from megaaot.torch._engine.draws import quietly

_FIRST_SEED = 0x5EED5EED
UNREACHABLE_GENERATOR = (
    "it draws from a generator that a later process couldn't find; keep the generator in a "
    "variable or an attribute, and don't vouch for it"
)


class Counter(NamedTuple):
    """The addresses of a seed and an offset, and how much of the offset a launch uses up."""

    seed: int
    offset: int
    increment: int


class _Fills(_compat.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.log: list[tuple[Any, int]] = []  # each value, and its address

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.fill_.Scalar:
            self.log.append((args[1], args[0].data_ptr()))
        return func(*args, **(kwargs or {}))

    def places(self) -> dict[Any, tuple[int, int]]:
        """By seed, its address and its offset's."""
        pairs = zip(self.log[::2], self.log[1::2], strict=False)
        return {seed: (seed_at, offset_at) for (seed, seed_at), (_, offset_at) in pairs}


class Counters:
    """Serves one capture. The default generator comes first, and all are given other seeds."""

    def __init__(self, generators: Sequence[torch.Generator]) -> None:
        self.device = generators[0].device
        self.is_restored = False  # whether the code gave the default generator an earlier state
        self._by_seed = dict(enumerate(generators, _FIRST_SEED))
        # A replay skips a generator that ends where it began, though the graph may draw from it.
        self.at_begin = _Fills()

    def new_graph(self) -> Any:
        """A graph that is ready to capture draws from these generators."""
        for seed, generator in self._by_seed.items():
            quietly(generator).manual_seed(seed)
        return graphs.new_graph(list(self._by_seed.values()))

    def noting_restores(self) -> contextlib.AbstractContextManager[None]:
        return rnn.noting_restores(lambda: setattr(self, "is_restored", True))

    def find(self, graph: Any) -> list[Counter]:
        """Replays the graph, and returns each generator's counter. The addresses may be 0 for one
        that doesn't advance."""
        if any(one.initial_seed() != seed for seed, one in self._by_seed.items()):
            raise UsageError(
                "the step leaves a generator with another's state, through graphsafe_set_state, "
                "which a graph can't do; set it back inside the step"
            )
        with _Fills() as fills:
            graph.replay()
        places = fills.places()
        increments = {seed: one.get_offset() for seed, one in self._by_seed.items()}
        if any(increment and seed not in places for seed, increment in increments.items()):
            raise UsageError(
                f"the step draws random numbers, and PyTorch {torch.__version__} seeds a graph "
                "in a way that this megaaot doesn't know; upgrade megaaot"
            )
        # Later releases let a capture draw from any generator, so a stranger shows only here. A
        # copy of one of ours has the same seed, and so is found by the count.
        if places.keys() - increments.keys() or len(fills.log) > 2 * len(places):
            raise UsageError(
                f"the step can't be captured: {UNREACHABLE_GENERATOR}. If a compiled checkpoint "
                f"repeats the draw, set {generator_errors.NO_COMPILERS_GENERATORS}"
            )
        places = self.at_begin.places() | places
        found = []
        for seed, increment in increments.items():
            seed_at, offset_at = places.get(seed, (0, 0))
            found.append(Counter(seed_at, offset_at, increment))
        return found
