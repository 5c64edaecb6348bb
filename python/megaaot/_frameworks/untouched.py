"""Lets the check of the padding call a step's function plainly, and takes back its changes.

It searches what the function's owner holds, a few levels deep, and puts back each generator in
that. It also puts back the attributes of the nearest, and the lists and dicts in the owner's own.
The globals that the user's own functions and methods name are searched and put back too.
"""

import contextlib
import functools
import io
import random
import sys
import sysconfig
import types
from collections.abc import Iterator
from typing import Any

import torch

_NEAR, _DEPTH = 2, 6
_ITEMS_MAX = 64  # a longer container is taken to be data
_OPAQUE = (type, types.ModuleType, torch.Tensor, str, bytes)
_INSTALLED = ("<frozen ", *map(sysconfig.get_path, ("stdlib", "platstdlib")))


def _is_users(value: Any) -> bool:
    """Whether it is a function that is neither Python's, an installed package's nor megaaot's."""
    if type(value) is not types.FunctionType or str(value.__module__).startswith("megaaot."):
        return False
    file = value.__code__.co_filename
    return not file.startswith(_INSTALLED) and "-packages/" not in file


def _names_in(body: types.CodeType) -> set[str]:
    inner = (one for one in body.co_consts if isinstance(one, types.CodeType))
    return set(body.co_names).union(*map(_names_in, inner))


def _globals_of(value: Any) -> dict[str, Any]:
    """Those that a function of the user's names."""
    names = _names_in(value.__code__) & value.__globals__.keys() if _is_users(value) else ()
    return {name: value.__globals__[name] for name in names}


def _is_generator(value: Any) -> bool:
    numpy = sys.modules.get("numpy.random")
    others = (numpy.RandomState, numpy.Generator) if numpy else ()
    return issubclass(type(value), (torch.Generator, random.Random, *others))


def _held_by(value: Any) -> list[Any]:
    # By the real class, since a stand-in may claim to be a list.
    if issubclass(type(value), dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return list(items) if len(items) <= _ITEMS_MAX else []
    if isinstance(value, types.MethodType):
        return [value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.FunctionType):
        with contextlib.suppress(ValueError):
            captured = [cell.cell_contents for cell in value.__closure__ or ()]
            return [*captured, *_globals_of(value).values()]
    members = (one for kind in type(value).__mro__ for one in vars(kind).values())
    kept = (one for one in members if _is_users(one) or _is_generator(one))
    return [*_attributes(value).values(), *kept]


def _attributes(value: Any) -> dict[str, Any]:
    own: dict[str, Any] = vars(value) if type(value).__dictoffset__ else {}
    return own


def _reached(roots: tuple[Any, ...], depth: int) -> list[Any]:
    found: dict[int, Any] = {}
    level = list(roots)
    for _ in range(depth):
        new = {
            id(one): one for one in level if id(one) not in found and not isinstance(one, _OPAQUE)
        }
        found |= new
        level = [held for one in new.values() for held in _held_by(one)]
    return list(found.values())


def _restore(attributes: dict[str, Any], before: dict[str, Any]) -> None:
    for name in attributes.keys() - before.keys():
        del attributes[name]
    attributes.update(before)


def _keep_contents(container: Any, undo: contextlib.ExitStack, depth: int = _DEPTH) -> None:
    """Takes back what is added to a list or a small dict, and to those within them."""
    if not issubclass(type(container), list | dict):
        return
    if isinstance(container, list):
        undo.callback(container.__delitem__, slice(len(container), None))
    elif len(container) <= _ITEMS_MAX:
        undo.callback(_restore, container, dict(container))
    for one in _held_by(container) if depth else ():
        _keep_contents(one, undo, depth - 1)


def _keep_position(value: Any, undo: contextlib.ExitStack) -> None:
    numpy = sys.modules.get("numpy.random")
    if isinstance(value, torch.Generator) or (numpy and isinstance(value, numpy.RandomState)):
        undo.callback(value.set_state, value.get_state())
    elif numpy and isinstance(value, numpy.Generator):
        undo.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
    elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        undo.callback(value.setstate, value.getstate())
    elif isinstance(value, io.BufferedReader) and not value.closed and value.seekable():
        undo.callback(value.seek, value.tell())


@contextlib.contextmanager
def leaving_untouched(device: torch.device, *roots: Any) -> Iterator[None]:
    """Puts back the process's random generators, and what the `roots` hold."""
    modules = filter(None, [random, sys.modules.get("numpy.random")])
    shared = [torch.default_generator, *(module.random.__self__ for module in modules)]
    reached = _reached(roots, _DEPTH)
    with contextlib.ExitStack() as undo:
        undo.callback(torch.cuda.set_rng_state, torch.cuda.get_rng_state(device), device)
        for one in [*shared, *reached]:
            _keep_position(one, undo)
            if named := _globals_of(one):
                undo.callback(one.__globals__.update, named)
        for own in map(_attributes, _reached(roots, _NEAR)):
            undo.callback(_restore, own, dict(own))
        for one in (one for root in roots for one in _attributes(root).values()):
            _keep_contents(one, undo)
        yield
