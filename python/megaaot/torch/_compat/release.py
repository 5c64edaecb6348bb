"""Looks up PyTorch's private names, and refuses a release that is too old or lacks one."""

import pkgutil
from typing import Any

import torch

from megaaot._errors import MachineError

# The range that is tested. A later release is tried, and verification judges its recordings.
OLDEST, NEWEST = (2, 9), (2, 16)

_missing: list[str] = []


def number() -> tuple[int, ...]:
    """The release, as (2, 11)."""
    return tuple(map(int, torch.__version__.split(".")[:2]))


def _unsupported(reason: str) -> MachineError:
    oldest, newest = (".".join(map(str, one)) for one in (OLDEST, NEWEST))
    upgrade = "upgrade megaaot, " if number() > NEWEST else ""
    return MachineError(
        f"megaaot can't use PyTorch {torch.__version__}, which {reason}; {upgrade}install a "
        f"release from {oldest} to {newest}, or set MEGAAOT_DISABLE=1"
    )


def find(path: str) -> Any:
    """The object at "module" or "module:name", importing the module if need be."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError) as error:
        raise _unsupported(f"has no {path.replace(':', '.')}") from error


def bind(path: str, is_needed: bool = True) -> Any:
    """As `find`, for use at import, which must succeed on any release. A missing name is left for
    `check` to report, and becomes a function that raises the same error."""
    try:
        return find(path)
    except MachineError:
        _missing.extend([path] if is_needed else [])
        return lambda *args, **kwargs: find(path)(*args, **kwargs)


def check() -> None:
    """Raises MachineError unless steps and blocks can work with this PyTorch."""
    if number() < OLDEST:
        raise _unsupported("is too old")
    for path in _missing:
        find(path)
