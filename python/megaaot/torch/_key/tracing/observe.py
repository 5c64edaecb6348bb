"""Traces the calls of a step, whether its code runs or Dynamo compiles it, into one log."""

import contextlib
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from megaaot.torch import _compat
from megaaot.torch._compat import dynamo
from megaaot.torch._compat.ranks import clear_dtensor_caches
from megaaot.torch._key import authors, code, natives
from megaaot.torch._key.authors import Author
from megaaot.torch._key.places import Write
from megaaot.torch._key.read_list import ReadList
from megaaot.torch._key.reading import Roots
from megaaot.torch._key.tracing import compiled, instructions, ranks, stack, tracer
from megaaot.torch._key.tracing.access_log import AccessLog, Site
from megaaot.torch._key.walk import is_vouched


class Ran(NamedTuple):
    body: types.CodeType
    scope: dict[str, Any]  # its globals
    only_compiled: bool  # whether only a compiler ran or traced it


def _is_lazy_import(frame: types.FrameType) -> bool:
    """Whether it is a package's `__getattr__`. The walk asks the package for such parts itself."""
    body = frame.f_code
    if body.co_name != "__getattr__":
        return False
    # A class's takes `self` too. A package's may have been made by a helper in another module.
    if body.co_argcount == 1 and not body.co_flags & inspect.CO_VARARGS:
        return True
    return body.co_argcount == 2 and isinstance(
        frame.f_locals[body.co_varnames[0]], types.ModuleType
    )


class Observer:
    """Listens to the tracer and to Dynamo, and keeps the log."""

    def __init__(self, roots: Roots, on_compile: Callable[[bool], None]) -> None:
        self.roots = roots
        self.log = AccessLog(roots)
        self.interpreter = instructions.Interpreter(self.log)
        self.functions: dict[int, Ran] = {}  # by the id of the code, since lambdas share labels
        self.cache_calls: dict[int, int] = {}  # of each cached function, before it was traced
        self._hooks = compiled.DynamoTracer(self.log, self.interpreter, self._ran, on_compile).hooks
        self._made_earlier: dict[int, types.CodeType] = {}  # by Dynamo, and run by these calls
        self._originals: dict[int, types.CodeType] = {}
        self._modules = frozenset(sys.modules)
        self._has_dtensors = clear_dtensor_caches()
        self._answering: types.FrameType | None = None  # of a cached function that is running

    @property
    def is_compiling(self) -> bool:
        return self.log.is_compiling

    def is_made_by_dynamo(self, body: types.CodeType) -> bool:
        return dynamo.original_of(body) is not None

    def on_operands(self, tensors: list[torch.Tensor]) -> None:
        """Refuses a cached function that computes from the state. A lookup would call it before
        the step, where the state may not be as the step's own call finds it."""
        answering, frame = self._answering, sys._getframe()
        if answering is None:
            return
        while frame is not answering and frame.f_back:
            frame = frame.f_back
        is_users = authors.of_code(answering.f_code, answering.f_globals) is Author.USER
        if frame is not answering or not is_users:
            self._answering = None
        elif any(map(self.roots.inventory.is_state, tensors)):
            label = code.label(frame.f_code, frame.f_globals)
            site = Site(frame.f_code, frame.f_globals, Author.USER, frame)
            self.log.refuse(label, site, f"computes from the state in {label}, which is cached")

    def ignores(self, frame: types.FrameType) -> bool:
        body = frame.f_code
        if (dynamo.original_of(body) or body) in self.interpreter.answered:
            self.interpreter.answered, self._answering = set(), frame
            return True
        label = code.label(body, frame.f_globals)
        return _is_lazy_import(frame) or is_vouched(label, self.roots.vouched)

    def started(self, frame: types.FrameType, author: Author) -> None:
        body = frame.f_code
        if (original := dynamo.original_of(body)) is not None:
            self._originals[id(body)] = original
            if not any(body is made for made in self._hooks.made):
                self._made_earlier[id(body)] = body
        elif not dynamo.is_continuation(body):
            self._ran(Site(body, frame.f_globals, author, frame))

    def _ran(self, site: Site) -> None:
        known = self.functions.get(id(site.code))
        if known is None or (known.only_compiled and not self.is_compiling):
            self.functions[id(site.code)] = Ran(site.code, site.scope, self.is_compiling)
            self.log.reads.ran.add(code.tag(site.code, site.scope))

    def wants(self, instruction: stack.Instruction) -> bool:
        return instructions.matters(instruction)

    def running(self, frame: types.FrameType, one: stack.Instruction) -> None:
        body, scope = frame.f_code, frame.f_globals
        original = self._originals.get(id(body))
        if original is not None or dynamo.is_continuation(body):
            # Dynamo keeps its graphs and helpers among the function's globals.
            is_own = (
                _compat.is_dynamo_global(one.argument)
                or one.argument not in (original or body).co_names
            )
            if "GLOBAL" in one.name and is_own:
                return
        site = Site(body, scope, authors.of_code(body, scope), frame)
        if one.name in instructions.CELL_USES:
            self.interpreter.cell(one, stack.read(frame, one.number, one.number + 1)[0], site)
        else:
            self.interpreter.run(one, lambda n: stack.read(frame, one.top - n, one.top), site)

    def list_objects(self) -> None:
        """Lists which objects there are. Those that later calls make are then their own."""
        for one in [one for one in self.log.old.take() if type(one) is natives.CACHED_FUNCTION]:
            self.cache_calls.setdefault(id(one), sum(one.cache_info()[:2]))
        # Now, since a recording puts entries there before a call, and those would pass for frozen.
        for optimizer in self.roots.inventory.optimizers.by_name.values():
            groups, state = vars(optimizer).get("param_groups", []), vars(optimizer).get("state")
            for holder in (groups, *groups, state, *(state.values() if state else ())):
                self.log.old.open(holder)

    def has_imported(self) -> bool:
        """Whether a call has made objects that are not its own: a module's, or a cache's."""
        new = sys.modules.keys() - self._modules
        self._modules = frozenset(sys.modules)
        is_users = (authors.of_module(name) is Author.USER for name in new)
        return any(is_users) or bool(self.interpreter.questions)

    @contextlib.contextmanager
    def tracing(self, root: types.FrameType) -> Iterator[None]:
        """Traces what `root` calls."""
        made = tracer.Tracer(self)
        _compat.leave_alone(made.callbacks())
        # sys.settrace doesn't reach autograd's threads.
        is_threaded = tracer.HAS_MONITORING and torch.autograd.is_multithreading_enabled()
        # DTensor keeps what it has worked out by thread, and only this one's can be cleared.
        is_threaded &= not self._has_dtensors
        with (
            self._hooks.installed(),
            ranks.watching(self.log.reads, root),
            torch.autograd.set_multithreading_enabled(is_threaded),
            made.tracing(root),
        ):
            yield

    def take_writes(self) -> list[Write]:
        """The writes since this was last called. One that changed nothing is logged as a read,
        since it would change something in a process where the place holds another value."""
        changed, unchanged = self.log.journal.writes()
        self._answering = None
        self.log.journal.clear()
        site = Site(Observer.take_writes.__code__, {}, Author.PYTORCH, sys._getframe())
        for place in unchanged:
            self.log.read_place(place, site)
        self.log.journal.clear()
        return changed

    def has_stale_code(self, identity: str | None) -> bool:
        """Whether these calls ran earlier code of Dynamo's that may not be what it would make now.

        Its own guards miss some changes, such as a new hook or a patched layer, and a recording of
        such code would be wrong for every other process.
        """
        known = compiled.reads_by_code()
        return any(
            made not in known or identity not in (None, known[made].identity)
            for made in self._made_earlier.values()
        )

    def forget_compiled_code(self) -> None:
        for made in (*self._made_earlier.values(), *self._hooks.made):
            dynamo.forget(made)

    def add_earlier_reads(self) -> None:
        for made in self._made_earlier.values():
            earlier, log = compiled.reads_by_code()[made], self.log
            log.reads.merge(earlier.reads)
            log.dynamo_names |= earlier.dynamo_names
            for holder, keys in earlier.shared:
                log.shared[id(holder)] = holder
                ours = log.dict_keys.get(id(holder), set())
                log.dict_keys[id(holder)] = None if keys is None or ours is None else keys | ours

    def keep_compiled_reads(self, reads: ReadList, identity: str) -> None:
        log = self.log
        shared = [(holder, log.dict_keys.get(number)) for number, holder in log.shared.items()]
        kept = compiled.CompiledReads(reads, frozenset(log.dynamo_names), shared, identity)
        for made in self._hooks.made:
            compiled.reads_by_code()[made] = kept
