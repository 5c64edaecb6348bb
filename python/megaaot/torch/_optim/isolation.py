"""Keeps a dry run of an optimizer from touching anything but its own copy.

Its tensors have no memory, so a kernel that PyTorch doesn't dispatch would write through a null
pointer. And a count in a global would be one step ahead for the rest of the run. So the run is
stopped before such a kernel, and what it changes of the user's objects is put back.
"""

import collections
import contextlib
import dis
import operator
import random
import sys
import types
import warnings
from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch

from megaaot.torch._calls.names import has_borrowed_module
from megaaot.torch._compat import optim

_OWN = frozenset(["torch", "megaaot", *sys.stdlib_module_names]) - {"__main__"}
_DEPTH = 3


class UnfitError(BaseException):
    """The optimizer can't be in a graph. The text goes on from "since". It is no Exception, which
    the optimizer's own code might catch."""


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def _contents(holder: Any) -> list[Any]:
    return list(chain.from_iterable(holder.items()) if isinstance(holder, dict) else holder)


def _put_back(holder: Any, contents: list[Any]) -> None:
    holder.clear()
    if isinstance(holder, dict):
        holder.update(dict(zip(contents[::2], contents[1::2], strict=True)))
    else:
        (holder.extend if isinstance(holder, list) else holder.update)(contents)


def _is_users(kind: type) -> bool:
    return _package(kind.__module__) not in _OWN or has_borrowed_module(kind)


def _changes_unseen(value: Any) -> bool:
    """Whether using it can change it in C, where nothing could put it back."""
    kind = type(value)
    if issubclass(kind, torch.Generator):
        return bool(value.device.type == "cpu")
    is_stateful = issubclass(kind, random.Random | collections.deque | Iterator)
    return is_stateful or kind.__module__.startswith("numpy.random")


class _Watch:
    def __init__(self, handler: types.CodeType) -> None:
        self._handler, self._handling = handler, False
        self._seen: set[types.CodeType] = set()
        self._saved: dict[int, tuple[Any, list[Any]]] = {}
        self._caches: dict[Any, int] = {}  # cached functions, each with its count of misses
        self._classes: dict[type, dict[str, Any]] = {}

    def save(self, value: Any, depth: int = _DEPTH) -> None:
        """Saves what a container, a class or an object of the user's holds."""
        kind = type(value)
        if id(value) in self._saved or not depth:
            return
        if _changes_unseen(value):
            raise UnfitError(f"it may use a {kind.__name__}, which has a state of its own")
        if hasattr(kind, "cache_info"):
            self._caches.setdefault(value, value.cache_info().misses)
        if issubclass(kind, dict | list | set):
            self._saved[id(value)] = value, _contents(value)
            inner = self._saved[id(value)][1]
        elif issubclass(kind, type):
            bases = [base for base in value.__mro__ if _is_users(base)]
            inner = [one for base in bases for one in self._save_class(base)]
        elif issubclass(kind, types.ModuleType):
            is_users = _package(value.__name__) not in _OWN
            self.save(vars(value), int(is_users))
            return
        else:
            is_users = kind is types.SimpleNamespace or _is_users(kind)
            inner = [getattr(value, "__dict__", None)] if is_users else []
        for one in inner:
            self.save(one, depth - 1)

    def _save_class(self, kind: type) -> list[Any]:
        return list(self._classes.setdefault(kind, dict(vars(kind))).values())

    def restore(self) -> bool:
        """Returns whether anything had changed."""
        # What one has kept may be a tensor with no values.
        for cache, misses in self._caches.items():
            if cache.cache_info().misses != misses:
                cache.cache_clear()
        has_changed = False
        for holder, contents in self._saved.values():
            now = _contents(holder)
            if len(now) != len(contents) or not all(map(operator.is_, now, contents)):
                _put_back(holder, contents)
                has_changed = True
        for kind, members in self._classes.items():
            for name in vars(kind).keys() - members.keys():
                delattr(kind, name)
                has_changed = True
            for name in (one for one in members if vars(kind).get(one) is not members[one]):
                setattr(kind, name, members[name])
                has_changed = True
        return has_changed

    def _start(self, frame: types.FrameType) -> None:
        """Saves all that a function of the user's names, before it first runs."""
        body, scope = frame.f_code, frame.f_globals
        for one in dis.get_instructions(body):
            is_outer = one.opname == "STORE_DEREF" and one.argval in body.co_freevars
            if is_outer or one.opname == "STORE_GLOBAL":
                raise UnfitError(f"it assigns {one.argval}, which isn't its own")
        for value in (*map(scope.get, body.co_names), *map(frame.f_locals.get, body.co_freevars)):
            self.save(value)

    def on_event(self, frame: types.FrameType, event: str, argument: Any) -> None:
        if frame.f_code is self._handler:
            self._handling = event != "return"
        if self._handling or event not in ("call", "c_call"):
            return
        body, module = frame.f_code, frame.f_globals.get("__name__")
        if event == "c_call":
            is_foreign = _package(argument.__module__ or "torch") not in _OWN | {"numpy"}
            if is_foreign or argument.__name__ == "data_ptr":
                raise UnfitError(f"it calls {argument.__name__}, whose work PyTorch can't see")
        elif (module, body.co_name) == optim.OPERATOR_CALL or _package(module) == "triton":
            caller = frame.f_back.f_globals.get("__name__") if frame.f_back else None
            if _package(caller) not in _OWN:
                raise UnfitError("it launches kernels of its own")
        elif body not in self._seen:
            self._seen.add(body)
            if _package(module) not in _OWN:
                self._start(frame)


def _generators() -> list[Any]:
    numpy = sys.modules.get("numpy")
    return [random.getstate(), torch.get_rng_state(), numpy and numpy.random.get_state()]


def _restore_generators(before: list[Any]) -> bool:
    """Returns whether any had moved."""
    python, pytorch, numpy = _generators()
    has_moved = python != before[0] or not torch.equal(pytorch, before[1])
    random.setstate(before[0])
    torch.set_rng_state(before[1])
    if before[2]:
        has_moved |= numpy[2:] != before[2][2:]
        sys.modules["numpy"].random.set_state(before[2])
    return has_moved


@contextlib.contextmanager
def isolated(shared: list[Any], handler: Any) -> Iterator[None]:
    """Goes around the step. `shared` are the objects that the copy has in common with the
    optimizer, and `handler` is the function beneath which operators run."""
    watch = _Watch(getattr(handler, "__wrapped__", handler).__code__)
    for value in shared:
        watch.save(value)
    generators, profiler = _generators(), sys.getprofile()
    with (
        warnings.catch_warnings(),
        optim.without_global_hooks(),
        torch.compiler.set_stance("force_eager"),
    ):
        warnings.simplefilter("ignore")
        sys.setprofile(watch.on_event)
        try:
            yield
        finally:
            sys.setprofile(profiler)
            has_drawn, has_changed = _restore_generators(generators), watch.restore()
    if has_drawn or has_changed:
        what = "draws random numbers on the host" if has_drawn else "changes objects beside its own"
        raise UnfitError(f"it {what}")
