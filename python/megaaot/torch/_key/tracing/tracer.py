"""Tells a listener of each function that a call runs, and of each instruction in them.

Python 3.12 has sys.monitoring, under which untraced code, such as a compiler, runs at full speed.
Older ones have only sys.settrace.
"""

import contextlib
import enum
import gc
import sys
import threading
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple, Protocol

from megaaot._errors import MachineError
from megaaot.torch._compat import fsdp
from megaaot.torch._key import authors
from megaaot.torch._key.authors import Author
from megaaot.torch._key.tracing import stack

HAS_MONITORING = sys.version_info >= (3, 12)
# PyTorch's compilers run these themselves, so a patch of what they call has to be seen there.
_FUNCTIONAL = authors.TORCH + "nn/functional.py"
# The parts of PyTorch that are traced even when machinery calls them: it does so for the step.
_FOR_STEPS = tuple(
    authors.TORCH + part for part in ("nn/", "optim/", "amp/", "utils/checkpoint.py")
)


class Listener(Protocol):
    @property
    def is_compiling(self) -> bool: ...

    def is_made_by_dynamo(self, code: CodeType) -> bool:
        """Whether Dynamo made it from other code."""

    def ignores(self, frame: FrameType) -> bool:
        """Whether the frame, and all that runs beneath it, is to go untraced."""

    def started(self, frame: FrameType, author: Author) -> None: ...

    def wants(self, instruction: stack.Instruction) -> bool: ...

    def running(self, frame: FrameType, instruction: stack.Instruction) -> None: ...


class _State(enum.Enum):
    TRACED = enum.auto()
    PASSED = enum.auto()  # it isn't traced, and what it calls may be
    IGNORED = enum.auto()  # neither it nor anything that it calls is traced


class _Facts(NamedTuple):
    code: CodeType  # held, so that no other has its id
    author: Author
    is_ignored: bool
    is_own: bool  # whether it is traced whoever calls it, rather than only from traced code


def _is_starting_workers(frame: FrameType | None) -> bool:
    """Whether a frame that isn't traced is one of multiprocessing's. A compiler uses that for its
    workers and its progress bar, and other packages patch it."""
    return frame is not None and str(frame.f_globals.get("__name__")).startswith("multiprocessing.")


def _is_for_fsdp(frame: FrameType) -> bool:
    """Whether FSDP is taking a layer's arguments or results apart, which runs the user's code."""
    return frame.f_code.co_filename.endswith(fsdp.TREE_FILES) and fsdp.is_its_code(frame.f_back)


class Tracer:
    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        # By the frame's id. Each frame that starts sets its own, so an old entry is never read.
        self._states: dict[int, _State] = {}
        self._instructions: dict[int, tuple[CodeType, dict[int, stack.Instruction]]] = {}
        self._facts: dict[int, _Facts] = {}
        self._root: FrameType | None = None
        self._collecting: int | None = None  # the thread that is collecting garbage
        # A data loader's or a logger's thread is not the step's. Autograd's are not Python's own.
        self._strangers = {
            thread.ident
            for thread in threading.enumerate()
            if thread is not threading.current_thread() and "Dummy" not in type(thread).__name__
        }

    def _facts_of(self, frame: FrameType) -> _Facts:
        code = frame.f_code
        facts = self._facts.get(id(code))
        if facts is None:
            author, scope = authors.of_code(code, frame.f_globals), frame.f_globals
            # Dynamo compiles a Sequential or a partial inside a wrapper of its own, and the code
            # that it makes has that wrapper's file.
            if author is Author.MACHINERY and self._listener.is_made_by_dynamo(code):
                author = Author.USER
            is_own = author is Author.USER and not authors.is_tool(scope)
            is_own |= author is Author.PYTORCH and code.co_filename.startswith(_FOR_STEPS)
            facts = self._facts[id(code)] = _Facts(
                code, author, authors.is_ignored(code, scope), is_own
            )
        return facts

    def _state_of(self, frame: FrameType | None) -> _State:
        if frame is None or self._facts_of(frame).author is Author.MACHINERY:
            return _State.PASSED
        return self._states.get(id(frame), _State.PASSED)

    def _is_beneath_ignored(self, frame: FrameType) -> bool:
        caller = frame.f_back
        while caller is not None and caller is not self._root:
            if (state := self._state_of(caller)) is not _State.PASSED:
                return state is _State.IGNORED
            caller = caller.f_back
        return False

    def _decide(self, frame: FrameType, facts: _Facts) -> _State:
        """Whether to trace a frame. Mostly its caller alone decides: a compiler makes millions."""
        caller = frame.f_back
        above = self._state_of(caller)
        if above is _State.IGNORED or facts.is_ignored:
            return _State.IGNORED
        if self._listener.is_compiling and facts.author is Author.PYTORCH:
            is_for_user = caller and self._facts_of(caller).author is Author.USER
            if facts.code.co_filename != _FUNCTIONAL and not is_for_user:
                return _State.PASSED
        if above is _State.PASSED:
            if not (facts.is_own or _is_for_fsdp(frame)) or _is_starting_workers(caller):
                return _State.PASSED
            if self._is_beneath_ignored(frame):
                return _State.IGNORED
        thread = threading.get_ident()
        if thread in self._strangers or thread == self._collecting or self._listener.ignores(frame):
            return _State.IGNORED
        return _State.TRACED

    def _start(self, frame: FrameType) -> bool | None:
        """Whether it is traced, or None if its code never is."""
        facts = self._facts_of(frame)
        code, author = facts.code, facts.author
        if author is Author.MACHINERY:
            return None
        state = self._states[id(frame)] = self._decide(frame, facts)
        if state is not _State.TRACED:
            return False
        if id(code) not in self._instructions:
            wanted = stack.instructions_of(code).items()
            by_offset = {at: one for at, one in wanted if self._listener.wants(one)}
            self._instructions[id(code)] = code, by_offset
        self._listener.started(frame, author)
        return True

    def callbacks(self) -> list[CodeType]:
        """The code that Python calls, which torch.compile must be told to leave alone."""
        methods = self._on_start, self._on_throw, self._on_instruction, self._on_trace
        return [method.__code__ for method in (*methods, self._on_collection)]

    @contextlib.contextmanager
    def tracing(self, root: FrameType) -> Iterator[None]:
        """Traces what `root` calls."""
        stack.check_supported()
        self._root = root
        gc.callbacks.append(self._on_collection)
        try:
            with self._monitoring() if HAS_MONITORING else self._set_trace():
                yield
        finally:
            self._root = None
            gc.callbacks.remove(self._on_collection)

    def _on_collection(self, phase: str, _: Any) -> None:
        """Ignores what the garbage collector runs, which comes at any moment."""
        self._collecting = threading.get_ident() if phase == "start" else None

    def _on_start(self, code: CodeType, *_: Any) -> Any:
        is_new = id(code) not in self._instructions
        is_traced = self._start(sys._getframe(1))
        if is_traced and is_new:
            self._monitor.set_local_events(self._tool, code, self._monitor.events.INSTRUCTION)
        return self._monitor.DISABLE if is_traced is None else None

    def _on_throw(self, *_: Any) -> None:
        self._start(sys._getframe(1))

    def _on_instruction(self, code: CodeType, offset: int) -> Any:
        instruction = self._instructions[id(code)][1].get(offset)
        if instruction is None:
            return self._monitor.DISABLE
        frame = sys._getframe(1)
        if self._states.get(id(frame)) is _State.TRACED:
            self._listener.running(frame, instruction)
        return None

    @contextlib.contextmanager
    def _monitoring(self) -> Iterator[None]:
        monitor = self._monitor = vars(sys)["monitoring"]
        free = [tool for tool in (4, 3, 5, 2, 1, 0) if monitor.get_tool(tool) is None]
        if not free:
            raise MachineError("cannot record: sys.monitoring has no room; stop a profiler")
        self._tool, events = free[0], monitor.events
        callbacks = {
            events.PY_START: self._on_start,
            events.PY_RESUME: self._on_start,
            events.PY_THROW: self._on_throw,
            events.INSTRUCTION: self._on_instruction,
        }
        monitor.use_tool_id(self._tool, "megaaot")
        try:
            for event, callback in callbacks.items():
                monitor.register_callback(self._tool, event, callback)
            monitor.restart_events()
            monitor.set_events(self._tool, events.PY_START | events.PY_RESUME | events.PY_THROW)
            yield
        finally:
            monitor.set_events(self._tool, 0)
            for code, _ in self._instructions.values():
                monitor.set_local_events(self._tool, code, 0)
            for event in callbacks:
                monitor.register_callback(self._tool, event, None)
            monitor.free_tool_id(self._tool)

    def _on_trace(self, frame: FrameType, event: str, _: Any) -> Any:
        if event == "call":
            if self._root is None or not self._start(frame):
                return None
            frame.f_trace_opcodes, frame.f_trace_lines = True, False
        elif event == "opcode" and self._root and self._states[id(frame)] is _State.TRACED:
            instruction = self._instructions[id(frame.f_code)][1].get(frame.f_lasti)
            if instruction is not None:
                self._listener.running(frame, instruction)
        return self._on_trace

    @contextlib.contextmanager
    def _set_trace(self) -> Iterator[None]:
        own, others = sys.gettrace(), threading.gettrace()
        threading.settrace(self._on_trace)
        sys.settrace(self._on_trace)
        try:
            yield
        finally:
            sys.settrace(own)
            threading.settrace(others)
