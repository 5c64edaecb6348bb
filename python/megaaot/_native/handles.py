"""The library's objects, each freed when Python lets go of it."""

import contextlib
import ctypes
import math
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from megaaot._errors import Error
from megaaot._native import history
from megaaot._native.library import CTensor, Layout, ReadFunction, c_tensors, library

Scalar = bool | int | float | str


def _encoded(text: str) -> bytes:
    return text.replace("\0", "\\0").encode(errors="backslashreplace")


class Handle:
    def __init__(self) -> None:
        self.pointer = ctypes.c_void_p()

    def _own(self, free: Callable[[Any], object]) -> None:
        # At exit the driver may be gone, and the process takes everything with it anyway.
        weakref.finalize(self, free, self.pointer).atexit = False  # type: ignore[misc]


class Arena(Handle):
    """`layouts` are the given ones, at the addresses that `move` brings them to."""

    def __init__(self, layouts: Sequence[Layout], slot: int | None) -> None:
        super().__init__()
        tensors, size = c_tensors(layouts), ctypes.sizeof(CTensor)
        wanted = -1 if slot is None else slot
        library().megaaot_arena_reserve(wanted, tensors, len(tensors), size, self.pointer)
        self._own(library().megaaot_arena_free)
        self.layouts = [
            Layout(*layout[:5], tensor.data or 0, tensor.bytes)
            for layout, tensor in zip(layouts, tensors, strict=True)
        ]

    def move(self, size: int) -> int | None:
        """The address below which all is in, or None once everything is."""
        end = ctypes.c_void_p()
        library().megaaot_arena_move(self.pointer, size, end)
        return end.value

    def release_scratch(self) -> None:
        library().megaaot_arena_release_scratch(self.pointer)


class Communicator(Handle):
    ID_BYTES = 128

    def __init__(self, identity: bytes, rank: int, size: int) -> None:
        super().__init__()
        self.size = size
        library().megaaot_communicator_from_id(identity, rank, size, 0, self.pointer)
        self._own(library().megaaot_communicator_free)

    @classmethod
    def make_id(cls) -> bytes:
        made = ctypes.create_string_buffer(cls.ID_BYTES)
        library().megaaot_make_id(made)
        return made.raw

    def check(self) -> None:
        library().megaaot_communicator_check(self.pointer)

    def on_recorders(self, work: Callable[[], None]) -> None:
        """After a miss, one rank for each missing bundle works. If it fails, every rank does."""
        try:
            if library().megaaot_should_record(self.pointer):
                work()
        except Exception as error:
            with contextlib.suppress(Error):
                library().megaaot_meet(self.pointer, f"cannot record: {error}".encode(), 0)
            raise
        library().megaaot_meet(self.pointer, None, 0)


class Request(Handle):
    def __init__(
        self,
        name: str,
        source: bytes,
        arena: Arena,
        dims: Mapping[str, int],
        config: Mapping[str, Scalar],
    ) -> None:
        super().__init__()
        self.arena = arena
        self._failures: list[BaseException] = []
        self._own(library().megaaot_request_free)
        create = library().megaaot_request_from_arena
        create(name.encode(), source, len(source), arena.pointer, self.pointer)
        library().megaaot_request_on_event(self.pointer, history.CALLBACK, None)
        for dim, size in dims.items():
            library().megaaot_request_dim(self.pointer, dim.encode(), size)
        for field, value in config.items():
            self._set(field.encode(), value)

    def give(self, communicator: Communicator) -> None:
        library().megaaot_request_communicator(self.pointer, None, communicator.pointer)

    def read_with(self, read: Callable[[str], Mapping[str, str]]) -> None:
        """Makes this a coarse key. `read` gives the values that a read list points at now."""
        failures, set_string = self._failures, library().megaaot_request_string

        def fill(text: bytes, candidate: int, _: object) -> int:
            try:
                for field, value in read(text.decode()).items():
                    set_string(candidate, _encoded(f"read:{field}"), _encoded(value))
            except BaseException as error:
                failures.append(error)
            return len(failures)

        self._reader = ReadFunction(fill)
        library().megaaot_request_reader(self.pointer, self._reader, None)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Around a call that may use the reader: raises the reader's own error, if it had one."""
        try:
            yield
        finally:
            if self._failures:
                raise self._failures.pop() from None

    def set_option(self, name: str, value: str) -> None:
        library().megaaot_request_option(self.pointer, name.encode(), value.encode())

    def use_saved_area(self, area: int) -> None:
        library().megaaot_request_saved_area(self.pointer, area)

    def _set(self, field: bytes, value: Scalar) -> None:
        if isinstance(value, bool):
            library().megaaot_request_bool(self.pointer, field, value)
        elif isinstance(value, int) and -(2**63) <= value < 2**63:
            library().megaaot_request_int(self.pointer, field, value)
        elif isinstance(value, float) and math.isfinite(value):
            library().megaaot_request_float(self.pointer, field, value)
        else:
            library().megaaot_request_string(self.pointer, field, _encoded(str(value)))


class Bundle(Handle):
    def __init__(self, request: Request) -> None:
        super().__init__()
        with request.reading():
            library().megaaot_load(request.pointer, self.pointer)
        self._own(library().megaaot_unload)
        history.keep_load()
        self.key: str = library().megaaot_bundle_key(self.pointer).decode()

    def graph(self, name: str) -> ctypes.c_void_p:
        graph = ctypes.c_void_p()
        library().megaaot_find_graph(self.pointer, name.encode(), graph)
        return graph

    def tensor(self, name: str) -> Layout:
        tensor = ctypes.POINTER(CTensor)()
        library().megaaot_find_tensor(self.pointer, name.encode(), tensor)
        return tensor.contents.layout()

    def note(self, name: str) -> str:
        text: bytes = library().megaaot_bundle_note(self.pointer, name.encode())
        return text.decode()
