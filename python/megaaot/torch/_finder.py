"""Finds the bundle for a call of a step or a block: among those that are loaded, in the caches, or
by recording it."""

import collections
import warnings
from collections.abc import Callable, Hashable, MutableMapping
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from megaaot._errors import Error, MissError, UsageError
from megaaot._handles import Bundle, Communicator, Request, Scalar
from megaaot.torch import _settings
from megaaot.torch._call import Call
from megaaot.torch._key import ambient, reading
from megaaot.torch._key.reading import Reading, Roots

# A value that brings this many new keys within this many calls is taken to keep changing.
CHANGES_MAX, CHANGES_WINDOW = 3, 100
# Training, evaluation and a checkpoint's first pass each have a reading, and they alternate.
_READINGS_KEPT = 8
# From a warning up to the trainer's call.
_TRAINER = 7


class Changes:
    """Counts the calls, and notices a value of the key that keeps changing."""

    def __init__(self) -> None:
        self.calls = 0
        self._values: dict[str, dict[Scalar, int]] = collections.defaultdict(dict)

    def check_settled(self, fields: dict[str, Scalar]) -> None:
        """Each new value costs a recording, so one that never settles would stall the run."""
        for name, value in fields.items():
            # When each value was first seen; the first is no change.
            firsts = self._values[name]
            if value in firsts:
                continue
            recent = [call for call in [*firsts.values()][1:] if call > self.calls - CHANGES_WINDOW]
            if len(recent) + 1 >= CHANGES_MAX:
                raise UsageError(
                    f"{name} keeps changing (it is now {value}), and each value needs a recording "
                    "of its own; make it a tensor on the GPU, and change that in place"
                )
            firsts[value] = self.calls

    def excuse(self, fields: dict[str, Scalar]) -> None:
        """These values are the step's own work, and were seen to settle when it was recorded."""
        for name, value in fields.items():
            self._values[name].setdefault(value, -CHANGES_WINDOW)


class Launchable(Protocol):
    list_text: str


L = TypeVar("L", bound=Launchable)


@dataclass(slots=True)
class Found(Generic[L]):
    reading: Reading
    loaded: L | None  # None stands for a miss that is run plainly


@dataclass
class Search(Generic[L]):
    """What a step or a block gives the finder, for a call that it doesn't know."""

    roots: Roots
    call: Call
    fields: dict[str, Scalar]  # of the call itself. With its dims, they make the coarse key
    request: Callable[[bytes, dict[str, int], dict[str, Scalar]], Request]  # given the source too
    record: Callable[[Request], None]
    load: Callable[[Bundle, Reading], L]
    place: Hashable = None  # what else tells two loaded bundles apart
    communicator: Communicator | None = None


class Finder(Generic[L]):
    def __init__(self, on_miss: str, loaded: MutableMapping[tuple[str, str], L]) -> None:
        """`loaded` is by coarse key and reading. Finders may share it."""
        self.on_miss, self.loaded = _settings.miss_policy(on_miss), loaded
        self.changes = Changes()
        self.follows_effects = False  # whether the last launch changed the key
        self.by_call: dict[tuple[str, Hashable], L | None] = {}
        self._recent: collections.deque[Reading] = collections.deque(maxlen=_READINGS_KEPT)

    def drop_readings(self) -> None:
        """They hold the objects that they were made from."""
        self._recent.clear()

    def known(self, call: Hashable, holding: Reading | None = None) -> Found[L] | None:
        """`holding` is a reading that has just been checked."""
        for one in self._recent:
            if (one.identity, call) in self.by_call and (one is holding or one.watch.holds()):
                if one is not self._recent[0]:
                    self._recent.remove(one)
                    self._recent.appendleft(one)
                return Found(one, self.by_call[one.identity, call])
        return None

    def find(self, call: Hashable, search: Search[L]) -> Found[L]:
        found = self._look_up(call, search)
        if found.loaded is not None:
            search.call.check_twins(found.reading.identity_tests())
        return self._keep(call, found)

    def _look_up(self, call: Hashable, search: Search[L]) -> Found[L]:
        readings: dict[str, Reading] = {}

        def read(text: str) -> Reading:
            if text not in readings:
                readings[text] = reading.take(text, search.roots)
            return readings[text]

        coarse = repr((search.place, search.call.dims(), search.fields))
        for (other, identity), loaded in list(self.loaded.items()):
            if other == coarse and read(loaded.list_text).identity == identity:
                return Found(read(loaded.list_text), loaded)
        for one in list(self._recent):
            is_plain = self.by_call.get((one.identity, call), one) is None
            if is_plain and read(one.list_text).identity == one.identity:
                return Found(read(one.list_text), None)
        versions = ambient.versions()
        request = search.request(
            repr(versions).encode(), search.call.dims(), {**search.fields, **versions}
        )
        request.read_with(lambda text: read(text).fields)

        def record() -> None:
            for tried in list(readings.values())[:1]:
                self._check_settled(tried, search)
            readings.clear()
            try:
                search.record(request)
            finally:
                readings.clear()

        bundle = _obtain(request, self.on_miss, record, search.communicator)
        if bundle is None:
            return Found(read(next(iter(readings), reading.NOTHING_READ)), None)
        now = read(bundle.note("reads"))
        self._check_settled(now, search)
        loaded = self.loaded[coarse, now.identity] = search.load(bundle, now)
        return Found(now, loaded)

    def _check_settled(self, now: Reading, search: Search[L]) -> None:
        if self.follows_effects:
            self.changes.excuse({**now.fields})
        arguments = {k: v for k, v in search.fields.items() if k.startswith("argument:")}
        self.changes.check_settled({**now.fields, **arguments})

    def _keep(self, call: Hashable, found: Found[L]) -> Found[L]:
        for old in [one for one in self._recent if one.identity == found.reading.identity]:
            self._recent.remove(old)
        self._recent.appendleft(found.reading)
        self.by_call[found.reading.identity, call] = found.loaded
        return found


def _obtain(
    request: Request, on_miss: str, record: Callable[[], None], communicator: Communicator | None
) -> Bundle | None:
    """None stands for a miss that is to be run plainly."""
    has_peers = communicator is not None and communicator.size > 1
    try:
        return Bundle(request)
    except Error as error:
        # A cache that is damaged or out of reach costs time, as a miss does. With ranks, the
        # loader has called that a miss already, and any other failure is theirs.
        is_final = str(error).startswith("cannot load") or isinstance(error, UsageError)
        if has_peers:
            is_final = not isinstance(error, MissError)
        if is_final or on_miss == "error":
            raise
        if on_miss == "eager" or not isinstance(error, MissError):
            warnings.warn(f"megaaot: {error}", stacklevel=_TRAINER)
    if on_miss == "eager":
        return None

    def watch_and_record() -> None:
        _settings.check_watching()
        record()

    if communicator and has_peers:
        communicator.on_recorders(watch_and_record)
    else:
        watch_and_record()
    return Bundle(request)
