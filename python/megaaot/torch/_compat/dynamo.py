"""The insides of Dynamo: the code that it makes, and hooks on what it traces. For recording."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple
from unittest import mock

from megaaot.torch import _compat
from megaaot.torch._compat.release import find

UNKNOWN: Any = object()  # an operand that Dynamo has no object for
EMPTY: Any = object()  # a place on Python's stack that holds no object

# Gives that many operands, with the top of the stack last.
Operands = Callable[[int], list[Any]]


class Typed(NamedTuple):
    """An operand of which Dynamo knows only the class."""

    kind: type


class Traced(NamedTuple):
    """An instruction that Dynamo is about to trace."""

    instruction: Any  # with `opname`, `opcode`, `arg` and `argval`, as in `dis`
    code: CodeType
    scope: dict[str, Any]  # the code's globals
    line: int
    keywords: tuple[str, ...]  # of a call, where they aren't on the stack
    operands: Operands


def code_table() -> Any:
    """A new mapping whose keys are code objects, held weakly and compared by identity."""
    return find("torch._dynamo.utils:ExactWeakKeyDictionary")()


@functools.cache
def _originals() -> Any:
    return find("torch._dynamo.utils:orig_code_map")


def original_of(made: CodeType) -> CodeType | None:
    """The code that Dynamo made this from, if it did."""
    original: CodeType | None = _originals().get(made)
    return original


def is_continuation(body: CodeType) -> bool:
    """Whether it is the rest of a function after a graph break."""
    return body.co_name.startswith("torch_dynamo_resume_in")


def _frames(name: str) -> Any:
    return find(f"torch._C:_dynamo.eval_frame.{name}")


def forget(made: CodeType) -> None:
    """Makes Dynamo trace again the function that it made this from."""
    if (original := original_of(made)) is not None:
        _frames("reset_code")(original)


def _discard(callbacks: list[Any], ours: Any) -> None:
    """Removes ours if it is still there: torch.compiler.reset clears the list."""
    callbacks[:] = [one for one in callbacks if one != ours]


class Hooks:
    """Reports what Dynamo traces, in terms of real objects where Dynamo has its trackers.

    on_instruction: may return the object that the instruction will push, if a tracker hides that.
    on_input: is given each object that Dynamo takes in, and the attributes that it read on the way
        there, as pairs of an owner and a name. It reads some with no instruction.
    on_compile: is given True as a compile starts, and False as it ends.
    """

    def __init__(
        self,
        on_instruction: Callable[[Traced], Any],
        on_input: Callable[[Any, list[tuple[Any, str]]], None],
        on_compile: Callable[[bool], None],
    ) -> None:
        self._on_instruction, self._on_input = on_instruction, on_input
        self._on_compile = on_compile
        self.made: list[CodeType] = []  # by Dynamo, while the hooks were installed
        self._values: dict[int, tuple[Any, Any]] = {}  # by a tracker's id: it, and its object
        self._sources: dict[Any, Any] = {}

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
            return EMPTY
        if kind == "SuperVariable":
            return self._value_of(held["objvar"]) if held.get("objvar") is not None else UNKNOWN
        if kind in ("TupleVariable", "ListVariable"):
            return tuple(map(self._value_of, held["items"]))
        if "Method" in kind or "Nested" in kind or kind == "GetAttrVariable":
            return UNKNOWN if kind == "GetAttrVariable" else Typed(FunctionType)
        for name in ("value", "fn", "fn_cls"):
            if name in held and not hasattr(type(held[name]), "_nonvar_fields"):
                return held[name]
        try:
            return Typed(tracker.python_type())
        except Exception:
            return UNKNOWN

    def _step(self, step: Callable[[Any], bool], translator: Any) -> bool:
        def operands(count: int) -> list[Any]:
            return list(map(self._value_of, translator.stack[-count:]))

        pushed = None
        if translator.instruction_pointer is not None:
            one = translator.instructions[translator.instruction_pointer]
            names = getattr(translator, "kw_names", None)
            place = translator.f_code, translator.f_globals, translator.lineno or 0
            keywords = () if names is None else names.as_python_constant()
            pushed = self._on_instruction(Traced(one, *place, keywords, operands))
        goes_on = step(translator)
        if pushed is not None and goes_on:
            top = [one for one in translator.stack[-2:] if type(one).__name__ != "NullVariable"]
            self._values[id(top[-1])] = top[-1], pushed
        return goes_on

    def _build(self, build: Callable[[Any, Any], Any], builder: Any, value: Any) -> Any:
        source, attributes = builder.source, []
        self._sources[source] = value
        while hasattr(source, "base"):
            if isinstance(getattr(source, "member", None), str) and source.base in self._sources:
                attributes.append((self._sources[source.base], source.member))
            source = source.base
        self._on_input(value, attributes)
        tracker = build(builder, value)
        self._values[id(tracker)] = tracker, value
        return tracker

    def _set_compiling(self, is_compiling: bool, _: Any) -> None:
        self._values.clear()
        self._sources.clear()
        self._on_compile(is_compiling)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        translator = "torch._dynamo.symbolic_convert:InstructionTranslatorBase"
        builder = "torch._dynamo.variables.builder:VariableBuilder"
        step, build = find(f"{translator}.step"), find(f"{builder}.__call__")
        _compat.leave_alone([Hooks._set_compiling.__code__])
        with (
            mock.patch.object(find(translator), "step", lambda t: self._step(step, t)),
            mock.patch.object(find(builder), "__call__", lambda b, v: self._build(build, b, v)),
            # On a hit in this cache an operator's Python formulas would not run, and not be seen.
            find("torch._functorch.config").patch(enable_autograd_cache=False),
            contextlib.ExitStack() as undo,
        ):
            for event in ("start", "end"):
                callbacks = find(f"torch._dynamo.callback:callback_handler.{event}_callbacks")
                callbacks.append(functools.partial(self._set_compiling, event == "start"))
                undo.callback(_discard, callbacks, callbacks[-1])
            hook = find("torch._dynamo.convert_frame:register_bytecode_hook")
            undo.enter_context(hook(lambda _, made: self.made.append(made)))
            yield
