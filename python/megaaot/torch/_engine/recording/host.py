"""The host's side of a recording: what the call reads there, and what it writes.

Every call that is made for a recording starts from the host as the trainer left it, and is undone
afterwards. So the graph is that of the very call that was asked for, even one that lowers a flag or
fills a cache. If its effects change the key, the call after it gets a recording of its own.
"""

import contextlib
import math
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from megaaot._errors import UsageError
from megaaot.torch._calls.trees import field_name, name_clash
from megaaot.torch._compat.patches import without_scheduler_wrappers
from megaaot.torch._engine import effects
from megaaot.torch._engine.effects import Effect
from megaaot.torch._engine.recording import progress, undo
from megaaot.torch._engine.recording.crossings import Crossings
from megaaot.torch._engine.recording.host_uses import HostUses
from megaaot.torch._engine.recording.host_values import HostValues, is_on_host
from megaaot.torch._engine.recording.origins import Origins
from megaaot.torch._key import ambient, classes, places, reading, values
from megaaot.torch._key.guard import ABSENT
from megaaot.torch._key.places import Write
from megaaot.torch._key.read_list import EVERY, ReadList
from megaaot.torch._key.reading import Reading, Roots
from megaaot.torch._key.tracing import conclude
from megaaot.torch._key.tracing.observe import Observer
from megaaot.torch._key.walk import is_vouched
from megaaot.torch._tensors import Tensors

R = TypeVar("R")

# Tracing one function again can bring the next to light.
_ATTEMPTS = 4
# How the key shows bytes, or a sequence of numbers, that is too long to show whole.
_LONG_NUMBERS = re.compile(r"""(b['"]|(\w+\()+-?\d).*\.\.\. \w+$""")


def _file_of(write: Write) -> str:
    return write.line.partition(":")[0]


def _redo(writes: list[Write]) -> None:
    for write in writes:
        write.place.set(write.new)


class Host:
    """`study` finds the call's `reading` and its `effects`. Call `reset` before each call."""

    reading: Reading

    def __init__(self, who: str, roots: Roots, crossings: Crossings | None = None) -> None:
        """With no `crossings`, the call may not read from the GPU, upload, or draw on the host."""
        self.who, self._roots, self.crossings = who, roots, crossings
        self._is_plain = False
        self.origins = Origins(lambda tensors: self._observer.on_operands(tensors))
        self.effects: list[Effect] = []
        self.changes_key = False
        self.among_ranks = ReadList()  # has the groups and places that the collectives depend on
        self._observer = Observer(roots, self.origins.on_compile)
        self._is_tracing = False
        self._pending: list[Write] | None = None  # of the call that is being traced
        self._writes: list[Write] = []  # of the last call that was traced
        self._places: list[tuple[str, Write]] = []  # of the effects, with their holders' paths
        self._first: Tensors = {}  # what that call assigned
        self._assigned_again: set[str] = set()  # by the call after it
        self._memos: list[Write] = []  # that call's writes that a launch needn't repeat
        self._forbidden: dict[Any, str] = {}
        self._starts_filled = False

    def run(self, function: Callable[[], R]) -> R:
        """Runs the user's code, and traces it if it is being studied."""
        progress.tick()
        if not self._is_tracing and self.crossings:
            with self.crossings.standing_in(self._is_plain):
                return function()
        if not self._is_tracing:
            return function()
        try:
            with (
                without_scheduler_wrappers(self._roots.inventory.optimizers.by_name.values()),
                self._following() as followed,
                self.origins,
                self._observer.tracing(sys._getframe()),
            ):
                result = function()
        finally:
            # Now, since the caller is about to take away what it has put in for the call.
            self._add_writes(self._observer.take_writes())
        if followed and followed.sources:
            # What outlasts the call would be stored as it was in this one.
            kept = conclude.held_by([result, *(write.new for write in self.pending_writes())])
            by_path = followed.sources.keys() - set(map(id, followed.arguments.values()))
            followed.lose_all(one for number, one in kept.items() if number not in by_path)
        return result

    @contextlib.contextmanager
    def _following(self) -> Iterator[HostValues | None]:
        if self.crossings is None:
            yield None
            return
        old = self._observer.log.old
        with self.crossings.tracing(lambda one: id(one) in old) as followed:
            self.origins.follower = followed.dispatch
            self._observer.interpreter.follower = HostUses(followed)
            yield followed
            followed.begin_instruction()

    def _add_writes(self, writes: list[Write]) -> None:
        known = {write.place.identity(): write for write in self.pending_writes()}
        # The recording itself follows what the call assigns in an optimizer's groups and state.
        followed = self._roots.inventory.optimizers.followed
        for write in (one for one in writes if id(one.place.holder) not in followed):
            # A GradScaler's and an autocast's notes are of one call, and mean nothing after it.
            if not isinstance(write.place.holder, torch.GradScaler | torch.autocast):
                first = known.get(write.place.identity(), write)
                known[write.place.identity()] = write._replace(old=first.old)
        self._pending = list(known.values())

    def pending_writes(self) -> list[Write]:
        """The writes so far of the call that is being traced."""
        return self._pending or []

    def forbid(self, write: Write, where: str) -> None:
        """The write is refused if it turns out to be an effect."""
        self._forbidden[write.place.identity()] = where

    def undo(self) -> None:
        """Puts the host back as the trainer left it."""
        if self._pending is not None:
            self._writes, self._pending = self._pending, None
        places.undo(self._writes)
        if self.crossings:
            self.crossings.rewind()
        if self._is_tracing and self._observer.has_imported():
            self._observer.list_objects()

    def reset(self, is_plain: bool = False) -> None:
        """Readies the host for a call. A plain one, for verification, finds each cache in the other
        state than the captured one did, so that it would show if that mattered."""
        self.undo()
        self._is_plain = is_plain
        if is_plain:
            _redo(self._memos)
        elif self._starts_filled:
            effects.apply(self.effects, self.reading.objects, self._first.__getitem__)

    def _trace(self, calls: Callable[[], None]) -> None:
        self._observer.list_objects()
        switches, self._is_tracing = ambient.switches(), True
        try:
            calls()
        except RuntimeError:
            # Making the call a second time can fail for the very thing that is refused.
            conclude.raise_any(self._observer.log.refusals, self._roots.vouched)
            raise
        finally:
            self.undo()
            self._is_tracing = False
        if name := ambient.changed_switch(switches):
            raise UsageError(
                f"{self.who} leaves PyTorch's setting '{name}' changed, which a graph can't do; "
                f"set it beforehand, or set it back inside"
            )

    def _conclude(self, writes: list[Write]) -> None:
        self._observer.log.reads.operators |= self.origins.operators
        self._observer.log.reads.merge(self.among_ranks)
        self._reads = conclude.read_list(self._observer, writes)
        self.reading = reading.take(self._reads.to_json(), self._roots)

    def study(self, warm_up: Callable[[], None], call: Callable[[], None]) -> None:
        """Traces the warm-up, and concludes the read list and the effects. The last of `warm_up`'s
        calls is the one to be recorded, and `call` makes one like it."""
        try:
            for _ in range(_ATTEMPTS):
                if self._study(warm_up):
                    break
                self._observer.forget_compiled_code()
                self._restore_kept()
                self._observer = Observer(self._roots, self.origins.on_compile)
            else:
                raise UsageError(
                    f"{self.who} runs compiled code that megaaot can't see being traced; call "
                    "torch.compiler.reset() before it"
                )
            self._observer.keep_compiled_reads(self._reads, self.reading.identity)
            if self.crossings:
                self.crossings.conclude(self.reading, self._may_have_read_data())
            self._places = self._reached(self._writes, self.reading)
            self._set_memos_aside(call)
            self.effects, self._first = self._encode(self._places, self.reading)
            if self.effects:
                self._try_successor(call)
            if self.crossings and self.crossings.assumes_every_read():
                self.origins.has_read_data = False
        finally:
            self._restore_kept()

    def _may_have_read_data(self) -> bool:
        """Whether the call used a file, an array or a long list, which the key has as a digest."""
        log = self._observer.log
        used = (one.value for one in log.snapshots.values())
        arrays = [o for o in used if is_on_host(o) or hasattr(type(o), "__array_interface__")]
        hidden = (one for one in arrays if not any(one is other for other in log.reread))
        is_cut = any(map(_LONG_NUMBERS.match, self.reading.fields.values()))
        return is_cut or bool(log.reads.files) or any(math.prod(one.shape) > 1 for one in hidden)

    def refusing_draws(self) -> contextlib.AbstractContextManager[None]:
        """Around a later call: refuses the draws on the host that a launch wouldn't make."""
        if self.crossings:
            return self.crossings.checking_work(self.who, self.reading, self.origins.host_draw)
        return undo.refusing_host_draws(self.who, self.origins.host_draw)

    def reached(self) -> dict[int, str]:
        """The path of each object that the key reaches, by its id, once that is known."""
        return {} if self._is_tracing else reading.paths_of(self.reading.objects)

    def changed_objects(self) -> dict[str, Any]:
        """What each effect changes, by the effect's name."""
        return {effects.name_of(path, w.place.key): w.place.holder for path, w in self._places}

    def has_read(self, kind: type, name: str) -> bool:
        """Whether the calls that were studied may have read this attribute of such an object."""
        names = {*self._reads.classes.get(classes.label(kind), ()), *self._reads.anywhere}
        return name in names or EVERY in names

    def _study(self, warm_up: Callable[[], None]) -> bool:
        """False if Dynamo has to compile its code again, so that its reads are logged."""
        self._trace(warm_up)
        if self._observer.has_stale_code(None):
            return False
        if self.crossings:
            self._observer.log.advanced, self._observer.log.reread = self.crossings.settle()
        self._conclude(self._writes)
        return not self._observer.has_stale_code(self.reading.identity)

    def _restore_kept(self) -> None:
        # The earliest goes last, since two generators may share one state.
        for kept in reversed(self._observer.log.snapshots.values()):
            kept.restore()
        self._observer.log.snapshots.clear()
        self._observer.log.old.clear()

    def _reached(self, writes: list[Write], now: Reading) -> list[tuple[str, Write]]:
        """The writes to objects in the key, each with its holder's path. The rest are vouched for,
        or are to Python's own caches."""
        paths, vouched = reading.paths_of(now.objects), set(map(id, now.vouched_objects))
        return [
            (path, write)
            for write in writes
            if id(write.place.holder) not in vouched
            and (path := paths.get(id(write.place.holder))) is not None
            and not is_vouched(effects.name_of(path, write.place.key), self._roots.vouched)
        ]

    def _is_storable(self, path: str, write: Write) -> bool:
        try:
            effects.encode(path, write.place, write.new, self.reading, {})
        except (values.UnstorableError, RecursionError):
            return False
        return True

    def _set_memos_aside(self, call: Callable[[], None]) -> None:
        """Leaves a library's memos out of the effects.

        A library may work out a helper at its first call and keep it, as einops does. No later
        process could make that, and none needs to, if it only fills an empty place outside the
        state, holds no tensor, and is left alone from then on. What the same file notes beside it
        is left out with it."""
        state = [field_name(name) for name in self._roots.state]
        outside = [(path, write) for path, write in self._places if not is_vouched(path, state)]
        files = {_file_of(write) for path, write in outside if not self._is_storable(path, write)}
        memos = [write for _, write in outside if _file_of(write) in files]
        held = conclude.held_by([write.new for write in memos])
        only_fill = all(any(write.old is one for one in (None, False, ABSENT)) for write in memos)
        if not memos or not only_fill or any(map(torch.is_tensor, held.values())):
            return
        writes, self._writes = self._writes, []
        _redo(memos)
        try:
            self._trace(call)
            filled = {write.place.identity() for write in memos}
            is_settled = not any(
                id(write.place.holder) in held or write.place.identity() in filled
                for write in self._writes
            )
        finally:
            self._writes = writes
            places.undo(memos)
        if is_settled:
            self._memos = memos
            self._places = [one for one in self._places if one[1].place.identity() not in filled]

    def _encode(
        self, reached: list[tuple[str, Write]], now: Reading
    ) -> tuple[list[Effect], Tensors]:
        found: list[Effect] = []
        tensors: Tensors = {}
        numbers: effects.Numbers = {}
        for path, write in reached:
            name = effects.name_of(path, write.place.key)
            if where := self._forbidden.get(write.place.identity()):
                text = f"{write.line} assigns {name} {where}, which a graph can't do"
                raise conclude.refusal(text, name)
            try:
                effect, made = effects.encode(path, write.place, write.new, now, numbers)
            except (values.UnstorableError, RecursionError) as error:
                kind = error if isinstance(error, values.UnstorableError) else "cycle"
                text = f"{write.line} assigns {name} a {kind}, which a later process couldn't make"
                if callable(write.new) and (write.old is ABSENT or write.old is None):
                    text += " (if only the model's first call does so, make one such call first)"
                raise conclude.refusal(text, name) from None
            found.append(effect)
            for clash in made.keys() & tensors.keys():
                raise name_clash(clash)
            tensors |= made
        return found, tensors

    def _try_successor(self, call: Callable[[], None]) -> None:
        """Makes the call that would come next, to see that the effects settle."""
        text, writes = self.reading.list_text, self._writes
        kept = {name: tensor.detach().clone() for name, tensor in self._first.items()}
        trained = [name for name, tensor in self._first.items() if tensor.requires_grad]
        self._first = {name: tensor.detach() for name, tensor in self._first.items()}
        first = effects.apply(self.effects, self.reading.objects, kept.__getitem__)
        try:
            after = reading.take(text, self._roots)
            self.changes_key = after.identity != self.reading.identity
            if self.changes_key or (trained and after.extras()):
                self._call_after(after, call, {name: kept[name] for name in trained})
        finally:
            places.undo(first)
            self._writes = writes

    def _call_after(self, after: Reading, call: Callable[[], None], trained: Tensors) -> None:
        for tensor in trained.values():
            tensor.requires_grad_()
        self._writes = []
        self._trace(call)
        for name, tensor in trained.items():
            if tensor.grad is not None:
                raise UsageError(
                    f"{self.who} keeps {name.rpartition(':')[0]} with its history, and the next "
                    "call differentiates through that; detach it, or work it out at each call"
                )
            tensor.requires_grad_(False)
        memos = {write.place.identity() for write in self._memos}
        writes = [write for write in self._writes if write.place.identity() not in memos]
        found, tensors = self._encode(self._reached(writes, after), after)
        self._assigned_again = set(tensors)
        second = effects.apply(found, after.objects, lambda name: tensors[name].detach().clone())
        try:
            changed = after.differences(reading.take(after.list_text, self._roots))
        finally:
            places.undo(second)
        if changed:
            lines = {write.line for write in writes}
            raise UsageError(
                f"{self.who} changes {', '.join(changed[:4])} at every call ({min(lines)}), which "
                f"a graph can't do; keep that outside {self.who}, or in a tensor that it changes "
                "in place. If it can't affect what the GPU computes, say so with "
                f"vouch=[{changed[0]!r}]"
            )

    def start_filled(self) -> bool:
        """For a call that fills its caches from the host, which a graph can't. If what it puts
        there is pure, the graph can be that of the call after it, with the caches as constants.
        Returns whether that is so; verification then shows that the two calls do the same."""
        once = [t for name, t in self._first.items() if name not in self._assigned_again]
        if not self.changes_key or not all(map(self.origins.is_pure, once)):
            return False
        if self.origins.has_read_data:
            return False
        self.undo()
        if self.crossings and (self.crossings.assumptions or self.crossings.work):
            return False
        # The filled call uploads nothing, and a plain one may as it likes.
        self.crossings = None
        self._conclude(self._writes)
        self._starts_filled = True
        return True

    def assigned(self) -> Tensors:
        """The GPU tensors that the last call has assigned. It must have had the same effects."""
        tensors: Tensors = {}
        if self._is_tracing:
            return tensors
        numbers: effects.Numbers = {}
        for (path, write), effect in zip(self._places, self.effects, strict=True):
            try:
                place = write.place
                now, made = effects.encode(path, place, place.get(), self.reading, numbers)
            except values.UnstorableError:
                now, made = [], {}
            if repr(now) != repr(effect):
                raise UsageError(
                    f"{write.line} assigns {effects.name_of(path, write.place.key)} a value that "
                    "differs from call to call, which a graph can't do; assign a tensor on the GPU"
                )
            tensors |= made
        return tensors

    def drop_samples(self) -> None:
        """Lets go of the tensors that the warm-up assigned, unless they are to be constants."""
        self._writes = [write._replace(new=None) for write in self._writes]
        self._places = [(path, write._replace(new=None)) for path, write in self._places]
        self._first = self._first if self._starts_filled else {}

    def check_unchanged(self) -> None:
        """Refuses a change to the key that no instruction was seen to make. A launch loses it."""
        changed = self.reading.differences(reading.take(self.reading.list_text, self._roots))
        if changed:
            raise UsageError(
                f"{self.who} changes {', '.join(changed[:4])} in a way that a graph can't; do that "
                f"outside {self.who}"
            )
