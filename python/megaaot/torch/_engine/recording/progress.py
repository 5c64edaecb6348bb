"""Shows how far a recording has come, on one line of a terminal. A file or a pipe gets nothing.

The line is drawn between the calls of the user's function, by the thread that records. So it is
never traced, and a recording is the same with and without a terminal.
"""

import collections
import contextlib
import enum
import os
import sys
import time
from collections.abc import Iterator
from typing import TextIO

_COLUMNS = 80  # of a terminal that doesn't say


class Stage(enum.Enum):
    BEGIN = "saving the state"  # or waiting for another process that is recording the same key
    WARM_UP = "compiling and warming up"
    CAPTURE = "capturing"
    VERIFY = "verifying and storing"


class _Line:
    def __init__(self, terminal: TextIO, title: str) -> None:
        self._terminal, self._title = terminal, title
        self._start, self._width = time.monotonic(), 0
        self.stage = Stage.BEGIN

    def draw(self) -> None:
        place = f"{list(Stage).index(self.stage) + 1}/{len(Stage)}"
        seconds = time.monotonic() - self._start
        self._replace(f"{self._title}: {place} {self.stage.value}, {seconds:.0f} s", "")

    def erase(self) -> None:
        self._replace("", "\r")

    def _replace(self, text: str, end: str) -> None:
        """A terminal that has gone away is no reason to fail a recording."""
        with contextlib.suppress(OSError, ValueError):
            # A line that wrapped couldn't be drawn over.
            text = text[: (os.get_terminal_size(self._terminal.fileno()).columns or _COLUMNS) - 1]
            self._terminal.write(f"\r{text:{self._width}}{end}")
            self._terminal.flush()
            self._width = len(text)


_line: _Line | None = None
_begun: collections.Counter[str] = collections.Counter()  # by name, as a model's layers share one


def _is_terminal(stream: TextIO) -> bool:
    """The trainer may have closed the stream, or put any object in its place."""
    try:
        return stream.isatty() and os.isatty(stream.fileno())
    except (AttributeError, OSError, ValueError):
        return False


@contextlib.contextmanager
def showing(name: str) -> Iterator[None]:
    """Goes around a recording of the program `name`, and leaves the line blank."""
    global _line
    _begun[name] += 1
    title = f"megaaot: recording '{name}' (bundle {_begun[name]})"
    line = _line = _Line(sys.stderr, title) if _is_terminal(sys.stderr) else None
    try:
        tick()
        yield
    finally:
        _line = None
        if line:
            line.erase()


def enter(stage: Stage) -> None:
    if line := _line:
        line.stage = stage
        line.draw()


def tick() -> None:
    """Brings the line's time up to date."""
    if line := _line:
        line.draw()
