"""Has the kernel refuse this process's writes or connections, from now on.

A seccomp filter holds for every thread, library and child, where Python's audit hooks see only
Python. It needs no privilege, and unlike Landlock it is in old kernels and in gVisor. It can't read
a path, so it goes by a call's flags. It guards against accidents, and is no sandbox.
"""

import ctypes
import errno
import os
import socket
import struct
import sys
import tempfile
from typing import Any

# A piece of classic BPF that ends in a verdict on every path.
_Program = list[tuple[int, int, int, int]]
_LOAD, _EQUALS, _HAS_BITS, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW: _Program = [(_RETURN, 0, 0, 0x7FFF0000)]
_NUMBER = 0  # the offset of the call's number in seccomp_data

# The numbers of system calls on x86-64.
_OPEN, _OPENAT, _SOCKET, _SECCOMP = 2, 257, 41, 317
# truncate, creat, rmdir, and each form of rename, mkdir and symlink.
_CHANGES = (76, 85, 84, 82, 264, 316, 83, 258, 88, 266)
# openat2 and io_uring_setup hide their flags behind a pointer, and their callers can do without.
_OPAQUE = (437, 425)
_NO_NEW_PRIVILEGES, _SET_FILTER, _ALL_THREADS = 38, 1, 1


def _fail(number: int) -> _Program:
    return [(_RETURN, 0, 0, 0x50000 | number)]


def _argument(place: int) -> int:
    return 16 + 8 * place


def _choose(offset: int, test: int, value: int, then: _Program, otherwise: _Program) -> _Program:
    return [(_LOAD, 0, 0, offset), (test, 0, len(then), value), *then, *otherwise]


def _install(verdicts: dict[int, _Program]) -> None:
    program = _ALLOW
    for number, verdict in verdicts.items():
        program = _choose(_NUMBER, _EQUALS, number, verdict, program)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *one) for one in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.prctl(*map(ctypes.c_ulong, (_NO_NEW_PRIVILEGES, 1, 0, 0, 0))) or libc.syscall(
        *map(ctypes.c_long, (_SECCOMP, _SET_FILTER, _ALL_THREADS)), header
    ):
        raise OSError(ctypes.get_errno(), "the kernel takes no seccomp filter")


def _opening(flags: int) -> _Program:
    """Allows a read, or the making of a new file that only its owner may use. That is how mkstemp,
    shm_open and sem_open make theirs. `flags` is that argument's place, and the mode follows it."""
    refused = _fail(errno.EROFS)
    private = _choose(_argument(flags + 1), _HAS_BITS, 0o077, refused, _ALLOW)
    new = _choose(_argument(flags), _HAS_BITS, os.O_EXCL, private, refused)
    writes = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
    return _choose(_argument(flags), _HAS_BITS, writes, new, _ALLOW)


def _forbid_links_in_python() -> None:
    """The filter must let `link` and `unlink` through for sem_open and shm_open. Python's are held
    to removing the temporary files that it makes from now on."""
    tempfile.gettempdir()  # Finding it removes a file, and announces none.
    temporary: set[str] = set()

    def check(event: str, args: tuple[Any, ...]) -> None:
        if event == "tempfile.mkstemp":
            temporary.add(os.fsdecode(args[0]))
        elif event == "os.link" or (event == "os.remove" and os.fsdecode(args[0]) not in temporary):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS), args[0])

    sys.addaudithook(check)


def forbid_writes_and_connections() -> None:
    """Every disk then seems to be read-only, which many libraries that only read allow for."""
    _forbid_links_in_python()
    _install(
        {_OPEN: _opening(1), _OPENAT: _opening(2), _SOCKET: _fail(errno.ENETDOWN)}
        | dict.fromkeys(_CHANGES, _fail(errno.EROFS))
        | dict.fromkeys(_OPAQUE, _fail(errno.ENOSYS))
    )


def forbid_network() -> None:
    """Refuses new sockets but for local ones, through which a data loader's workers answer. It ends
    the connections that are open, which a filter would leave usable."""
    is_local = _choose(_argument(0), _EQUALS, socket.AF_UNIX, _ALLOW, _fail(errno.ENETDOWN))
    _install({_SOCKET: is_local})
    libc, size = ctypes.CDLL(None), ctypes.c_uint(ctypes.sizeof(ctypes.c_int))

    def option(number: int, name: int) -> int:
        value = ctypes.c_int(-1)
        libc.getsockopt(number, socket.SOL_SOCKET, name, ctypes.byref(value), ctypes.byref(size))
        return value.value

    for number in map(int, os.listdir("/proc/self/fd")):
        is_tcp = option(number, socket.SO_PROTOCOL) == socket.IPPROTO_TCP
        if is_tcp and not option(number, socket.SO_ACCEPTCONN):
            libc.shutdown(number, socket.SHUT_RDWR)
