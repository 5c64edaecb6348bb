"""Runs a generator in a forked copy of this process, so that whatever it advances is thrown away.

A fork copies memory, but shares file offsets, sockets, pipes and shared mappings with its parent.
The copy gives up each of those first. It may write no file and make no connection either, since a
cache on disk or a server would give the job what the copy had drawn. Code that needs any of that,
or CUDA, fails there.
"""

import contextlib
import ctypes
import fcntl
import gc
import io
import mmap
import multiprocessing
import os
import pickle
import random
import resource
import signal
import stat
import sys
import threading
import warnings
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import torch

from megaaot import UsageError, _confine

T = TypeVar("T")
PATIENCE = 60.0  # seconds for each item, since the copy has none of the threads that it may await
_COPIED_MAX = 16 << 20  # a longer shared mapping is taken to be data, and made read-only
_MAP_FIXED = 0x10


class ApartError(Exception):
    """The copy failed. The message says how."""


def _stand_in_for(number: int) -> int:
    """Opens what the copy has in place of this descriptor."""
    mode = fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE
    if mode == os.O_WRONLY or number in (1, 2):
        return os.open(os.devnull, os.O_WRONLY)
    path = f"/proc/self/fd/{number}"
    kind = os.fstat(number).st_mode
    is_entropy = os.readlink(path) in ("/dev/random", "/dev/urandom")
    if stat.S_ISREG(kind) or stat.S_ISDIR(kind) or is_entropy:
        with contextlib.suppress(OSError):
            place, own = os.lseek(number, 0, os.SEEK_CUR), os.open(path, os.O_RDONLY)
            os.lseek(own, place, os.SEEK_SET)
            return own
    # Any use of this fails, and it keeps the number from going to another file.
    return os.open(os.devnull, os.O_PATH)


def _unshare_descriptors(kept: int) -> None:
    listed = map(int, os.listdir("/proc/self/fd"))
    for number in [one for one in listed if os.path.lexists(f"/proc/self/fd/{one}")]:
        if number != kept:
            stand_in = _stand_in_for(number)
            os.dup2(stand_in, number)
            os.close(stand_in)
    sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115


def _unshare_memory() -> None:
    """Such as a multiprocessing.Value in which a collator counts its calls."""
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_ssize_t
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, rights, *_ = line.split()
        if rights[1:2] + rights[3:] != b"ws":
            continue
        start, end = (int(one, 16) for one in span.split(b"-"))
        where = ctypes.c_void_p(start), ctypes.c_size_t(end - start)
        if end - start > _COPIED_MAX or b"/dev/nvidia" in line:
            has_failed = libc.mprotect(*where, mmap.PROT_READ) != 0
        else:
            contents = ctypes.string_at(start, end - start)
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
            access = mmap.PROT_READ | mmap.PROT_WRITE
            has_failed = libc.mmap(*where, access, flags, -1, ctypes.c_long(0)) != start
            ctypes.memmove(start, contents, len(contents))
        if has_failed:
            raise OSError(ctypes.get_errno(), f"can't unshare {line.decode(errors='replace')}")


def _with_attributes(kind: type, attributes: dict[str, Any]) -> Any:
    made: Any = object.__new__(kind)
    vars(made).update(attributes)
    return made


class _Pickler(pickle.Pickler):
    """Sends a UserDict with all its attributes. A tokenizer's batch would leave one out, and so
    have another key than the job's batches."""

    def reducer_override(self, one: Any) -> Any:
        is_whole = isinstance(one, UserDict)
        return (_with_attributes, (type(one), vars(one))) if is_whole else NotImplemented


def pickled(value: Any) -> bytes:
    """With its tensors' contents. The copy's workers must send their batches so, since PyTorch
    would pass those through a connection."""
    _Pickler(made := io.BytesIO()).dump(value)
    return made.getvalue()


def _serve(produce: Callable[[], Iterable[T]], pipe: Connection, random_state: Any) -> NoReturn:
    """The copy's whole life. It sends each item in a list, and then an empty list or an error."""
    try:
        os.setpgid(0, 0)
        random.setstate(random_state)  # A fork reseeds it, and every copy must draw the same.
        gc.freeze()  # The parent's garbage may hold the GPU's memory, or a temporary folder.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        torch.set_num_threads(1)  # OpenMP's threads weren't forked.
        _unshare_descriptors(pipe.fileno())
        _unshare_memory()
        _confine.forbid_writes_and_connections()
        # The other strategy goes through a connection that the copy has given up.
        torch.multiprocessing.set_sharing_strategy("file_descriptor")
        for item in produce():
            pipe.send_bytes(pickled([item]))
        pipe.send([])
    except UsageError as error:
        pipe.send(UsageError(str(error)))
    except BaseException as error:
        # A worker's error holds its whole traceback, which ends with the cause.
        lines = f"{type(error).__name__}: {error}".strip().splitlines()
        pipe.send(ApartError(lines[-1 if "DataLoader worker" in lines[0] else 0]))
    finally:
        os._exit(0)


def _receive(pipe: Connection) -> list[T]:
    if not pipe.poll(PATIENCE):
        raise ApartError(f"it gave nothing for {PATIENCE:g} s")
    try:
        sent: list[T] | Exception = pipe.recv()
    except EOFError:
        raise ApartError("the process died") from None
    if isinstance(sent, Exception):
        raise sent
    return sent


def apart(produce: Callable[[], Iterable[T]]) -> Iterator[T]:
    """Yields what `produce` yields in the copy. Raises its UsageError, or else an ApartError."""
    ours, theirs = multiprocessing.Pipe(duplex=False)
    random_state = random.getstate()
    with ours:
        with theirs, warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # about threads; see PATIENCE
            try:
                copy = os.fork()
            except OSError as error:
                raise ApartError(f"no process could be forked: {error}") from None
            if not copy:
                _serve(produce, theirs, random_state)
        items: list[Any]
        try:
            while items := _receive(ours):
                yield from items
        finally:
            for kill in (os.kill, os.killpg):
                with contextlib.suppress(ProcessLookupError):
                    kill(copy, signal.SIGKILL)
            # Freeing a large process's memory takes a while, which the caller needn't wait for.
            threading.Thread(target=_reap, args=[copy], daemon=True).start()


def _reap(process: int) -> None:
    with contextlib.suppress(ChildProcessError):
        os.waitpid(process, 0)
