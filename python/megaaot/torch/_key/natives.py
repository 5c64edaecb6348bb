"""Reads the objects that keep their values in C, where no instruction is seen to read them."""

import contextvars
import enum
import functools
import gc
import io
import logging
import operator
import pathlib
import pickle
import random
import sys
import threading
import types
import typing
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch

from megaaot.torch import _tensors
from megaaot.torch._digest import digest
from megaaot.torch._key import classes

HOST_DATA_MAX = 1 << 20

SCALARS = frozenset([type(None), bool, int, float, str, bytes, complex])
# These never change, and their repr says all of them.
SELF_EVIDENT: tuple[type, ...] = (
    *SCALARS,
    *(enum.Enum, range, pathlib.PurePath, type(...), type(NotImplemented)),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size),
)
# These can't affect a tensor.
INERT: tuple[type, ...] = (
    *(logging.Logger, logging.LoggerAdapter, type(threading.Lock()), type(threading.RLock())),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.CodeType),
    *(types.UnionType, types.GenericAlias, typing.TypeVar),
)
CACHED_FUNCTION = type(functools.cache(print))
BUILTINS = (
    *(types.BuiltinFunctionType, types.MethodWrapperType, types.MethodDescriptorType),
    *(types.WrapperDescriptorType, types.ClassMethodDescriptorType),
)
_VIEWS: tuple[type, ...] = (
    types.MappingProxyType,
    *(type(getattr({}, n)()) for n in ("keys", "values", "items")),
)
GETTERS = (operator.attrgetter, operator.itemgetter, operator.methodcaller)


class UnreadableError(Exception):
    """Its text says why, as the end of a sentence that begins "LINE uses NAME, "."""


def parts(value: Any) -> Mapping[str, Any] | None:
    """What a wrapper wraps, or None if it isn't one."""
    kind = type(value)
    if kind is types.MethodType:
        return {"function": value.__func__, "of": value.__self__}
    if issubclass(kind, BUILTINS):
        owner = getattr(value, "__self__", None)
        # pybind11 binds each of its functions to a capsule.
        is_free = owner is None or issubclass(type(owner), types.ModuleType | type)
        is_free = (
            is_free or "pybind11" in type(owner).__module__ or "Capsule" in type(owner).__name__
        )
        return None if is_free else {"name": value.__name__, "of": owner}
    if issubclass(kind, functools.partial):
        return {"function": value.func, "args": value.args, "keywords": value.keywords}
    if issubclass(kind, staticmethod | classmethod):
        return {"function": value.__func__}
    if issubclass(kind, property):
        return {"get": value.fget, "set": value.fset, "delete": value.fdel}
    if issubclass(kind, weakref.ref):
        return {"of": weakref.ref.__call__(value)}
    if kind in weakref.ProxyTypes:
        return {"of": getattr(getattr(value, "__repr__", None), "__self__", None)}
    if issubclass(kind, _VIEWS):
        return {"of": gc.get_referents(value)[0]}
    if kind is slice:
        return {"start": value.start, "stop": value.stop, "step": value.step}
    if kind in GETTERS:
        return {"of": value.__reduce__()[1]}
    return None


def generator_access(value: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]] | None:
    """How to get and set the state of a generator of random numbers, or None if it isn't one."""
    kind, numpy = type(value), sys.modules.get("numpy.random")
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return value.getstate, value.setstate
    if issubclass(kind, torch.Generator) or (numpy and issubclass(kind, numpy.RandomState)):
        return value.get_state, value.set_state
    if numpy and issubclass(kind, numpy.Generator | numpy.BitGenerator):
        bits = getattr(value, "bit_generator", value)
        return lambda: bits.state, functools.partial(setattr, bits, "state")
    return None


def _check_size(size: int) -> None:
    if size > HOST_DATA_MAX:
        raise UnreadableError(f"{size} bytes on the host, too many to check at each call")


def _host_tensor(tensor: torch.Tensor) -> str:
    _check_size(tensor.nbytes)
    values = repr(tensor.detach().flatten().tolist())
    shown = values if tensor.numel() == 1 else digest(values)
    return f"{_tensors.describe(tensor)} on the host {shown}"


class _Pickler(pickle.Pickler):
    def persistent_id(self, part: Any) -> Any:
        if isinstance(part, torch.Tensor):
            raise pickle.PicklingError("it holds a tensor")
        # A function is pickled by its name, which says nothing of its code.
        if type(part) is types.FunctionType and "<" in part.__qualname__:
            raise pickle.PicklingError("it holds a function")


def _pickled(value: Any) -> str:
    size = getattr(value, "nbytes", 0)
    _check_size(size if isinstance(size, int) else 0)
    pickler = _Pickler(file := io.BytesIO(), 4)
    # The memo records which equal parts are one object, and that differs between processes.
    pickler.fast = True
    try:
        pickler.dump(value)
    except Exception as error:
        raise UnreadableError("whose value megaaot can't read") from error
    _check_size(file.tell())
    is_number = getattr(value, "ndim", None) == 0
    return f"{value} {digest(file.getvalue())}" if is_number else digest(file.getvalue())


def text_of(value: Any) -> str:
    """Its value as things stand. Raises UnreadableError if there is no telling."""
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        return _host_tensor(value)
    if generator_access(value):
        raise UnreadableError("a generator of random numbers, of which a graph would keep one draw")
    if hasattr(kind, "__next__"):
        raise UnreadableError("an iterator, which a graph can't advance")
    if issubclass(kind, torch.jit.ScriptFunction):
        return digest(value.inlined_graph.str(False))
    if torch.distributed.is_available() and issubclass(kind, torch.distributed.ProcessGroup):
        return "a process group"
    base = classes.native_base(kind) or kind
    is_pytorchs = classes.label(base).startswith(("torch.", "pybind11_builtins."))
    is_handle = classes.label(kind).startswith("torch.") and "Storage" not in kind.__name__
    if is_pytorchs and is_handle and not issubclass(kind, torch.ScriptObject):
        # A `finfo` or an enumeration's member shows its value. The others are only handles.
        is_local = any(word in kind.__name__ for word in ("Stream", "Event", "DeviceProperties"))
        return "" if is_local or " at 0x" in (shown := repr(value)) else shown
    return _pickled(value)


def text_if_readable(value: Any) -> str | None:
    try:
        return text_of(value)
    except UnreadableError:
        return None


def context_value(variable: "contextvars.ContextVar[Any]") -> Any:
    try:
        return variable.get()
    except LookupError:
        return LookupError


def is_output_stream(value: object) -> bool:
    return any(value is one for one in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__))
