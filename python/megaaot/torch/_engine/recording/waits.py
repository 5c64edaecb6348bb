"""Refuses what a graph can't hold, with the line that does it and the user's line above that."""

import contextlib
import linecache
import sys
import traceback
import warnings
from collections.abc import Iterable, Iterator
from types import FrameType

import torch

from megaaot._errors import UsageError
from megaaot.torch import _compat
from megaaot.torch._key import authors

_CURE = "Return the tensor and use it outside the step, or make it before the step"


class WaitError(UsageError):
    """The step waits for the GPU."""


def place_of(frames: Iterable[tuple[FrameType, int]]) -> str:
    """Names the first line of these frames, which go from the innermost outwards. If that is a
    library's, it names the user's line above it too."""
    places: list[str] = []
    for frame, number in frames:
        file, author = frame.f_code.co_filename, authors.of_code(frame.f_code, frame.f_globals)
        is_users = author is authors.Author.USER and "-packages/" not in file
        if is_users or (author in authors.TRACED and not places):
            places.append(f"{file}:{number}: `{linecache.getline(file, number).strip()}`")
        if is_users:
            break
    return ", called from ".join(places) or "the step"


def own_frame() -> FrameType | None:
    """The innermost frame of the step's own. There may be none on one of autograd's threads."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    own = (one for one in frames if authors.of_code(one.f_code, one.f_globals) in authors.TRACED)
    return next(own, None)


def refusal(place: str, cause: str, cure: str = _CURE) -> WaitError:
    return WaitError(f"{place} can't be captured: {cause}. {cure}")


def _place_of_error(error: BaseException) -> str:
    return place_of(reversed(list(traceback.walk_tb(error.__traceback__))))


def not_capturable(error: BaseException, cause: str) -> UsageError:
    return UsageError(f"{_place_of_error(error)} can't be captured: {cause}")


@contextlib.contextmanager
def refusing_waits() -> Iterator[None]:
    """Refuses a wait for the GPU, which is the usual cause of a failed capture. It is looked for
    beforehand, since a failed capture can leave CUDA unusable."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        before = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    except RuntimeError as error:
        if not _compat.is_refused_wait(error):
            raise
        raise refusal(
            _place_of_error(error),
            "it waits for the GPU, as a shape that depends on data does, and in a block .item(), "
            "`if` on a tensor and a copy from the host",
        ) from error
    finally:
        torch.cuda.set_sync_debug_mode(before)
