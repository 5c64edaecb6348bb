"""Tells a listener of each function that a call runs, and of each instruction in them.

Python 3.12 has sys.monitoring, under which unwatched code, such as a compiler, runs at full speed.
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
from megaaot.torch._key import stack, zones
from megaaot.torch._key.zones import Zone

HAS_MONITORING = sys.version_info >= (3, 12)
# PyTorch's compilers run these themselves, so a patch of what they call has to be seen there.
_FUNCTIONAL = zones.TORCH + "nn/functional.py"
# What machinery runs of PyTorch for the step's sake. The rest is for its own.
_FOR_STEPS = tuple(zones.TORCH + part for part in ("nn/", "optim/", "amp/", "utils/checkpoint.py"))


class Listener(Protocol):
    @property
    def is_compiling(self) -> bool: ...

    def is_compilers_work(self, code: CodeType) -> bool:
        """Whether Dynamo made it from other code."""

    def closes(self, frame: FrameType) -> bool:
        """Whether the frame, and all that runs beneath it, is to go unwatched."""

    def started(self, frame: FrameType, zone: Zone) -> None: ...

    def wants(self, instruction: stack.Instruction) -> bool: ...

    def running(self, frame: FrameType, instruction: stack.Instruction) -> None: ...


class _State(enum.Enum):
    WATCHED = enum.auto()
    PASSED = enum.auto()  # it isn't watched, and what it calls may be
    CLOSED = enum.auto()


class _Facts(NamedTuple):
    code: CodeType  # held, so that no other has its id
    zone: Zone
    is_closed: bool
    is_own: bool  # whether it is watched whoever calls it, rather than only from watched code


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
            zone, home = zones.of_code(code, frame.f_globals), frame.f_globals
            # Dynamo compiles a Sequential or a partial inside a wrapper of its own, and the code
            # that it makes has that wrapper's file.
            if zone is Zone.MACHINERY and self._listener.is_compilers_work(code):
                zone = Zone.FOREIGN
            is_own = zone is Zone.FOREIGN and not zones.is_tool(home)
            is_own |= zone is Zone.PYTORCH and code.co_filename.startswith(_FOR_STEPS)
            facts = self._facts[id(code)] = _Facts(code, zone, zones.is_closed(code, home), is_own)
        return facts

    def _state_of(self, frame: FrameType | None) -> _State:
        if frame is None or self._facts_of(frame).zone is Zone.MACHINERY:
            return _State.PASSED
        return self._states.get(id(frame), _State.PASSED)

    def _is_beneath_closed(self, frame: FrameType) -> bool:
        caller = frame.f_back
        while caller is not None and caller is not self._root:
            if (state := self._state_of(caller)) is not _State.PASSED:
                return state is _State.CLOSED
            caller = caller.f_back
        return False

    def _decide(self, frame: FrameType, facts: _Facts) -> _State:
        """A compiler makes millions of calls, so most frames are settled by their caller alone."""
        caller = frame.f_back
        above = self._state_of(caller)
        if above is _State.CLOSED or facts.is_closed:
            return _State.CLOSED
        if self._listener.is_compiling and facts.zone is Zone.PYTORCH:
            is_for_foreign = caller and self._facts_of(caller).zone is Zone.FOREIGN
            if facts.code.co_filename != _FUNCTIONAL and not is_for_foreign:
                return _State.PASSED
        if above is _State.PASSED:
            if not facts.is_own:
                return _State.PASSED
            if self._is_beneath_closed(frame):
                return _State.CLOSED
        thread = threading.get_ident()
        if thread in self._strangers or thread == self._collecting or self._listener.closes(frame):
            return _State.CLOSED
        return _State.WATCHED

    def _start(self, frame: FrameType) -> bool | None:
        """Whether it is watched, or None if its code never is."""
        facts = self._facts_of(frame)
        code, zone = facts.code, facts.zone
        if zone is Zone.MACHINERY:
            return None
        state = self._states[id(frame)] = self._decide(frame, facts)
        if state is not _State.WATCHED:
            return False
        if id(code) not in self._instructions:
            wanted = stack.instructions_of(code).items()
            by_offset = {at: one for at, one in wanted if self._listener.wants(one)}
            self._instructions[id(code)] = code, by_offset
        self._listener.started(frame, zone)
        return True

    def callbacks(self) -> list[CodeType]:
        """The code that Python calls, which torch.compile must be told to leave alone."""
        methods = self._on_start, self._on_throw, self._on_instruction, self._on_trace
        return [method.__code__ for method in (*methods, self._on_collection)]

    @contextlib.contextmanager
    def tracing(self, root: FrameType) -> Iterator[None]:
        """For what `root` calls."""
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
        """The callbacks of garbage run at any moment, and are not the step's."""
        self._collecting = threading.get_ident() if phase == "start" else None

    def _on_start(self, code: CodeType, *_: Any) -> Any:
        is_new = id(code) not in self._instructions
        is_watched = self._start(sys._getframe(1))
        if is_watched and is_new:
            self._monitor.set_local_events(self._tool, code, self._monitor.events.INSTRUCTION)
        return self._monitor.DISABLE if is_watched is None else None

    def _on_throw(self, *_: Any) -> None:
        self._start(sys._getframe(1))

    def _on_instruction(self, code: CodeType, offset: int) -> Any:
        instruction = self._instructions[id(code)][1].get(offset)
        if instruction is None:
            return self._monitor.DISABLE
        frame = sys._getframe(1)
        if self._states.get(id(frame)) is _State.WATCHED:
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
        elif event == "opcode" and self._root and self._states[id(frame)] is _State.WATCHED:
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
