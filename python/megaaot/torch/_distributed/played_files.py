"""Keeps a played rank from changing files that it didn't make.

Its weights aren't the job's. A script that saves over a real checkpoint, or removes old ones to
make room for its own, would otherwise destroy what the real job resumes from. The command preloads
a guard that refuses such calls in libc (tools/command/guard). This has Python's own calls fail
first, with an error that gives the reason, and tells the guard which of them are for a cache.
"""

import ctypes
import errno
import functools
import os
import sys
from pathlib import Path
from types import FrameType
from typing import Any

from megaaot._errors import UsageError
from megaaot.torch import _settings
from megaaot.torch._compat import alone

_DOWNLOADERS = ("huggingface_hub.file_download.", "huggingface_hub.utils.")
# The modules that replace and remove files in caches of their own.
_CACHERS = (*alone.COMPILERS, "triton.", "filelock.", *_DOWNLOADERS)
_REFUSAL = (
    "megaaot: under `megaaot record --ranks` the script doesn't train as the job does, so give it "
    "an empty directory for its output. It would change"
)
_EDIT, _REMOVE = 1, 2  # as the guard numbers a call's effects
_AT_FDCWD = -100
# By each of Python's audited events that changes a file: the places of its paths among the
# arguments, each with that of its directory's descriptor.
_TARGETS: dict[str, list[tuple[int, int | None]]] = {
    "open": [(0, None)],
    "os.truncate": [(0, None)],
    "os.remove": [(0, 1)],
    "os.rename": [(0, 2), (1, 3)],
    "os.mkdir": [],
    "os.symlink": [],
}


def _is_for_a_cache(frame: FrameType | None) -> bool:
    """Goes by the nearest caller outside Python's library, or by the importer, for bytecode."""
    while frame:
        module = f"{frame.f_globals.get('__name__')}."
        if "importlib" in module or module.partition(".")[0] not in sys.stdlib_module_names:
            return "importlib" in module or module.startswith(_CACHERS)
        frame = frame.f_back
    return False


def _is_by_path(event: str, args: tuple[Any, ...]) -> bool:
    """Whether it changes a file, and isn't given a descriptor."""
    only_reads = event == "open" and not args[2] & os.O_ACCMODE
    return not only_reads and isinstance(args[0], str | bytes | os.PathLike)


def _folder() -> Path:
    return Path(_settings.played_rank_folder() or "")


@functools.cache
def _guard() -> ctypes.CDLL:
    try:
        guard = ctypes.CDLL(str(_folder() / "guard.so"), os.RTLD_NOLOAD)
    except OSError:
        raise UsageError(
            "`megaaot record --ranks` guards a real job's files with a library in LD_PRELOAD, and "
            "this process didn't load it; have your launcher add to that variable and not replace "
            "it, and set TMPDIR to a directory from which programs may run"
        ) from None
    guard.megaaot_guard_would_harm.restype = ctypes.c_bool
    guard.megaaot_guard_may_stay_open.restype = ctypes.c_bool
    return guard


def is_spoiled() -> bool:
    """Whether the rank has had a stand-in's result. Until then it may save what it likes."""
    return (_folder() / "spoiled").exists()


@functools.cache
def spoil() -> None:
    """Tells the guard that the rank is about to get a stand-in's result."""
    for number in map(int, os.listdir("/proc/self/fd")):
        # The standard streams are the job's log.
        if number > 2 and not _guard().megaaot_guard_may_stay_open(number):
            raise UsageError(
                f"the script has {os.readlink(f'/proc/self/fd/{number}')} open for writing, and "
                "under `megaaot record --ranks` it doesn't train as the job does; open that file "
                "only for reading, or give the script an empty directory for its output"
            )
    (_folder() / "spoiled").touch()


def begin_training() -> None:
    """Tells the guard that the rank has come to a step, after which it may save checkpoints."""
    spoil()
    (_folder() / "trained").touch()


def protect() -> None:
    """Once the rank is spoiled, Python may only read or add to the real job's files."""
    guard = _guard()

    def check(event: str, args: tuple[Any, ...]) -> None:
        if event not in _TARGETS or not _is_by_path(event, args):
            return
        guard.megaaot_guard_expect(is_for_a_cache := _is_for_a_cache(sys._getframe(1)))
        if is_for_a_cache or (event == "open" and args[2] & (os.O_APPEND | os.O_EXCL)):
            return
        effect = _EDIT if event in ("open", "os.truncate") else _REMOVE
        for place, beside in _TARGETS[event]:
            directory = _AT_FDCWD if beside is None or args[beside] < 0 else args[beside]
            if guard.megaaot_guard_would_harm(directory, os.fsencode(args[place]), effect):
                raise PermissionError(errno.EACCES, _REFUSAL, args[place])

    sys.addaudithook(check)
