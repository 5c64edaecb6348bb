"""What the library has told of this process's loads and recordings, kept for receipts."""

import collections
import ctypes
import json
from typing import Any

from megaaot._native.library import EventCallback

# They are parsed only if a receipt asks, so that a start-up doesn't pay for it.
_latest: dict[bytes, bytes] = {}
_loads: collections.deque[bytes] = collections.deque(maxlen=1024)

# It must run no Python code: a signal's handler would run there, and ctypes drops what that raises.
_hear = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p)(_latest.__setitem__)
CALLBACK = ctypes.cast(_hear, EventCallback)


def keep_load() -> None:
    if event := _latest.get(b"after_load"):
        _loads.append(event)


def last_load(key: str) -> dict[str, Any] | None:
    """The `after_load` event of that bundle."""
    events = map(json.loads, reversed(list(_loads)))
    return next((event for event in events if event["attributes"]["key"] == key), None)


def last_recording() -> int:
    """When it began, in microseconds since 1970, or 0."""
    event = _latest.get(b"before_build")
    return round(json.loads(event)["time"] * 1e6) if event else 0
