"""Opens libmegaaot_aot through ctypes. megaaot.h and megaaot_aot.h are the manual of its calls."""

import ctypes
import functools
import os
from collections.abc import Sequence
from ctypes import POINTER, c_int64
from pathlib import Path
from typing import Any, NamedTuple

from megaaot._errors import CorruptError, Error, MachineError, MissError, UsageError
from megaaot._native import declarations as c

Call, CallFunction = c.megaaot_call, c.megaaot_call_function
CGradient, CCollective = c.megaaot_gradient, c.megaaot_collective

_ERRORS: dict[int, type[Error]] = {
    c.MEGAAOT_INVALID: UsageError,
    c.MEGAAOT_MISS: MissError,
    c.MEGAAOT_CORRUPT: CorruptError,
}


class Layout(NamedTuple):
    """A tensor as the library sees it. Strides count elements."""

    name: str
    role: str
    type: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    address: int = 0
    bytes: int = 0


class CTensor(c.megaaot_tensor):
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


def library_path() -> str:
    """In MEGAAOT_LIBRARY, in this package, or on the library path."""
    name = "libmegaaot_aot.so.1"
    packaged = Path(__file__).parents[1] / "lib" / name
    return os.environ.get("MEGAAOT_LIBRARY") or (str(packaged) if packaged.exists() else name)


def _raise_for(status: int, *_: object) -> int:
    if status:
        message = library().megaaot_last_error().decode(errors="replace")
        raise _ERRORS.get(status, MachineError)(message)
    return status


@functools.cache
def library() -> ctypes.CDLL:
    """Every function that returns a status raises it instead, if it is a failure."""
    try:
        loaded = ctypes.CDLL(library_path())
    except OSError as error:
        raise MachineError(f"{error}; install the wheel that `./dev package DIR` makes") from None
    for name, (result, *arguments) in c.FUNCTIONS.items():
        function = getattr(loaded, name)
        function.argtypes = arguments
        if result is c.megaaot_status:
            function.errcheck = _raise_for
        else:
            function.restype = result
    return loaded
