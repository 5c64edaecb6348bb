"""The imports that a step makes. A hit doesn't call the step, so a lookup makes them instead.

Whether one succeeds is in the key, since code chooses a path by an optional package. An import is
spelt `package.module`, or `package:name` for a `from package import name` that failed.
"""

import builtins
import contextlib
import importlib.util
import sys
from typing import Any

from megaaot.torch._key.read_list import ReadList
from megaaot.torch._key.walk import Walker


def add(reads: ReadList, name: Any, package: Any, taken: Any = None) -> None:
    """`name` starts with a dot if it is relative to `package`. `taken` are a `from`'s names."""
    with contextlib.suppress(ImportError, AttributeError):
        full = importlib.util.resolve_name(name, package)
        reads.imports.add(full)
        reads.imports.update(f"{full}:{one}" for one in (taken if type(taken) is tuple else ()))
        reads.modules[full].update()


def _is_imported(spelling: str) -> bool:
    module, _, name = spelling.partition(":")
    found = sys.modules.get(module)
    return found is not None and (not name or hasattr(found, name))


def drop_found_names(reads: ReadList) -> None:
    """Drops each `package:name` that succeeded. It counts as any attribute of its module does."""
    reads.imports = {one for one in reads.imports if ":" not in one or not _is_imported(one)}


def make(walker: Walker) -> None:
    for spelling in sorted(one for one in walker.reads.imports if not _is_imported(one)):
        module, _, name = spelling.partition(":")
        # A package that is installed but broken may raise anything.
        with contextlib.suppress(Exception):
            builtins.__import__(module, fromlist=[name] if name else [])
        if not _is_imported(spelling):
            walker.set(f"import:{spelling.replace(':', '.')}", "fails")
