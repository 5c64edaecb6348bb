"""The library's objects, each freed when Python lets go of it."""

import contextlib
import ctypes
import functools
import math
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from megaaot._errors import Error
from megaaot._native import declarations as c
from megaaot._native import history
from megaaot._native.library import CTensor, Layout, c_tensors, library

Scalar = bool | int | float | str


def _encoded(text: str) -> bytes:
    return text.replace("\0", "\\0").encode(errors="backslashreplace")


class AddressMap(NamedTuple):
    """The device addresses that recordings use. megaaot_address_map in megaaot_aot.h has more."""

    arenas: range
    area_bytes: int
    constants: range
    constant_bytes_max: int
    slots: range
    saved_areas: range

    def state_at(self, address: int) -> range:
        """The whole area that holds this address of a state. It is empty outside the arenas."""
        start = address - (address - self.arenas.start) % self.area_bytes
        return range(start, start + self.area_bytes) if address in self.arenas else range(0)


@functools.cache
def address_map() -> AddressMap:
    got = library().megaaot_addresses().contents
    arenas = range(got.arenas, got.arenas + 2 * got.area_bytes * got.slot_count)
    constants = range(got.constants, got.constants_end)
    numbers = range(got.slot_count), range(got.saved_area_count)
    return AddressMap(arenas, got.area_bytes, constants, got.constant_bytes_max, *numbers)


class Handle:
    def __init__(self) -> None:
        self.pointer = ctypes.c_void_p()

    def _own(self, free: Callable[[Any], object]) -> None:
        # At exit the driver may be gone, and the process takes everything with it anyway.
        weakref.finalize(self, free, self.pointer).atexit = False  # type: ignore[misc]


class Arena(Handle):
    """Reserves addresses for a state. `layouts` says where `move` will put each tensor."""

    def __init__(self, layouts: Sequence[Layout], slot: int | None) -> None:
        super().__init__()
        tensors, size = c_tensors(layouts), ctypes.sizeof(CTensor)
        wanted = c.MEGAAOT_ANY_SLOT if slot is None else slot
        library().megaaot_arena_reserve(wanted, tensors, len(tensors), size, self.pointer)
        self._own(library().megaaot_arena_free)
        self.layouts = [
            Layout(*layout[:5], tensor.data or 0, tensor.bytes)
            for layout, tensor in zip(layouts, tensors, strict=True)
        ]

    def move(self, size: int) -> int | None:
        """Copies up to `size` more bytes of the state in. Returns the address below which every
        tensor is in, or None once all are."""
        end = ctypes.c_void_p()
        library().megaaot_arena_move(self.pointer, size, end)
        return end.value

    def release_scratch(self) -> None:
        library().megaaot_arena_release_scratch(self.pointer)


class Communicator(Handle):
    ID_BYTES = ctypes.sizeof(c.megaaot_id)

    def __init__(self, identity: bytes | None, rank: int, size: int) -> None:
        """With no identity it has no peers, and its collectives are stand-ins."""
        super().__init__()
        self.size = size
        if identity is None:
            library().megaaot_communicator_stand_in(rank, size, self.pointer)
        else:
            given = c.megaaot_id.from_buffer_copy(identity)
            library().megaaot_communicator_from_id(given, rank, size, 0, self.pointer)
        self._own(library().megaaot_communicator_free)

    @staticmethod
    def make_id() -> bytes:
        made = c.megaaot_id()
        library().megaaot_make_id(made)
        return bytes(made)

    def check(self) -> None:
        library().megaaot_communicator_check(self.pointer)

    def meet(self, failure: str | None = None) -> None:
        """Waits for all ranks, and raises on all if any has a failure."""
        library().megaaot_meet(self.pointer, failure and _encoded(failure), 0)

    def enroll(self, bundle: "Bundle") -> None:
        library().megaaot_enroll(bundle.pointer, self.pointer)

    def decline(self, failure: str | None = None) -> None:
        library().megaaot_decline(self.pointer, failure and _encoded(failure))

    def on_recorders(self, work: Callable[[], None]) -> None:
        """After a miss, runs `work` on one rank for each missing bundle, while the others wait. If
        it raises on any rank, this raises on all."""
        try:
            if library().megaaot_should_record(self.pointer):
                work()
        except Exception as error:
            with contextlib.suppress(Error):
                self.meet(f"cannot record: {error}")
            raise
        self.meet()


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
        self.name, self.arena = name, arena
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

    def ask_for_roll_call(self) -> None:
        library().megaaot_request_roll_call(self.pointer)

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

        self._reader = c.megaaot_read_function(fill)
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
            try:
                library().megaaot_load(request.pointer, self.pointer)
            except Error as error:
                error.is_from_cache = bool(library().megaaot_last_error_is_from_cache())
                raise
        self._own(library().megaaot_unload)
        history.keep_load()
        self.name = request.name
        self.key: str = library().megaaot_bundle_key(self.pointer).decode()

    def graph(self, name: str) -> ctypes.c_void_p:
        graph = ctypes.c_void_p()
        library().megaaot_find_graph(self.pointer, name.encode(), graph)
        return graph

    def tensor(self, name: str) -> Layout:
        tensor = ctypes.POINTER(c.megaaot_tensor)()
        library().megaaot_find_tensor(self.pointer, name.encode(), tensor)
        return CTensor.from_buffer(tensor.contents).layout()

    def note(self, name: str) -> str:
        text: bytes = library().megaaot_bundle_note(self.pointer, name.encode())
        return text.decode()
