"""The driver, for tests and benchmarks that would spend longer importing PyTorch than running."""

import ctypes
import functools

CLOCK_KHZ, MULTIPROCESSORS, MEMORY_CLOCK_KHZ, BUS_BITS, MAJOR, MINOR = 13, 16, 36, 37, 75, 76


@functools.cache
def driver():
    library = ctypes.CDLL("libcuda.so.1")
    assert library.cuInit(0) == 0
    return library


def call(name, *arguments):
    result = getattr(driver(), name)(*arguments)
    assert result == 0, f"{name} gave the error {result}"


def attribute(number):
    value = ctypes.c_int()
    call("cuDeviceGetAttribute", ctypes.byref(value), number, 0)
    return value.value


def version():
    value = ctypes.c_int()
    call("cuDriverGetVersion", ctypes.byref(value))
    return value.value


def target():
    return f"sm_{attribute(MAJOR)}{attribute(MINOR)}"
