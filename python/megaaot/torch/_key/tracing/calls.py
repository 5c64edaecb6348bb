"""Sorts the functions that aren't traced into: pure ones, questions that a lookup asks again,
and those whose call is refused."""

import io
import os
import pathlib
import re
import types
from typing import Any

from megaaot.torch._key import authors, classes, code

# Python's C modules whose functions depend on their arguments alone. Any other may be the clock or
# the machine, so a call into it is refused.
_PURE_MODULES = (
    *("builtins", "math", "cmath", "operator", "itertools", "functools", "collections", "abc"),
    *("sre", "re", "struct", "json", "weakref", "warnings", "heapq", "bisect", "hashlib", "blake2"),
    *("md5", "sha1", "sha2", "sha3", "sha256", "sha512", "zlib", "binascii", "codecs", "string"),
    *("typing", "types", "thread", "queue", "contextvars", "io", "decimal", "statistics", "array"),
    *("unicodedata", "gc", "sys", "ctypes", "pickle", "random", "datetime", "stat", "ast", "csv"),
)
_HARMLESS = frozenset(["time.sleep", "posix.fspath", "posix._path_normpath", "posix.close"])
_IMPURE = frozenset(
    [
        *("builtins.input", "datetime.datetime.now", "datetime.datetime.utcnow"),
        *("datetime.date.today", "datetime.datetime.today", "decimal.getcontext"),
    ]
)
# These read the clock or count the processors only to wait for and start threads.
THREADING_MODULES = ("threading", "queue", "concurrent.futures")
# Their answers change from one call to the next.
VOLATILE = re.compile(
    r"torch\.cuda\.memory\.((max_)?memory_(allocated|reserved|stats)|mem_get_info)"
    r"|torch\.(cuda\.)?random\.(initial_seed|manual_seed(_all)?)"
)
# These are asked again at each lookup, since what they read is in C or in the machine.
QUESTIONS = frozenset(
    [
        *(f"genericpath.{name}" for name in ("exists", "isfile", "isdir", "getsize")),
        *(f"pathlib.Path.{name}" for name in ("exists", "is_file", "is_dir")),
        *(f"torch.cuda.{name}" for name in ("get_device_name", "device_count")),
        # Before Python 3.11 a method's label lacks its class.
        *(
            f"logging.{kind}{name}"
            for kind in ("Logger.", "")
            for name in ("isEnabledFor", "getEffectiveLevel")
        ),
        *("torch.get_num_threads", "posix.getcwd", "posix.cpu_count"),
        *("importlib.util.find_spec", "importlib.metadata.version"),
        *(
            f"torch.distributed.distributed_c10d.{name}"
            for name in ("is_initialized", "get_rank", "get_world_size", "get_backend")
        ),
        "torch.distributed.distributed_c10d.get_node_local_rank",
    ]
)
# They look at their arguments' classes or identities, and at nothing in them.
SHALLOW = (isinstance, issubclass, type, id, callable, super, types.MethodType, eval, exec, print)
_HEAP_TYPE = 1 << 9  # Py_TPFLAGS_HEAPTYPE: a class that was made at run time
OPENERS = (open, os.open, io.FileIO)


def _label_of_native(kind: type) -> str:
    """An extension's class that names no module, as those from Rust do, claims to be a builtin."""
    label = classes.label(kind)
    is_extensions = label.startswith("builtins.") and kind.__flags__ & _HEAP_TYPE
    return label.replace("builtins.", "extension.") if is_extensions else label


def name_of(function: Any) -> str:
    """Such as "time.time". Python's C modules go without the underscore that some begin with."""
    if type(function) is types.FunctionType:
        return code.label_of(function)
    if issubclass(type(function), type):
        return _label_of_native(function).lstrip("_")
    owner = getattr(function, "__objclass__", None) or getattr(function, "__self__", None)
    module = getattr(function, "__module__", None)
    if module is None and owner is not None:
        kind = owner if issubclass(type(owner), type) else type(owner)
        module = _label_of_native(classes.native_base(kind) or kind)
    return f"{module}.{getattr(function, '__name__', '')}".lstrip("_")


def is_standard(name: str) -> bool:
    package = name.partition(".")[0]
    return authors.Author.PYTHON in (authors.of_module(package), authors.of_module(f"_{package}"))


def is_pure(name: str) -> bool:
    """Whether this C function of Python's own depends on its arguments alone."""
    return name in _HARMLESS or (name.partition(".")[0] in _PURE_MODULES and name not in _IMPURE)


def files_among(values: list[Any]) -> list[str]:
    """The values that name files, which C code may open. A bare identifier doesn't count."""
    names = [os.fspath(one) for one in values if issubclass(type(one), str | pathlib.PurePath)]
    return [name for name in names if not name.isidentifier() and os.path.isfile(name)]


def writes_file(function: Any, args: list[Any], kwargs: dict[str, Any]) -> bool:
    mode = args[1] if len(args) > 1 else kwargs.get("mode", kwargs.get("flags", "r"))
    if function is os.open:
        return bool(mode & (os.O_WRONLY | os.O_RDWR))
    return any(letter in str(mode) for letter in "wax+")
