"""Keeps a played rank off the network once it has been denied a checkpoint.

A script may go on to upload what it takes for that checkpoint, or to remove older ones from a
remote store. Nothing tells such a request from a harmless one, so the rank ends there, with what it
has recorded by then.
"""

import functools
import os
import socket
import sys
from typing import Any, NoReturn

from megaaot import _confine

_LOOKUPS = ("socket.getaddrinfo", "socket.gethostbyname")


def _end() -> NoReturn:
    """Runs no `finally` and no exit handler, since those may upload too."""
    print(
        f"megaaot: rank {os.environ['RANK']} ends here, since it saves a checkpoint and uses the "
        "network, through which it could replace the real job's. Any step that would come later "
        "is not recorded; to record those, turn checkpoints off under `megaaot record --ranks`",
        file=sys.stderr,
        flush=True,
    )
    sys.stdout.flush()
    os._exit(0)


def _check(event: str, args: tuple[Any, ...]) -> None:
    is_new = event == "socket.__new__" and args[1] in (socket.AF_INET, socket.AF_INET6)
    if is_new or event in _LOOKUPS:
        _end()


@functools.cache
def leave() -> None:
    """The rank ends if it has a connection, or when Python tries to make one. A library in C and a
    child process get an error."""
    try:
        _confine.forbid_network()
    except OSError:
        _end()
    sys.addaudithook(_check)
    if _confine.is_on_network():
        _end()
