"""Keeps a played rank from changing the files that were there before the command.

Its weights aren't the job's. A script that saves over a real checkpoint, or removes old ones to
make room for its own, would otherwise destroy what the real job resumes from.
"""

import errno
import os
import stat
import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

from megaaot.torch._compat import alone

_DOWNLOADERS = ("huggingface_hub.file_download.", "huggingface_hub.utils.")
# The modules that replace and remove files in caches of their own.
_CACHERS = (*alone.COMPILERS, "triton.", "filelock.", *_DOWNLOADERS)
_REFUSAL = (
    "megaaot: under `megaaot record --ranks` the script doesn't train as the job does, so give it "
    "an empty directory for its output. It would change"
)
# By each of Python's audited events that changes a file: the places of its paths among the
# arguments, each with that of its directory's descriptor.
_TARGETS: dict[str, list[tuple[int, int | None]]] = {
    "open": [(0, None)],
    "os.truncate": [(0, None)],
    "os.utime": [(0, 3)],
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


class _Guard:
    """A file is *old* if it was last written before the command began. One that a played rank is
    allowed to write to stays old, through a mark in the command's folder."""

    def __init__(self, folder: Path, is_spoiled: Callable[[], bool]) -> None:
        self._folder, self._is_spoiled = folder, is_spoiled
        if not (started := folder / "started").exists():
            started.touch()
        self._started_ns = started.stat().st_mtime_ns

    def _mark_of(self, found: os.stat_result) -> Path:
        return self._folder / f"old-{found.st_dev}-{found.st_ino}"

    def _is_old(self, path: Any, found: os.stat_result) -> bool:
        """A directory is old if anything in it is."""
        if stat.S_ISDIR(found.st_mode):
            inside = (os.path.join(top, one) for top, _, files in os.walk(path) for one in files)
            return any(self._is_old(one, os.lstat(one)) for one in inside)
        is_stored = stat.S_ISREG(found.st_mode) or stat.S_ISLNK(found.st_mode)
        is_early = found.st_mtime_ns < self._started_ns
        return is_stored and (is_early or self._mark_of(found).exists())

    def check(self, event: str, args: tuple[Any, ...]) -> None:
        is_open = event == "open"
        if is_open and (type(args[0]) is int or not args[2] & (os.O_WRONLY | os.O_RDWR)):
            return
        for place, beside in _TARGETS[event]:
            path, directory = args[place], -1 if beside is None else args[beside]
            try:
                where = path if directory < 0 else f"/proc/self/fd/{directory}/{os.fsdecode(path)}"
                found = (os.lstat if event in ("os.remove", "os.rename") else os.stat)(where)
                if not self._is_old(where, found) or _is_for_a_cache(sys._getframe(2)):
                    continue
            except (OSError, ValueError, TypeError):
                continue
            keeps_all = event == "os.utime" or (
                is_open and (args[2] & os.O_APPEND or not found.st_size)
            )
            if keeps_all:
                self._mark_of(found).touch()
            elif self._is_spoiled():
                raise PermissionError(errno.EACCES, _REFUSAL, path)


def protect(folder: Path, is_spoiled: Callable[[], bool]) -> None:
    """From when `is_spoiled`, Python may only read or add to a file from before the command."""
    guard = _Guard(folder, is_spoiled)
    sys.addaudithook(lambda event, args: guard.check(event, args) if event in _TARGETS else None)
