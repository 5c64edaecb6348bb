"""The shared objects that supply a step's extensions and operators, known by their build IDs."""

import ctypes
import functools
import mmap
import os
import re
import struct
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from megaaot.torch._digest import digest
from megaaot.torch._key import authors

_PT_NOTE, _BUILD_ID = 4, b"\x03\0\0\0GNU\0"  # the note's type and its owner
# These count by version, or belong to the machine.
_COMMON = ("/nvidia/", "/x86_64-linux-gnu/", "/lib64/", "/lib-dynload/", "/libcuda", "/libnv")
_VARIABLE = re.compile(rb"\0([A-Z][A-Z0-9]*(?:_[A-Z0-9]+)+)(?=\0)")
# These say where a job runs, and differ between any two.
_OF_THE_JOB = re.compile(r"_(PATH|HOME|DIR|RANK|DEVICES|THREADS)$|^(LD|LC|NCCL|SLURM|MASTER)_")


def _mapped(path: str) -> mmap.mmap:
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


@functools.cache
def build_id(path: str) -> str:
    """The file's build ID, or a digest of the whole file if its linker gave it none."""
    with _mapped(path) as image:
        table, size, count = struct.unpack_from("<32xQ14xHH", image)
        for at in range(table, table + size * count, size):
            kind, start, length = struct.unpack_from("<I4xQ16xQ", image, at)
            found = image.find(_BUILD_ID, start, start + length) if kind == _PT_NOTE else -1
            if found >= 0:
                (bytes_,) = struct.unpack_from("<I", image, found - 4)
                return image[found + 8 : found + 8 + bytes_].hex()
        return digest(image[:])


def loaded() -> dict[str, str]:
    """The paths of this process's shared objects, by file name."""
    lines = Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines()
    paths = {line[line.index("/") :] for line in lines if " r-x" in line and ".so" in line}
    return {os.path.basename(path): path for path in sorted(paths) if os.path.isfile(path)}


def of_module(name: object) -> str | None:
    """The file of an extension module that is neither Python's nor PyTorch's."""
    file = getattr(sys.modules.get(str(name)), "__dict__", {}).get("__file__")
    is_extension = isinstance(file, str) and file.endswith(".so")
    return file if is_extension and authors.of_file(file) is authors.Author.USER else None


@functools.cache
def _holds(path: str, *texts: str) -> bool:
    with _mapped(path) as image:
        return all(image.find(text.encode()) >= 0 for text in texts)


@functools.cache
def variables_in(path: str) -> frozenset[str]:
    """What an extension may read from the environment in C, where nothing traces it:
    each of its strings that is spelt as a variable's name is."""
    if not _holds(path, "getenv") or authors.of_file(path) is not authors.Author.USER:
        return frozenset()
    with _mapped(path) as image:
        names = {name.decode() for name in _VARIABLE.findall(image)}
    return frozenset(name for name in names if not _OF_THE_JOB.search(name))


def suppliers(operators: Iterable[str], extensions: Iterable[str]) -> set[str]:
    """The paths of the shared objects that register these operators, and of all that they and
    these extensions link with. Both are found by searching the files for the names."""
    operators, waiting = list(operators), list(extensions)
    if not operators and not waiting:
        return set()
    others = {
        name: path
        for name, path in loaded().items()
        if authors.of_file(path) is authors.Author.USER
        and not any(part in path for part in _COMMON)
        and not path.startswith(f"{sys.base_prefix}/lib/lib")
    }
    for operator in operators:
        waiting += [path for path in others.values() if _holds(path, *operator.split("::"))]
    found = set()
    while waiting:
        path = waiting.pop()
        if path not in found and os.path.isfile(path):
            found.add(path)
            stems = {one: name.partition(".so")[0] + ".so" for name, one in others.items()}
            waiting += [one for one, stem in stems.items() if _holds(path, stem)]
    return found


def at_address(function: Any) -> str:
    """The file of a function that ctypes calls."""
    found = (ctypes.c_char_p * 4)()  # a Dl_info, which starts with that
    ctypes.CDLL(None).dladdr(ctypes.cast(function, ctypes.c_void_p), found)
    return os.path.realpath(os.fsdecode(found[0] or b""))
