"""The small work on the host that each launch does again: coins, and what is to be uploaded.

A recording stores it as a list of operations. Each is [kind, name, operands], and its result is
known by its place in the list. Operands are trees of `values`, in which ["result", N] is an earlier
result and ["object", PATH] is an object of the reading.
"""

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from megaaot.torch._engine.assumptions import UnmetError
from megaaot.torch._key import natives, values
from megaaot.torch._tensors import Tensors

Operation = list[Any]  # JSON
# By an input's name: the tensor on the host, and whether the step would have waited for its copy.
Uploads = dict[str, tuple[torch.Tensor, bool]]

# What may be done to a number that was drawn, by name.
ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    **{"==": operator.eq, "!=": operator.ne, "+": operator.add, "-": operator.sub},
    **{"*": operator.mul, "/": operator.truediv, "int": int, "round": round, "bool": bool},
}


def function_of(kind: str, name: str) -> Callable[..., Any]:
    if kind == "operator":
        found: Callable[..., Any] = operator.attrgetter(name)(torch.ops)
        return found
    if kind == "method":
        return lambda owner, *args, **kwargs: getattr(owner, name)(*args, **kwargs)
    return ARITHMETIC[name]


def generators_of(trees: list[values.Tree], objects: Mapping[str, Any]) -> list[Any]:
    return [values.decode(tree, {"object": objects.__getitem__}) for tree in trees]


@contextlib.contextmanager
def rewinding(generators: Sequence[Any], always: bool = False) -> Iterator[None]:
    """Puts the generators back if an error is raised meanwhile, or else in any case."""
    accesses = filter(None, map(natives.generator_access, generators))
    saved = [(put, get()) for get, put in accesses]
    try:
        yield
        saved = saved if always else []
    finally:
        for put, state in saved:
            put(state)


def run(work: list[Operation], objects: Mapping[str, Any], arguments: Tensors) -> Uploads:
    """Does the work, and raises UnmetError at the first answer that isn't the assumed one."""
    results: list[Any] = []
    uploads: Uploads = {}
    known: dict[str, Callable[..., Any]] = {
        "result": results.__getitem__,
        "object": objects.__getitem__,
        "argument": arguments.__getitem__,
        "part": lambda number, index: results[number][index],
    }
    for kind, name, operands in work:
        args, kwargs = values.decode(operands, known)
        result = None
        if kind == "assume" and repr(args[0]) != repr(args[1]):
            raise UnmetError(name, args[0])
        if kind == "upload":
            # Later work may change a tensor of the call's own.
            uploads[name] = (args[0].clone() if kwargs["is_own"] else args[0]), kwargs["waits"]
        elif kind == "constant":
            result = args[0]
        elif kind != "assume":
            result = function_of(kind, name)(*args, **kwargs)
        results.append(result)
    return uploads
