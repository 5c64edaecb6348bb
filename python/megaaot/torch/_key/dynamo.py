"""Watches what Dynamo traces in place of running, and knows the code that it makes."""

import contextlib
import dis
import functools
import importlib
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch

from megaaot.torch._key import classes, code, instructions, natives, stack, zones
from megaaot.torch._key.notes import UNKNOWN, Notes, Site, Typed
from megaaot.torch._key.read_list import ReadList
from megaaot.torch._key.zones import Zone

_C: Any = torch._C


class Trace(NamedTuple):
    """What is kept of a recording with each piece of code that Dynamo made for it."""

    reads: ReadList
    traced: frozenset[str]
    shared: list[tuple[Any, set[str | int] | None]]  # as in Notes, each with its keys
    identity: str  # of the reading


def _module(name: str) -> Any:
    return importlib.import_module(f"torch.{name}")


@functools.cache
def traces() -> Any:
    """By the code that Dynamo made, and for as long as that lives."""
    return _module("_dynamo.utils").ExactWeakKeyDictionary()


def original_of(made: types.CodeType) -> types.CodeType | None:
    """The code that Dynamo made this from, if it did."""
    original: types.CodeType | None = _module("_dynamo.utils").orig_code_map.get(made)
    return original


def is_continuation(body: types.CodeType) -> bool:
    """Whether it is the rest of a function after a graph break."""
    return body.co_name.startswith("torch_dynamo_resume_in")


def forget(made: types.CodeType) -> None:
    """Makes Dynamo trace that function again."""
    if (original := original_of(made)) is not None:
        _C._dynamo.eval_frame.reset_code(original)


def leave_alone(callbacks: list[types.CodeType]) -> None:
    """They can be called from a compiled function, and Dynamo would try to compile them too."""
    frames = _C._dynamo.eval_frame
    never = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for callback in callbacks:
        frames.set_code_exec_strategy(callback, never)


def _discard(callbacks: list[Any], ours: Any) -> None:
    """torch.compiler.reset may have cleared them meanwhile."""
    callbacks[:] = [one for one in callbacks if one != ours]


class Follower:
    """Gives the interpreter each instruction that Dynamo traces. Dynamo's operands are trackers,
    so each is first turned back into the object that it stands for."""

    def __init__(
        self,
        notes: Notes,
        interpreter: instructions.Interpreter,
        on_function: Callable[[Site], None],
        on_compile: Callable[[bool], None],
    ) -> None:
        self._notes, self._interpreter = notes, interpreter
        self._on_function, self._on_compile = on_function, on_compile
        self.made: list[types.CodeType] = []
        self._values: dict[int, tuple[Any, Any]] = {}  # by a tracker's id
        self._sources: dict[Any, Any] = {}
        self._site: Site | None = None

    def _value_of(self, tracker: Any) -> Any:
        kind = type(tracker).__name__
        if kind.startswith("Lazy"):
            return (
                self._value_of(tracker.unwrap()) if tracker.is_realized() else tracker.peek_value()
            )
        if id(tracker) in self._values:
            return self._values[id(tracker)][1]
        held = vars(tracker)
        if kind == "NullVariable":
            return stack.EMPTY
        if kind == "SuperVariable":
            return self._value_of(held["objvar"]) if held.get("objvar") is not None else UNKNOWN
        if kind in ("TupleVariable", "ListVariable"):
            return tuple(map(self._value_of, held["items"]))
        if "Method" in kind or "Nested" in kind or kind == "GetAttrVariable":
            return UNKNOWN if kind == "GetAttrVariable" else Typed(types.FunctionType)
        for name in ("value", "fn", "fn_cls"):
            if name in held and not hasattr(type(held[name]), "_nonvar_fields"):
                return held[name]
        try:
            return Typed(tracker.python_type())
        except Exception:
            return UNKNOWN

    def _before(self, translator: Any, given: Any) -> Any:
        """Returns what the instruction will push, where Dynamo's tracker for that hides it."""
        body, home = translator.f_code, translator.f_globals
        zone = zones.of_code(body, home)
        site = self._site = Site(body, home, zone, None, translator.lineno or 0)
        if zone in zones.WATCHED and not is_continuation(body):
            self._on_function(site)
        if zones.is_closed(body, home) or given.opname not in dis.opmap:
            return None
        number = given.arg or 0 if given.opcode >= dis.HAVE_ARGUMENT else None
        keywords = getattr(translator, "kw_names", None)
        one = stack.Instruction(
            given.opname,
            number or 0,
            given.argval,
            stack.effect_of(given.opname, number),
            () if keywords is None else keywords.value,
        )
        if one.name in instructions.CELL_USES:
            self._notes.traced.add(one.argument)
        is_own = is_continuation(body) and code.is_compilers(one.argument)
        if not instructions.matters(one) or (is_own and "GLOBAL" in one.name):
            return None

        def operands(count: int) -> list[Any]:
            return list(map(self._value_of, translator.stack[-count:]))

        self._interpreter.run(one, operands, site)
        if one.name not in ("LOAD_ATTR", "LOAD_METHOD"):
            return None
        (owner,) = operands(1)
        if one.argument == "__dict__" and type(owner) is not Typed and owner is not UNKNOWN:
            return classes.attributes(owner)
        is_lookup = one.argument in ("get", "__getattribute__") and type(owner) is not Typed
        member: Any = getattr(type(owner), one.argument, None) if is_lookup else None
        return member.__get__(owner) if type(member) in natives.BUILTINS else None

    def _step(self, step: Callable[[Any], bool], translator: Any) -> bool:
        place = translator.instruction_pointer
        pushed = None if place is None else self._before(translator, translator.instructions[place])
        goes_on = step(translator)
        if pushed is not None and goes_on:
            top = [one for one in translator.stack[-2:] if type(one).__name__ != "NullVariable"]
            self._values[id(top[-1])] = top[-1], pushed
        return goes_on

    def _build(self, build: Callable[[Any, Any], Any], builder: Any, value: Any) -> Any:
        """Dynamo also reads attributes with no instruction, as it acts the part of a builtin."""
        source, site = builder.source, self._site
        self._sources[source] = value
        while site is not None and hasattr(source, "base"):
            if isinstance(getattr(source, "member", None), str) and source.base in self._sources:
                self._notes.attribute(self._sources[source.base], source.member, site)
            source = source.base
        if site is not None and not isinstance(value, (dict, list, tuple, types.FunctionType)):
            self._notes.use(value, site)
        tracker = build(builder, value)
        self._values[id(tracker)] = tracker, value
        return tracker

    def _on_start(self, _: Any) -> None:
        self._set_compiling(True)

    def _on_end(self, _: Any) -> None:
        self._set_compiling(False)

    def _set_compiling(self, is_compiling: bool) -> None:
        self._notes.is_compiling = is_compiling
        self._notes.reads.compiles = True
        self._site = None
        self._values.clear()
        self._sources.clear()
        self._on_compile(is_compiling)

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        translator = _module("_dynamo.symbolic_convert").InstructionTranslatorBase
        builder = _module("_dynamo.variables.builder").VariableBuilder
        handler = _module("_dynamo.callback").callback_handler
        step, build = translator.step, builder.__call__
        with contextlib.ExitStack() as undo:
            undo.enter_context(mock.patch.object(translator, "step", lambda t: self._step(step, t)))
            undo.enter_context(
                mock.patch.object(builder, "__call__", lambda b, v: self._build(build, b, v))
            )
            # On a hit in this cache an operator's Python formulas would not run, and not be seen.
            undo.enter_context(_module("_functorch.config").patch(enable_autograd_cache=False))
            for callbacks, ours in [
                (handler.start_callbacks, self._on_start),
                (handler.end_callbacks, self._on_end),
            ]:
                leave_alone([ours.__code__])
                callbacks.append(ours)
                undo.callback(_discard, callbacks, ours)
            hook = _module("_dynamo.convert_frame").register_bytecode_hook
            undo.enter_context(hook(lambda _, made: self.made.append(made)))
            yield


def note_source(function: types.FunctionType, notes: Notes) -> None:
    """For a function that is compiled from its text and never runs, as a Triton kernel is: all
    that it names is taken to be read."""
    waiting, home = [function.__code__], function.__globals__
    site = Site(function.__code__, home, Zone.FOREIGN)
    while waiting:
        body = waiting.pop()
        notes.reads.ran.add(code.mark(body, home))
        waiting += code.nested(body)
        value = UNKNOWN
        for one in dis.get_instructions(body):
            if one.opname == "LOAD_GLOBAL":
                notes.module_read(home, one.argval, site)
                value = home.get(one.argval, UNKNOWN)
            elif one.opname in ("LOAD_ATTR", "LOAD_METHOD") and value is not UNKNOWN:
                notes.attribute(value, one.argval, site)
                is_module = type(value) is types.ModuleType
                value = vars(value).get(one.argval, UNKNOWN) if is_module else UNKNOWN
            else:
                value = UNKNOWN
