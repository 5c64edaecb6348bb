"""Refuses what the user's Python reads while Triton's front end runs it.

By then the revision is settled, and it holds only the values that values.py could reach.
"""

import contextlib
import datetime
import functools
import gc
import linecache
import os
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from .errors import UnusableError
from .source import library_of
from .values import CURE

ENVIRONMENT = {type(os.environ).__getitem__.__code__, type(os.environ).__iter__.__code__}
# Modules of C whose functions ask the machine.
SYSTEM = {"posix", "time", "_socket", "_posixsubprocess", "_sqlite3", "pwd"}
PURE = {"fspath", "_path_normpath", "_path_splitroot_ex"}
CLOCKS = {datetime.datetime.now, datetime.datetime.today, datetime.date.today}
# What these read is source code, for a message. So is what an import reads.
BYSTANDERS = ("linecache", "inspect", "warnings", "logging")

library_at = functools.cache(library_of)


def caller_of(frame: FrameType | None) -> FrameType | None:
    """The frame of the user's code that this one works for, or None if it works for Triton."""
    while frame:
        file = frame.f_code.co_filename
        is_bystander = str(frame.f_globals.get("__name__")).strip("_").startswith(BYSTANDERS)
        if library_at(file) and (is_bystander or frame.f_code.co_name == "_find_and_load"):
            return None
        # The code generator makes the calls that a kernel's own text has.
        if not library_at(file) or file.endswith("/compiler/code_generator.py"):
            return frame
        if library_at(file) == "triton":
            return None
        frame = frame.f_back
    return None


def is_importing(frame: FrameType | None) -> bool:
    while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return frame is not None


class Watch:
    """Notes reads and doesn't raise at once, since the user's code might catch the error."""

    def __init__(self, triton: Any, described: set[CodeType]) -> None:
        self.parse = triton.JITFunction.parse.__code__
        self.described = described
        self.reads: list[str] = []
        self.is_on = True

    def note(self, what: str, frame: FrameType | None) -> None:
        caller = caller_of(frame)
        if caller and not library_at(file := caller.f_code.co_filename):
            line = linecache.getline(file, caller.f_lineno).strip()
            what += f" at {file}:{caller.f_lineno} (`{line}`)"
        if caller and what not in self.reads:
            self.reads.append(what)

    def on_call(self, frame: FrameType, event: str, function: Any) -> None:
        code = frame.f_code
        if event == "c_call":
            if (function.__module__ in SYSTEM and function.__name__ not in PURE) or (
                function.__name__ in ("now", "today") and function in CLOCKS
            ):
                self.note(f"calls {function.__name__}", frame)
        elif event == "call" and not library_at(code.co_filename):
            if code not in self.described and not is_importing(frame):
                self.note(f"runs {code.co_name}", frame)
        elif event == "call" and code is self.parse:
            parsed = frame.f_locals["self"].fn.__code__
            if parsed not in self.described and library_at(parsed.co_filename) != "triton":
                self.reads.append(f"compiles {parsed.co_name} from {parsed.co_filename}")
        elif (
            event == "call" and code.co_name in ("__getitem__", "__iter__") and code in ENVIRONMENT
        ):
            self.note(f"reads the environment's {frame.f_locals.get('key', 'variables')}", frame)

    def on_audit(self, event: str, arguments: tuple[object, ...]) -> None:
        if self.is_on and event == "open":
            self.note(f"opens {arguments[0]}", sys._getframe(1))


@contextlib.contextmanager
def watching(triton: Any, described: set[CodeType]) -> Iterator[None]:
    watch = Watch(triton, described)
    # A collection could run any library's finalizers.
    gc.disable()
    sys.addaudithook(watch.on_audit)
    sys.setprofile(watch.on_call)
    try:
        yield
    finally:
        sys.setprofile(None)
        watch.is_on = False
        gc.enable()
    if watch.reads:
        raise UnusableError(
            f"as Triton compiles it, it {', and '.join(watch.reads[:3])}, which the revision "
            f"doesn't cover; {CURE}"
        )
