"""Tells the command's guard what it needs to keep a played rank from the real job's files.

The rank's weights aren't the job's. A script that saves over a real checkpoint, or removes old ones
to make room for its own, would otherwise destroy what the real job resumes from. The command traces
the rank and refuses such calls. tools/command/guard/requests.h lists what it can be told.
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
# Python's audited events that change a file.
_CHANGES = {"open", "os.truncate", "os.remove", "os.rename", "os.mkdir", "os.symlink"}
_libc = ctypes.CDLL(None, use_errno=True)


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


def _request(words: bytes) -> bool:
    """Returns whether it succeeded. It goes around `os.mkdir`, which would be audited."""
    return bool(_libc.mkdir(b"/proc/megaaot/" + words, 0) == 0)


def _demand(words: bytes) -> None:
    if _request(words):
        return
    reason = Path(_settings.played_rank_folder() or "", "reason")
    if ctypes.get_errno() == errno.EACCES and reason.exists():
        raise UsageError(os.fsdecode(reason.read_bytes()))
    raise UsageError(
        "`megaaot record --ranks` guards a real job's files from the processes that descend from "
        "it, and this isn't one; put a launcher such as srun or docker before the command, and not "
        "after its --"
    )


def is_spoiled() -> bool:
    """Whether the rank has had a stand-in's result. Until then it may save what it likes."""
    return _request(b"spoiled")


@functools.cache
def spoil() -> None:
    """Tells the guard that the rank is about to get a stand-in's result."""
    _demand(b"spoil")


def begin_training() -> None:
    """Tells the guard that the rank has come to a step, after which it may save checkpoints."""
    _demand(b"train")


def protect() -> None:
    """Tells the guard from now on where this process's caches are, and which calls are for one."""

    def tell(event: str, args: tuple[Any, ...]) -> None:
        if event == "os.putenv":
            _request(b"set/%b=%b" % args)
        elif event in _CHANGES and _is_by_path(event, args):
            _request(b"cache" if _is_for_a_cache(sys._getframe(1)) else b"script")

    _demand(b"hello")
    for variable in os.environb.items():
        tell("os.putenv", variable)
    sys.addaudithook(tell)
