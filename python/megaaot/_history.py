"""What the library has told of this process's loads and recordings, kept for receipts."""

import collections
import json
from typing import Any

from megaaot._library import EventCallback

counts: collections.Counter[bytes] = collections.Counter()
# They are parsed only if a receipt asks, so that a start-up doesn't pay for it.
_loads: collections.deque[bytes] = collections.deque(maxlen=1024)


def _hear(name: bytes, event: bytes, _: object) -> None:
    counts[name] += 1
    if name == b"after_load":
        _loads.append(event)


CALLBACK = EventCallback(_hear)


def last_load(key: str) -> dict[str, Any] | None:
    """The `after_load` event of that bundle."""
    events = map(json.loads, reversed(list(_loads)))
    return next((event for event in events if event["attributes"]["key"] == key), None)
