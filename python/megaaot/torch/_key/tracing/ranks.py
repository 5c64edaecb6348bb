"""Notes the groups in which a call asks for this rank's place, which then enters the key."""

import contextlib
import itertools
import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

from megaaot.torch import _groups
from megaaot.torch._compat import collectives, crossings, ranks
from megaaot.torch._key import authors
from megaaot.torch._key.read_list import ReadList


def _note(reads: ReadList, asked: Any, root: FrameType) -> None:
    stack = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    frames = itertools.takewhile(lambda frame: frame is not root, stack)
    if any(authors.is_ignored(one.f_code, one.f_globals) for one in frames):
        return
    if isinstance(asked, tuple):
        mesh, dimension = asked
        found = _groups.mesh_axes(mesh)
        axes = found[dimension] if found else None
    else:
        axes = _groups.axes_of(asked)
    reads.places.add(_groups.to_text(_groups.whole_job() if axes is None else axes))


@contextlib.contextmanager
def watching(reads: ReadList, root: FrameType) -> Iterator[None]:
    """Watches what `root` calls."""
    is_noting = False

    def note(asked: Any) -> None:
        """Finding a group's axes asks for the rank again."""
        nonlocal is_noting
        if not is_noting:
            is_noting = True
            try:
                _note(reads, asked, root)
            finally:
                is_noting = False

    with contextlib.ExitStack() as undo:
        if ranks.world():
            undo.enter_context(collectives.watching_places(note, crossings.is_compiling))
        yield
