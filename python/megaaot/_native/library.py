"""libmegaaot_aot through ctypes. megaaot.h and megaaot_aot.h are the manual of these calls."""

import ctypes
import functools
import os
from collections.abc import Sequence
from ctypes import POINTER, c_char_p, c_double, c_int, c_int64, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

from megaaot._errors import BY_STATUS, MachineError


class Layout(NamedTuple):
    """A tensor as the library sees it. Strides count elements."""

    name: str
    role: str
    type: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    address: int = 0
    bytes: int = 0


class CTensor(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("role", c_char_p),
        ("type", c_char_p),
        ("rank", c_size_t),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("data", c_void_p),
        ("bytes", c_size_t),
    )

    def layout(self) -> Layout:
        words = (self.name.decode(), self.role.decode(), self.type.decode())
        shape, strides = tuple(self.shape[: self.rank]), tuple(self.strides[: self.rank])
        return Layout(*words, shape, strides, self.data or 0, self.bytes)


def c_tensors(layouts: Sequence[Layout]) -> "ctypes.Array[CTensor]":
    # A model has few shapes, and ctypes is slow to make an array.
    @functools.cache
    def numbers(values: tuple[int, ...]) -> Any:
        return ctypes.cast((c_int64 * len(values))(*values), POINTER(c_int64))

    array = (CTensor * len(layouts))()
    for tensor, layout in zip(array, layouts, strict=True):
        tensor.name, tensor.role = layout.name.encode(), layout.role.encode()
        tensor.type, tensor.rank = layout.type.encode(), len(layout.shape)
        tensor.shape, tensor.strides = numbers(layout.shape), numbers(layout.strides)
        tensor.data = layout.address
    return array


class Call(ctypes.Structure):
    _fields_ = (("graph", c_char_p), ("round", c_int), ("is_first", c_int), ("seed", c_uint64))


class CGradient(ctypes.Structure):
    _fields_ = (("type", c_char_p), ("bytes", c_size_t), ("bucket", c_size_t), ("offset", c_size_t))


class CCollective(ctypes.Structure):
    _fields_ = (
        ("operation", c_char_p),
        ("type", c_char_p),
        ("data", c_void_p),
        ("bytes", c_size_t),
        ("communicator", c_char_p),
        ("contents", c_char_p),
    )


CallFunction = ctypes.CFUNCTYPE(c_int, POINTER(Call), c_void_p)
ReadFunction = ctypes.CFUNCTYPE(c_int, c_char_p, c_void_p, c_void_p)
EventCallback = ctypes.CFUNCTYPE(None, c_char_p, c_char_p, c_void_p)
EnvCallback = ctypes.CFUNCTYPE(None, c_char_p, c_char_p, c_char_p, c_void_p)

_HANDLE, _OUT, _TEXT = c_void_p, POINTER(c_void_p), c_char_p

# These return a status, which is raised.
_CHECKED: dict[str, tuple[Any, ...]] = {
    "apply_env_defaults": (EnvCallback, c_void_p),
    "arena_move": (_HANDLE, c_size_t, _OUT),
    "arena_release_scratch": (_HANDLE,),
    "arena_reserve": (c_int, POINTER(CTensor), c_size_t, c_size_t, _OUT),
    "communicator_check": (_HANDLE,),
    "communicator_from_id": (c_void_p, c_int, c_int, c_double, _OUT),
    "find_graph": (_HANDLE, _TEXT, _OUT),
    "find_tensor": (_HANDLE, _TEXT, POINTER(POINTER(CTensor))),
    "launch": (_HANDLE, c_void_p),
    "load": (_HANDLE, _OUT),
    "make_id": (c_void_p,),
    "mark_cut": (_HANDLE, POINTER(CTensor), c_size_t, c_size_t, c_void_p),
    "mark_join": (_HANDLE, c_void_p),
    "mark_ready": (_HANDLE, POINTER(CCollective), c_size_t, c_void_p),
    "meet": (_HANDLE, _TEXT, c_double),
    "pack_buckets": (POINTER(CGradient), c_size_t, c_size_t, c_size_t, c_size_t, c_int),
    "record_begin": (_HANDLE, _HANDLE, _OUT),
    "record_constant": (_HANDLE, c_void_p, c_size_t),
    "record_finish": (_HANDLE, CallFunction, CallFunction, c_void_p),
    "record_free": (_HANDLE,),
    "record_gradients": (_HANDLE,),
    "record_graph": (_HANDLE, _TEXT, c_void_p),
    "record_note": (_HANDLE, _TEXT, _TEXT),
    "record_random": (_HANDLE, c_void_p, c_void_p, c_uint64),
    "record_reads": (_HANDLE, _TEXT),
    "record_tensor": (_HANDLE, POINTER(CTensor), c_size_t),
    "request_bool": (_HANDLE, _TEXT, c_int),
    "request_communicator": (_HANDLE, _TEXT, _HANDLE),
    "request_dim": (_HANDLE, _TEXT, c_int64),
    "request_float": (_HANDLE, _TEXT, c_double),
    "request_from_arena": (_TEXT, _TEXT, c_size_t, _HANDLE, _OUT),
    "request_int": (_HANDLE, _TEXT, c_int64),
    "request_on_event": (_HANDLE, EventCallback, c_void_p),
    "request_option": (_HANDLE, _TEXT, _TEXT),
    "request_reader": (_HANDLE, ReadFunction, c_void_p),
    "request_saved_area": (_HANDLE, c_int),
    "request_string": (_HANDLE, _TEXT, _TEXT),
    "watch_modules": (),
    "write_tensor": (_HANDLE, _TEXT, c_void_p, c_size_t, c_void_p),
}

# The first of each is the type of the result.
_PLAIN: dict[str, tuple[Any, ...]] = {
    "arena_free": (None, _HANDLE),
    "bundle_key": (_TEXT, _HANDLE),
    "bundle_note": (_TEXT, _HANDLE, _TEXT),
    "communicator_free": (None, _HANDLE),
    "last_error": (_TEXT,),
    "random_offset": (c_uint64, _HANDLE),
    "request_free": (None, _HANDLE),
    "saved_alloc": (c_void_p, c_size_t, c_int, c_void_p),
    "set_random": (None, _HANDLE, c_uint64, c_uint64),
    "should_record": (c_int, _HANDLE),
    "stop_watching": (None,),
    "unload": (None, _HANDLE),
}


def library_path() -> str:
    """In MEGAAOT_LIBRARY, in this package, or on the library path."""
    name = "libmegaaot_aot.so.1"
    packaged = Path(__file__).parents[1] / "lib" / name
    return os.environ.get("MEGAAOT_LIBRARY") or (str(packaged) if packaged.exists() else name)


def last_error() -> str:
    message: bytes = library().megaaot_last_error()
    return message.decode(errors="replace")


def _raise_for(status: int, *_: object) -> int:
    if status:
        raise BY_STATUS.get(status, MachineError)(last_error())
    return status


@functools.cache
def library() -> ctypes.CDLL:
    try:
        loaded = ctypes.CDLL(library_path())
    except OSError as error:
        raise MachineError(f"{error}; install the wheel that `./dev package DIR` makes") from None
    for name, arguments in _CHECKED.items():
        function = getattr(loaded, f"megaaot_{name}")
        function.argtypes, function.errcheck = arguments, _raise_for
    for name, (result, *rest) in _PLAIN.items():
        function = getattr(loaded, f"megaaot_{name}")
        function.restype, function.argtypes = result, rest
    return loaded
