"""Watches calls of a step, whether its code runs or Dynamo traces it, and takes notes of them."""

import contextlib
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from megaaot.torch._key import code, dynamo, instructions, natives, stack, tracer, zones
from megaaot.torch._key.notes import Notes, Site
from megaaot.torch._key.places import Write
from megaaot.torch._key.read_list import ReadList
from megaaot.torch._key.reading import Roots
from megaaot.torch._key.walk import is_vouched
from megaaot.torch._key.zones import Zone


class Ran(NamedTuple):
    body: types.CodeType
    home: dict[str, Any]  # its globals
    is_compilers: bool  # whether only a compiler ran or traced it


def _is_lazy_import(frame: types.FrameType) -> bool:
    """A package's `__getattr__`. The walk asks the package for those parts itself."""
    body = frame.f_code
    if body.co_name != "__getattr__":
        return False
    if getattr(frame.f_globals.get("__getattr__"), "__code__", None) is body:
        return True
    return body.co_argcount == 2 and isinstance(
        frame.f_locals[body.co_varnames[0]], types.ModuleType
    )


class Observer:
    """It is the tracer's listener."""

    def __init__(self, roots: Roots, on_compile: Callable[[bool], None]) -> None:
        self.roots = roots
        self.notes = Notes(roots.inventory)
        self.interpreter = instructions.Interpreter(self.notes)
        self.functions: dict[int, Ran] = {}  # by the id of the code, since lambdas share labels
        self.cache_calls: dict[int, int] = {}  # of each cached function, before it was watched
        self._follower = dynamo.Follower(self.notes, self.interpreter, self._ran, on_compile)
        self._made_earlier: dict[int, types.CodeType] = {}  # by Dynamo, and run by these calls
        self._originals: dict[int, types.CodeType] = {}
        self._modules = frozenset(sys.modules)
        self._answering: types.FrameType | None = None  # of a cached function that is running

    @property
    def is_compiling(self) -> bool:
        return self.notes.is_compiling

    def is_compilers_work(self, body: types.CodeType) -> bool:
        return dynamo.original_of(body) is not None

    def on_operands(self, tensors: list[torch.Tensor]) -> None:
        """Refuses a cached function that computes from the state. A lookup would call it before
        the step, where the state may not be as the step's own call finds it."""
        answering, frame = self._answering, sys._getframe()
        if answering is None:
            return
        while frame is not answering and frame.f_back:
            frame = frame.f_back
        is_foreign = zones.of_code(answering.f_code, answering.f_globals) is Zone.FOREIGN
        if frame is not answering or not is_foreign:
            self._answering = None
        elif any(map(self.roots.inventory.is_state, tensors)):
            label = code.label(frame.f_code, frame.f_globals)
            site = Site(frame.f_code, frame.f_globals, Zone.FOREIGN, frame)
            self.notes.refuse(label, site, f"computes from the state in {label}, which is cached")

    def closes(self, frame: types.FrameType) -> bool:
        body = frame.f_code
        if (dynamo.original_of(body) or body) in self.interpreter.answered:
            self.interpreter.answered, self._answering = set(), frame
            return True
        label = code.label(body, frame.f_globals)
        return _is_lazy_import(frame) or is_vouched(label, self.roots.vouched)

    def started(self, frame: types.FrameType, zone: Zone) -> None:
        body = frame.f_code
        if (original := dynamo.original_of(body)) is not None:
            self._originals[id(body)] = original
            if not any(body is made for made in self._follower.made):
                self._made_earlier[id(body)] = body
        elif not dynamo.is_continuation(body):
            self._ran(Site(body, frame.f_globals, zone, frame))

    def _ran(self, site: Site) -> None:
        known = self.functions.get(id(site.code))
        if known is None or (known.is_compilers and not self.is_compiling):
            self.functions[id(site.code)] = Ran(site.code, site.home, self.is_compiling)
            self.notes.reads.ran.add(code.mark(site.code, site.home))

    def wants(self, instruction: stack.Instruction) -> bool:
        return instructions.matters(instruction)

    def running(self, frame: types.FrameType, one: stack.Instruction) -> None:
        body, home = frame.f_code, frame.f_globals
        original = self._originals.get(id(body))
        if original is not None or dynamo.is_continuation(body):
            # Dynamo keeps its graphs and helpers among the function's globals.
            is_own = (
                code.is_compilers(one.argument) or one.argument not in (original or body).co_names
            )
            if "GLOBAL" in one.name and is_own:
                return
        site = Site(body, home, zones.of_code(body, home), frame)
        if one.name in instructions.CELL_USES:
            self.interpreter.cell(one, stack.slots(frame, one.number, one.number + 1)[0], site)
        else:
            self.interpreter.run(one, lambda n: stack.slots(frame, one.top - n, one.top), site)

    def take_stock(self) -> None:
        """Notes which objects there are. Those that later calls make are then their own."""
        for one in [one for one in self.notes.old.take() if type(one) is natives.CACHED_FUNCTION]:
            self.cache_calls.setdefault(id(one), sum(one.cache_info()[:2]))

    def has_imported(self) -> bool:
        """Whether a call has made objects that are not its own: a module's, or a cache's."""
        new = sys.modules.keys() - self._modules
        self._modules = frozenset(sys.modules)
        is_watched = (zones.of_module(name) is Zone.FOREIGN for name in new)
        return any(is_watched) or bool(self.interpreter.questions)

    @contextlib.contextmanager
    def watching(self, root: types.FrameType) -> Iterator[None]:
        """For what `root` calls."""
        made = tracer.Tracer(self)
        dynamo.leave_alone(made.callbacks())
        # sys.settrace doesn't reach autograd's threads.
        is_threaded = tracer.HAS_MONITORING and torch.autograd.is_multithreading_enabled()
        with (
            self._follower.following(),
            torch.autograd.set_multithreading_enabled(is_threaded),
            made.tracing(root),
        ):
            yield

    def take_writes(self) -> list[Write]:
        """Since the last time. One that changed nothing is right only from the same value."""
        changed, unchanged = self.notes.journal.writes()
        self._answering = None
        self.notes.journal.clear()
        site = Site(Observer.take_writes.__code__, {}, Zone.PYTORCH, sys._getframe())
        for place in unchanged:
            self.notes.read_place(place, site)
        self.notes.journal.clear()
        return changed

    def has_stale_code(self, identity: str | None) -> bool:
        """Whether these calls ran earlier code of Dynamo's that may not be what it would make now.

        Its own guards miss some changes, such as a new hook or a patched layer, and a recording of
        such code would be wrong for every other process.
        """
        traces = dynamo.traces()
        return any(
            made not in traces or identity not in (None, traces[made].identity)
            for made in self._made_earlier.values()
        )

    def forget_compiled_code(self) -> None:
        for made in (*self._made_earlier.values(), *self._follower.made):
            dynamo.forget(made)

    def add_earlier_traces(self) -> None:
        for made in self._made_earlier.values():
            trace, notes = dynamo.traces()[made], self.notes
            notes.reads.merge(trace.reads)
            notes.traced |= trace.traced
            for holder, keys in trace.shared:
                notes.shared[id(holder)] = holder
                ours = notes.dict_keys.get(id(holder), set())
                notes.dict_keys[id(holder)] = None if keys is None or ours is None else keys | ours

    def keep_traces(self, reads: ReadList, identity: str) -> None:
        notes = self.notes
        shared = [(holder, notes.dict_keys.get(number)) for number, holder in notes.shared.items()]
        for made in self._follower.made:
            dynamo.traces()[made] = dynamo.Trace(reads, frozenset(notes.traced), shared, identity)
