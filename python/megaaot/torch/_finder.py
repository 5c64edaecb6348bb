"""Finds the bundle for a call: among those that are loaded, in the caches, or by recording it."""

import collections
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

from megaaot._errors import Error, MissError, UsageError
from megaaot._handles import Bundle, Communicator, Request, Scalar
from megaaot.torch import _code, _record, _settings
from megaaot.torch._launch import Loaded
from megaaot.torch._record import Subject

# A value that brings this many new keys within this many calls is taken to keep changing.
CHANGES_MAX, CHANGES_WINDOW = 3, 100
# From a warning up to the trainer's call.
_TRAINER = 6


class Changes:
    """Counts the calls, and notices a value of the key that keeps changing."""

    def __init__(self) -> None:
        self.calls = 0
        self._values: dict[str, dict[str, int]] = collections.defaultdict(dict)

    def check_settled(self, fields: dict[str, Scalar]) -> None:
        """Each new value costs a recording, so one that never settles would stall the run."""
        for name, value in fields.items():
            # When each value was first seen; the first is no change.
            firsts = self._values[name]
            if repr(value) in firsts:
                continue
            recent = [call for call in [*firsts.values()][1:] if call > self.calls - CHANGES_WINDOW]
            if len(recent) + 1 >= CHANGES_MAX:
                raise UsageError(
                    f"{name} keeps changing (it is now {value}), and each value needs a recording "
                    "of its own; make it a tensor on the GPU, and change that in place"
                )
            firsts[repr(value)] = self.calls


def obtain(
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


class Finder:
    """None stands for a miss that is run plainly."""

    def __init__(self, name: str, on_miss: str) -> None:
        self.name, self.on_miss = name, _settings.miss_policy(on_miss)
        self.changes = Changes()
        self.by_call: dict[tuple[Any, ...], Loaded | None] = {}
        self.by_fields: dict[str, Loaded | None] = {}
        self._collectives: dict[tuple[str, bool], str] = {}

    def forget(self) -> None:
        self.by_call.clear()
        self.by_fields.clear()

    def find(self, subject: Subject) -> Loaded | None:
        survey, call, residence = subject.survey, subject.call, subject.residence
        call.check(residence.device, survey.extras)
        own, held, parallel = call.fields(), subject.held, subject.parallel
        if held is not None:
            own["gradients:held"] = f"{len(held)} {_code.digest(repr(sorted(held)).encode())}"
        if parallel:
            own["data_parallel:sync"] = parallel.is_syncing
        identity = repr((survey.identity, own, call.dims()))
        if identity in self.by_fields:
            return self.by_fields[identity]
        self.changes.check_settled(survey.fields | call.fields())
        with torch.cuda.device(residence.device):
            # This makes the context current on this thread.
            torch.cuda.current_stream().query()
            torch.cuda.empty_cache()
            fields = survey.fields | own
            request = Request(self.name, survey.source, residence.arena, call.dims(), fields)
            communicator = parallel.communicator if parallel else None
            if communicator:
                request.give(communicator)
            record = functools.partial(_record.record, request, subject)
            bundle = obtain(request, self.on_miss, record, communicator)
            loaded = Loaded(bundle, subject) if bundle else None
        if loaded and parallel:
            self._check_collectives(loaded, (survey.identity, parallel.is_syncing))
        self.by_fields[identity] = loaded
        # So that what was recorded with no accumulation serves any count.
        if loaded and parallel and loaded.ranks["accumulates"]:
            with parallel.syncing(not parallel.is_syncing):
                self.find(subject)
        return loaded

    def _check_collectives(self, loaded: Loaded, kind: tuple[str, bool]) -> None:
        """Ranks compare what they load together, and may later launch two different shapes."""
        buckets = loaded.ranks["buckets"]
        if self._collectives.setdefault(kind, buckets) != buckets:
            raise UsageError(
                f"the step '{self.name}' makes other gradients, or in another order, for these "
                "arguments than for earlier ones, so two ranks could average unlike things; make "
                "a step of its own for each"
            )
        if loaded.ranks["is_hidden"]:
            warnings.warn(
                f"megaaot: the step '{self.name}' compiles its model whole, which hides the "
                "gradients until the backward pass ends, so averaging them overlaps nothing; "
                "compile each block instead",
                stacklevel=_TRAINER,
            )
