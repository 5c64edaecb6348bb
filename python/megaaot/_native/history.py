"""Keeps the library's events about this process's loads and recordings, for receipts."""

import collections
import ctypes
import json
from typing import Any

from megaaot._native.declarations import megaaot_event_callback

# They are parsed only if a receipt asks, so that a start-up doesn't pay for it.
_latest: dict[bytes, bytes] = {}
_loads: collections.deque[bytes] = collections.deque(maxlen=1024)

# The event callback is the dict's own method, so that it runs no Python code. A signal's handler
# would run inside such code, and ctypes would drop the exception that it raised.
_hear = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p)(_latest.__setitem__)
CALLBACK = ctypes.cast(_hear, megaaot_event_callback)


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
