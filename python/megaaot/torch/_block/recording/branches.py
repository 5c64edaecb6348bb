"""Lets one backward graph serve whichever of a block's outputs get a gradient.

Autograd doesn't run the nodes that lie only behind outputs without one. A graph runs them all, on
zeros, and zero times infinity is NaN. So what such a branch hands on to the rest of the pass goes
through a gate, which gives zeros unless a flag on the GPU says that the branch had a gradient.
"""

import collections
import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from megaaot.torch._block.note import Tie

# Nodes with several results, for which PyTorch itself takes a missing gradient as zeros.
_FILLING = ("Split", "UnsafeSplit", "Unbind", "CudnnRnn", "MkldnnRnn", "ThnnFused")


def nodes_behind(tensor: torch.Tensor) -> Iterator[tuple[Any, int]]:
    """Each node that the tensor's gradient reaches, with the place of the result that it is for."""
    first = torch.autograd.graph.get_gradient_edge(tensor)
    edges: list[tuple[Any, int]] = [(first.node, first.output_nr)]
    seen = set()
    while edges:
        edge = edges.pop()
        if edge[0] is not None and edge not in seen:
            seen.add(edge)
            edges += edge[0].next_functions
            yield edge


def _feeders(outputs: Mapping[str, torch.Tensor]) -> dict[Any, dict[int, set[str]]]:
    """For each node and each of its results, the outputs whose gradients reach it."""
    found: dict[Any, dict[int, set[str]]] = collections.defaultdict(dict)
    for name, tensor in outputs.items():
        for node, place in nodes_behind(tensor):
            found[node].setdefault(place, set()).add(name)
    return found


def _gate(flags: list[torch.Tensor], places: list[int], gradients: Any, _: Any) -> Any:
    is_open, gated = functools.reduce(torch.logical_or, flags), list(gradients)
    for place in places:
        if gated[place] is not None and gated[place].layout == torch.strided:
            gated[place] = torch.where(is_open, gated[place], 0)
    return tuple(gated)


def add_gates(outputs: Mapping[str, torch.Tensor], flags: torch.Tensor) -> None:
    """Puts a gate wherever a branch joins another. `flags` has one for each output, in order."""
    fed = {node: set().union(*results.values()) for node, results in _feeders(outputs).items()}
    for node, names in fed.items():
        following = [one for one, _ in node.next_functions]
        places = [place for place, one in enumerate(following) if fed.get(one, names) != names]
        if places:
            own = [flags[place] for place, name in enumerate(outputs) if name in names]
            node.register_hook(functools.partial(_gate, own, places))


def _probe(node: Any, filling: set[Any]) -> None:
    """Holds a gradient back from a custom function, and adds its node to `filling` if zeros arrive
    instead. That is the default, and PyTorch has no way to ask whether it was switched off."""
    held: list[Any] = []

    def hold_back(gradients: Any) -> Any:
        held.extend(gradients)
        return (None,) * len(gradients)

    def apply(*arrived: Any) -> Any:
        del node.apply, node.apply_boxed
        pairs = list(zip(held, arrived, strict=True))
        if all(real is None or one is not None for real, one in pairs):
            filling.add(node)
        return node.apply(*(one if real is None else real for real, one in pairs))

    node.register_prehook(hold_back)
    node.apply = apply
    # Later releases call this for compiled code, and their `apply` puts the gradients in a list.
    node.apply_boxed = lambda arrived: apply(*arrived)


@contextlib.contextmanager
def finding_ties(outputs: Mapping[str, torch.Tensor]) -> Iterator[list[Tie]]:
    """Goes around the outputs' backward pass, and fills the list in at the end."""
    shared = {
        node: sorted(map(sorted, results.values()))
        for node, results in _feeders(outputs).items()
        if len({*map(frozenset, results.values())}) > 1 and not node.name().startswith(_FILLING)
    }
    ties: list[Tie] = []
    filling: set[Any] = set()
    for node in shared:
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            _probe(node, filling)
    yield ties
    ties += [(node.name(), feeders) for node, feeders in shared.items() if node not in filling]
