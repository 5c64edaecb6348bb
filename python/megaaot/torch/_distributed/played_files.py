"""Keeps a played rank from changing the files that were there before the command.

Its weights aren't the job's. A script that saves over a real checkpoint, or removes old ones to
make room for its own, would otherwise destroy what the real job resumes from. The command preloads
a guard that refuses such calls in libc (tools/command/guard). This has Python's own calls fail
first, with an error that gives the reason.
"""

import ctypes
import errno
import os
import sys
from pathlib import Path
from types import FrameType
from typing import Any

from megaaot._errors import UsageError
from megaaot.torch._compat import alone

_DOWNLOADERS = ("huggingface_hub.file_download.", "huggingface_hub.utils.")
# The modules that replace and remove files in caches of their own.
_CACHERS = (*alone.COMPILERS, "triton.", "filelock.", *_DOWNLOADERS)
_REFUSAL = (
    "megaaot: under `megaaot record --ranks` the script doesn't train as the job does, so give it "
    "an empty directory for its output. It would change"
)
_WRITE, _REMOVE = 1, 2  # as the guard numbers a call's effects
_AT_FDCWD = -100
# By each of Python's audited events that changes a file: the places of its paths among the
# arguments, each with that of its directory's descriptor.
_TARGETS: dict[str, list[tuple[int, int | None]]] = {
    "open": [(0, None)],
    "os.truncate": [(0, None)],
    "os.remove": [(0, 1)],
    "os.rename": [(0, 2), (1, 3)],
}


def _is_for_a_cache(frame: FrameType | None) -> bool:
    """Goes by the nearest caller outside Python's library, or by the importer, for bytecode."""
    while frame:
        module = f"{frame.f_globals.get('__name__')}."
        if "importlib" in module or module.partition(".")[0] not in sys.stdlib_module_names:
            return "importlib" in module or module.startswith(_CACHERS)
        frame = frame.f_back
    return False


def _effect(event: str, args: tuple[Any, ...]) -> int | None:
    """None for a call that only reads or adds, or that is given a descriptor."""
    only_adds = event == "open" and (not args[2] & os.O_ACCMODE or args[2] & os.O_APPEND)
    if only_adds or not isinstance(args[0], str | bytes | os.PathLike):
        return None
    return _WRITE if event in ("open", "os.truncate") else _REMOVE


def protect(folder: Path) -> None:
    """Once the rank is spoiled, Python may only read or add to a file from before the command."""
    try:
        guard = ctypes.CDLL(str(folder / "guard.so"), os.RTLD_NOLOAD)
    except OSError:
        raise UsageError(
            "`megaaot record --ranks` guards a real job's files with a library in LD_PRELOAD, and "
            "this process didn't load it; have your launcher add to that variable and not replace "
            "it, and set TMPDIR to a directory from which programs may run"
        ) from None
    would_harm = guard.megaaot_guard_would_harm
    would_harm.restype = ctypes.c_bool

    def check(event: str, args: tuple[Any, ...]) -> None:
        if event not in _TARGETS or (effect := _effect(event, args)) is None:
            return
        for place, beside in _TARGETS[event]:
            directory = _AT_FDCWD if beside is None or args[beside] < 0 else args[beside]
            path = os.fsencode(args[place])
            if would_harm(directory, path, effect) and not _is_for_a_cache(sys._getframe(1)):
                raise PermissionError(errno.EACCES, _REFUSAL, args[place])

    sys.addaudithook(check)
