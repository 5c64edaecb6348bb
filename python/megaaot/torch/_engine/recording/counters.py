"""Finds where a captured graph reads each generator's seed and offset, and how far it advances.

PyTorch has no interface that says where. But it fills both in as a capture begins and before each
replay, first the seed and then the offset. So each generator gets a seed that can be recognised,
and the fills are watched. With that seed, a step that sets one of its own also fails the capture.
"""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from megaaot._errors import UsageError
from megaaot.torch import _compat
from megaaot.torch._compat import rnn
from megaaot.torch._engine.draws import quietly

_FIRST_SEED = 0x5EED5EED


class Counter(NamedTuple):
    """The addresses of a seed and an offset, and how much of the offset a launch uses up."""

    seed: int
    offset: int
    increment: int


class _Fills(_compat.TorchDispatchMode):
    def __init__(self, log: list[tuple[Any, int]]) -> None:
        super().__init__()
        self._log = log

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.fill_.Scalar:
            self._log.append((args[1], args[0].data_ptr()))
        return func(*args, **(kwargs or {}))


class Counters:
    """Serves one capture. The default generator comes first, and all are given other seeds."""

    def __init__(self, generators: Sequence[torch.Generator]) -> None:
        self.device = generators[0].device
        self.is_restored = False  # whether the code gave the default generator an earlier state
        self._by_seed = dict(enumerate(generators, _FIRST_SEED))
        self._fills: list[tuple[Any, int]] = []  # each value, and its address

    def register(self, graph: Any) -> None:
        for seed, generator in self._by_seed.items():
            quietly(generator).manual_seed(seed)
            graph.register_generator_state(generator)

    def watching(self) -> _Fills:
        return _Fills(self._fills)

    def noting_restores(self) -> contextlib.AbstractContextManager[None]:
        return rnn.noting_restores(lambda: setattr(self, "is_restored", True))

    def find(self, graph: Any) -> list[Counter]:
        """Replays the graph, and returns each generator's counter. The default one's has no
        addresses unless it advances."""
        if any(one.initial_seed() != seed for seed, one in self._by_seed.items()):
            raise UsageError(
                "the step leaves a generator with another's state, through graphsafe_set_state, "
                "which a graph can't do; set it back inside the step"
            )
        with self.watching():
            graph.replay()
        places = {value: (at, then) for (value, at), (_, then) in itertools.pairwise(self._fills)}
        found = []
        for seed, generator in self._by_seed.items():
            increment = generator.get_offset()
            if seed not in places and (increment or seed != _FIRST_SEED):
                raise UsageError(
                    f"the step draws random numbers, and PyTorch {torch.__version__} seeds a graph "
                    "in a way that this megaaot doesn't know; upgrade megaaot"
                )
            found.append(Counter(*places.get(seed, (0, 0)), increment))
        return found
