"""Opens the guards' loops in C, whose sources are in python/native."""

import array
import ctypes
import functools
from collections.abc import Iterable
from ctypes import c_bool, c_int, c_size_t, c_void_p
from pathlib import Path

# By function, the type of its result and then those of its arguments.
_TYPES = {
    "watch_all": (None, c_void_p, c_int, c_void_p, c_size_t),
    "keep_changed": (c_size_t, c_void_p, c_void_p, c_void_p, c_void_p, c_size_t),
    "has_attributes": (c_bool, c_void_p, c_void_p, c_void_p, c_size_t),
    "has_parts": (c_bool, c_void_p, c_size_t),
}


@functools.cache
def native() -> ctypes.PyDLL | None:
    """The library, or None in a checkout where it isn't built."""
    path = Path(__file__).parents[2] / "libexec/megaaot_dicts.so"
    if not path.exists():
        return None
    library = ctypes.PyDLL(str(path))
    for name, (result, *arguments) in _TYPES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


@functools.cache
def python_function(name: str) -> int:
    """The address of a function of Python's C API."""
    return ctypes.cast(ctypes.pythonapi[name], c_void_p).value or 0


def words(numbers: Iterable[int]) -> "array.array[int]":
    """An array that C takes for one of pointers or of sizes."""
    return array.array("Q", numbers)


def address_of(held: "array.array[int]") -> int:
    return held.buffer_info()[0]
