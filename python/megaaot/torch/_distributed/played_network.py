"""Keeps a played rank off the network once it has been denied a checkpoint.

A script may go on to upload what it takes for that checkpoint, or to remove older ones from a
remote store. Nothing tells such a request from a harmless one, so all fail.
"""

import errno
import functools
import sys

from megaaot import _confine

_REFUSAL = (
    "megaaot: under `megaaot record --ranks` the script can't use the network once it has saved, "
    "since it could replace the real job's checkpoint; turn its checkpoints or its uploads off"
)


def _explain(event: str, _: object) -> None:
    """Nearly every connection from Python begins with a lookup, which can give the reason."""
    if event == "socket.getaddrinfo":
        raise PermissionError(errno.EACCES, _REFUSAL)


@functools.cache
def leave() -> None:
    _confine.forbid_network()
    sys.addaudithook(_explain)
