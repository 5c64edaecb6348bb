"""The arithmetic that an optimizer does on the host, as data that a later process can run.

A program is a list of nodes, and the numbers of those that are its results. A node is

    ["const", value]            a number from the optimizer's code
    ["read", optimizer, entry]  a setting or a count, as it is before the call
    [operation, node, ...]      a function of earlier nodes

An operation is a name in Python's `operator` or `math`, or else "NAME TYPE ...": a function of
PyTorch's on scalar tensors of those types, where "number" stands for one of Python's. So every
result is rounded as it is in the plain step.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from megaaot.torch import _compat

Node = list[Any]
Program = list[Any]  # JSON: the nodes, and the results
Read = Callable[[str, list[Any]], Any]  # is given an optimizer's name and an entry

CONST, READ, NUMBER = "const", "read", "number"
EMPTY: Program = [[], []]
ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
MATH = ("sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tanh")


def scalar(value: Any, dtype: torch.dtype) -> torch.Tensor:
    with _compat.without_modes():
        return torch.scalar_tensor(value, dtype=dtype, device="cpu")


# The counts of an optimizer's parameters are mostly equal, and so is all that follows from them.
@functools.lru_cache(maxsize=256, typed=True)
def _on_tensors(operation: str, *values: Any) -> Any:
    name, *types = operation.split()
    with _compat.without_modes():
        operands = [
            value if kind == NUMBER else scalar(value, getattr(torch, kind))
            for value, kind in zip(values, types, strict=True)
        ]
        return (operands[0] if name == "cast" else getattr(torch, name)(*operands)).item()


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in (*ARITHMETIC, *COMPARISONS, "neg", "abs")},
    **{name: getattr(math, name) for name in MATH},
}


def function_of(operation: str) -> Callable[..., Any]:
    return _FUNCTIONS.get(operation) or functools.partial(_on_tensors, operation)


def operands_of(node: Node) -> list[int]:
    return [] if node[0] in (CONST, READ) else node[1:]


def extract(nodes: list[Node], results: list[int]) -> Program:
    """The program that works out these results, and nothing else."""
    needed = set(results)
    for number in reversed(range(len(nodes))):
        if number in needed:
            needed.update(operands_of(nodes[number]))
    new = {old: number for number, old in enumerate(sorted(needed))}
    kept = [nodes[old] for old in new]
    renumbered = [
        [node[0], *map(new.get, node[1:])] if operands_of(node) else node for node in kept
    ]
    return [renumbered, [new[old] for old in results]]


def reads_of(program: Program) -> list[Node]:
    """The optimizer and the entry of each read."""
    return [node[1:] for node in program[0] if node[0] == READ]


def runner(program: Program, read: Read) -> Callable[[], list[Any]]:
    """Makes a function that gives the program's results."""
    nodes, results = program
    start = [node[1] if node[0] == CONST else None for node in nodes]
    reads = [(number, *node[1:]) for number, node in enumerate(nodes) if node[0] == READ]
    steps = [
        (number, function_of(node[0]), node[1], node[2] if len(node) > 2 else None)
        for number, node in enumerate(nodes)
        if operands_of(node)
    ]

    def run() -> list[Any]:
        values = start.copy()
        for number, optimizer, entry in reads:
            values[number] = read(optimizer, entry)
        for number, function, a, b in steps:
            values[number] = function(values[a]) if b is None else function(values[a], values[b])
        return [values[number] for number in results]

    return run
