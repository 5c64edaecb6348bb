"""One exception for each of the C library's statuses."""

import re

# People put a secret key where its path should go, and a message may quote a setting's value.
_SECRET_KEY = re.compile(r"(megaaot-secret-key-)[0-9a-f]{16,}", re.IGNORECASE)


class Error(RuntimeError):
    """The base of all that megaaot raises. The message says what to do.

    `is_from_cache` is True if no cache could supply a bundle, so that recording it may help."""

    is_from_cache = False

    def __init__(self, message: str = "") -> None:
        super().__init__(_SECRET_KEY.sub(r"\1(hidden)", message))


class UsageError(Error):
    """The call is wrong, or the step can't be recorded faithfully."""


class MissError(Error):
    """No cache holds the bundle, and recording is forbidden."""


class CorruptError(Error):
    """The stored bundle is damaged or untrusted."""


class MachineError(Error):
    """The machine is at fault: no driver, no memory, a cache that can't be read."""
