"""The kernel of native/copy.cu, launched through the driver.

It is no part of a graph, because half of its addresses are new at each call.
"""

import array
import ctypes
import functools
import warnings
from collections.abc import Sequence
from ctypes import POINTER, byref, c_char_p, c_int, c_uint, c_uint64, c_void_p
from pathlib import Path

from megaaot._errors import MachineError

ALIGNMENT = 16
Copy = tuple[int, int, int, bool]  # to, from, how many bytes, and whether it gives way in the cache

_FILE = Path(__file__).parents[2] / "libexec/megaaot_copy.fatbin"
_DRIVER = "libcuda.so.1"
_OLDEST_DRIVER = 13000  # the toolkit that compiles the file
_THREADS, _BLOCK_BYTES, _CAPACITY = 256, 16384, 32
_NO_COPY = array.array("Q", [0] * 5)

_COMPUTE_CAPABILITY_MAJOR = 75
_PROGRAMMATIC_STREAM_SERIALIZATION = 6


class _Attribute(ctypes.Structure):
    _fields_ = (("id", c_uint), ("value", c_uint64 * 8))


class _Config(ctypes.Structure):
    _fields_ = (
        *((name, c_uint) for name in ("blocks", "grid_y", "grid_z", "threads", "y", "z", "shared")),
        ("stream", c_void_p),
        ("attributes", POINTER(_Attribute)),
        ("attribute_count", c_uint),
    )


class Kernel:
    """In the context that is current when it is made."""

    def __init__(self, driver: ctypes.CDLL) -> None:
        self._driver, self._context, self._function = driver, c_void_p(), c_void_p()
        device, major, module = c_int(), c_int(), c_void_p()
        self._call("cuCtxGetCurrent", byref(self._context))
        self._call("cuCtxGetDevice", byref(device))
        self._call("cuDeviceGetAttribute", byref(major), _COMPUTE_CAPABILITY_MAJOR, device)
        self._call("cuModuleLoad", byref(module), bytes(_FILE))
        self._call("cuModuleGetFunction", byref(self._function), module, b"megaaot_copy")
        # The launch then overlaps the kernel before it. Only the code for sm_90 and later waits.
        overlap = ctypes.pointer(_Attribute(_PROGRAMMATIC_STREAM_SERIALIZATION, (1,)))
        self._attributes = (overlap, 1) if major.value >= 9 else (None, 0)

    def _call(self, function: str, *arguments: object) -> None:
        result = getattr(self._driver, function)(*arguments)
        if result:
            name = c_char_p()
            self._driver.cuGetErrorName(result, byref(name))
            raise MachineError(
                f"{function} gave {name.value.decode() if name.value else result} for the kernel "
                "that copies a block's tensors; look for an earlier CUDA error, and run "
                "`megaaot doctor`"
            )

    def __call__(self, copies: Sequence[Copy], stream: int) -> None:
        """Each copy is aligned at both ends, isn't empty, and writes nothing that another uses."""
        before = c_void_p()
        self._call("cuCtxGetCurrent", byref(before))
        is_other = before.value != self._context.value
        try:
            if is_other:
                self._call("cuCtxSetCurrent", self._context)
            for start in range(0, len(copies), _CAPACITY):
                self._launch(copies[start : start + _CAPACITY], stream)
        finally:
            if is_other:
                self._call("cuCtxSetCurrent", before)

    def _launch(self, copies: Sequence[Copy], stream: int) -> None:
        words, blocks = [len(copies)], 0
        for to, source, size, gives_way in copies:
            words += to, source, size, gives_way, blocks
            blocks += -(-size // _BLOCK_BYTES)
        table = array.array("Q", words)
        table += _NO_COPY * (_CAPACITY - len(copies))
        config = _Config(blocks, 1, 1, _THREADS, 1, 1, 0, stream, *self._attributes)
        arguments = c_void_p(table.buffer_info()[0])
        self._call("cuLaunchKernelEx", byref(config), self._function, byref(arguments), None)


@functools.cache
def load(_device: object) -> Kernel | None:
    """The device's context must be current. None in a checkout, where nothing is built, and for a
    driver that can't run the kernel."""
    if not _FILE.exists():
        return None
    driver, version = ctypes.CDLL(_DRIVER), c_int()
    if driver.cuDriverGetVersion(byref(version)) or version.value < _OLDEST_DRIVER:
        return None
    try:
        return Kernel(driver)
    except MachineError as error:
        warnings.warn(f"{error}. Blocks will use PyTorch's slower copies", stacklevel=1)
        return None
