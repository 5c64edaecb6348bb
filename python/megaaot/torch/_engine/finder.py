"""Finds the bundle for a call of a step or a block: among those that are loaded, in the caches, or
by recording it."""

import collections
import contextlib
import warnings
from collections.abc import Callable, Hashable, MutableMapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch

from megaaot._errors import Error, MissError, UsageError
from megaaot._native.handles import Arena, Bundle, Communicator, Request, Scalar
from megaaot._native.library import library
from megaaot.torch import _settings
from megaaot.torch._calls.call import Call
from megaaot.torch._calls.trees import Given
from megaaot.torch._engine import assumptions
from megaaot.torch._engine.assumptions import Answers
from megaaot.torch._engine.budget import Budget
from megaaot.torch._engine.launcher import Launcher
from megaaot.torch._engine.watching import check_can_record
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
        """Refuses a value that keeps changing. Each costs a recording, so the run would stall."""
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

    def forgive(self) -> None:
        """Takes the changes so far to be long ago."""
        self.calls += CHANGES_WINDOW

    def excuse(self, fields: dict[str, Scalar]) -> None:
        """Doesn't count these values, which the step itself assigned and are known to settle."""
        for name, value in fields.items():
            self._values[name].setdefault(value, -CHANGES_WINDOW)


L = TypeVar("L", bound=Launcher[Any])


@dataclass(slots=True)
class Found(Generic[L]):
    reading: Reading
    launcher: L | None  # None if the call is to run the plain function


@dataclass
class Search(Generic[L]):
    """What a step or a block gives the finder, for a call that it doesn't know."""

    roots: Roots
    call: Call
    fields: dict[str, Scalar]  # of the call itself. With its dims, they make the coarse key
    arena: Arena
    device: torch.device
    configure: Callable[[Request], None]  # before the caches are asked
    record: Callable[[Request], None]
    load: Callable[[Bundle, Reading], L]
    place: Hashable = None  # what else tells two loaded bundles apart
    communicator: Communicator | None = None
    saved_area: int | None = None


class Finder(Generic[L]):
    def __init__(self, name: str, on_miss: str, loaded: MutableMapping[tuple[str, ...], L]) -> None:
        """`loaded` holds the launchers, by coarse key, reading and answers. It may be shared."""
        self._name = name
        self.on_miss, self.loaded = _settings.miss_policy(on_miss), loaded
        self.changes = Changes()
        self.follows_effects = False  # whether the last launch changed the key
        self.answers = Answers()  # of the call in progress
        self._budget = Budget(name, self.on_miss == "record")
        # By a reading and a call: a launcher for each path, with the last that was used first.
        self.by_call: dict[tuple[str, Hashable], list[L]] = {}
        self._plain: set[tuple[str, Hashable, Hashable]] = set()  # and the paths that have none
        self._recent: collections.deque[Reading] = collections.deque(maxlen=_READINGS_KEPT)

    def drop_readings(self) -> None:
        """Lets go of the objects that the recent readings were made from."""
        self._recent.clear()

    def clear(self) -> None:
        self.drop_readings()
        self.by_call.clear()
        self._plain.clear()
        self.loaded.clear()

    def after_launch(self, launcher: L, select: Callable[..., object], *arguments: Any) -> None:
        """If the launch changed the key, calls `select` to record the next call's bundle now, so
        that a short run in CI has it too. A refusal is left for that call to raise."""
        self.follows_effects = launcher.note.changes_key
        if self.follows_effects and self.on_miss == "record":
            self.answers = Answers()
            with contextlib.suppress(UsageError):
                select(*arguments)

    def is_current(self) -> bool:
        """Whether all that the last reading was made from is unchanged, the state included."""
        return bool(self._recent) and self._recent[0].guard.holds()

    def known(
        self, call: Hashable, given: Given, holding: Reading | None = None
    ) -> Found[L] | None:
        """The quick path: a call that has been seen before, under a reading that still holds.
        `holding` is a reading that has just been checked."""
        for one in self._recent:
            launcher = self._candidate(one, call)
            is_known = launcher is not None or self._is_plain(one, call)
            is_known = is_known and (not given or one.is_of(given))
            if is_known and (one is holding or one.guard.holds()):
                if one is not self._recent[0]:
                    self._recent.remove(one)
                    self._recent.appendleft(one)
                return Found(one, launcher)
        return None

    def _candidate(self, now: Reading, call: Hashable) -> L | None:
        launchers = self.by_call.get((now.identity, call), [])
        for index, one in enumerate(launchers):
            if self.answers.allows(one.note.assumptions):
                launchers.insert(0, launchers.pop(index))
                return one
        return None

    def _is_plain(self, now: Reading, call: Hashable) -> bool:
        return bool(self._plain) and (now.identity, call, self.answers.last()) in self._plain

    def passes_over(
        self, call: Hashable, given: Call, search: Callable[[], Search[L]], must: bool = False
    ) -> bool:
        """Whether the call is too rare to be recorded, and is to run plainly. It takes no reading,
        since that would cost more than a small step. With `must`, one that has been stays so."""
        if any(self._candidate(one, call) for one in self._recent):
            return False
        budget, variant = self._budget, (*given.dims().items(), self.answers.last())
        is_rare = budget.is_rare(variant) or (must and budget.has_missed(variant))
        if is_rare and (budget.has_missed(variant) or not self._may_be_stored(search())):
            budget.pass_over(variant)
            # What a plain call assigns may change the key, as a launch's effects may.
            self.follows_effects = True
            return True
        budget.serve(variant)
        return False

    def _may_be_stored(self, search: Search[L]) -> bool:
        """Whether a cache has a list for these shapes, with answers that may be this call's."""
        lists: list[str] = []

        def note(stored: str) -> dict[str, str]:
            lists.append(stored)
            return {}

        with torch.cuda.device(search.device), contextlib.suppress(Error):
            request = self._request(search)
            request.read_with(note)
            library().megaaot_look_up(request.pointer)
        return any(self.answers.allows(assumptions.split(one)[1]) for one in lists)

    def _request(self, search: Search[L]) -> Request:
        versions = ambient.versions()
        source, fields = repr(versions).encode(), {**search.fields, **versions}
        # This makes the context current on this thread.
        torch.cuda.current_stream().query()
        request = Request(self._name, source, search.arena, search.call.dims(), fields)
        if search.communicator:
            request.give(search.communicator)
        if search.saved_area is not None:
            request.use_saved_area(search.saved_area)
        return request

    def find(self, call: Hashable, search: Search[L]) -> Found[L]:
        """The slow path: takes a new reading, and loads or records the bundle if need be."""
        search.call.check_members()
        with torch.cuda.device(search.device):
            found = self._look_up(call, search)
        if found.launcher is not None:
            search.call.check_twins(found.reading.identity_tests())
            search.call.check_private(found.reading.objects, found.launcher.note.effects)
        return self._keep(call, found)

    def _look_up(self, call: Hashable, search: Search[L]) -> Found[L]:
        readings: dict[str, Reading] = {}

        def read(text: str) -> Reading:
            if text not in readings:
                readings[text] = reading.take(text, search.roots)
            return readings[text]

        coarse = repr((search.place, search.call.dims(), search.fields))
        for (other, identity, _), loaded in list(self.loaded.items()):
            may_serve = other == coarse and self.answers.allows(loaded.note.assumptions)
            if may_serve and read(loaded.list_text).identity == identity:
                return Found(read(loaded.list_text), loaded)
        for one in list(self._recent):
            if self._is_plain(one, call) and read(one.list_text).identity == one.identity:
                return Found(read(one.list_text), None)

        def fields_of(stored: str) -> dict[str, str]:
            text, assumed = assumptions.split(stored)
            return read(text).fields | self.answers.fields(assumed)

        request = self._request(search)
        search.configure(request)
        request.read_with(fields_of)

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
        text, assumed = assumptions.split(bundle.note("reads"))
        now = read(text)
        self._check_settled(now, search)
        loaded = self.loaded[coarse, now.identity, repr(assumed)] = search.load(bundle, now)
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
        if found.launcher is None:
            self._plain.add((found.reading.identity, call, self.answers.last()))
        else:
            launchers = self.by_call.setdefault((found.reading.identity, call), [])
            launchers[:] = dict.fromkeys([found.launcher, *launchers])
        return found


def _obtain(
    request: Request, on_miss: str, record: Callable[[], None], communicator: Communicator | None
) -> Bundle | None:
    """Loads the bundle, recording it first on a miss. Returns None to run the call plainly."""
    try:
        return Bundle(request)
    except Error as error:
        # A cache that is damaged or out of reach costs time, as a miss does.
        if not error.is_from_cache or on_miss == "error":
            raise
        if on_miss == "eager" or not isinstance(error, MissError):
            warnings.warn(f"megaaot: {error}", stacklevel=_TRAINER)
    if on_miss == "eager":
        return None

    def watch_and_record() -> None:
        check_can_record()
        record()

    if communicator and communicator.size > 1:
        communicator.on_recorders(watch_and_record)
    else:
        watch_and_record()
    return Bundle(request)
