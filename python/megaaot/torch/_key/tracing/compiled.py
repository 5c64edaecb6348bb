"""Logs the reads of code that is compiled and never runs: what Dynamo traces, and Triton's
kernels."""

import dis
import functools
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from megaaot.torch import _compat
from megaaot.torch._compat import dynamo
from megaaot.torch._compat.dynamo import UNKNOWN, Typed
from megaaot.torch._key import authors, classes, code, natives
from megaaot.torch._key.authors import Author
from megaaot.torch._key.read_list import ReadList
from megaaot.torch._key.tracing import instructions, stack
from megaaot.torch._key.tracing.access_log import AccessLog, Site


class CompiledReads(NamedTuple):
    """What is kept of a recording with each piece of code that Dynamo made for it."""

    reads: ReadList
    dynamo_names: frozenset[str]
    shared: list[tuple[Any, set[str | int] | None]]  # as in AccessLog, each with its keys
    identity: str  # of the reading


@functools.cache
def reads_by_code() -> Any:
    """The CompiledReads of each piece of code that Dynamo made, for as long as that lives."""
    return dynamo.code_table()


class DynamoTracer:
    """Gives the interpreter each instruction that Dynamo traces, while `hooks` are installed."""

    def __init__(
        self,
        log: AccessLog,
        interpreter: instructions.Interpreter,
        on_function: Callable[[Site], None],
        on_compile: Callable[[bool], None],
    ) -> None:
        self._log, self._interpreter = log, interpreter
        self._on_function, self._on_compile = on_function, on_compile
        self.hooks = dynamo.Hooks(self._on_instruction, self._on_input, self._set_compiling)
        self._site: Site | None = None

    def _on_instruction(self, traced: dynamo.Traced) -> Any:
        """Returns what the instruction will push, where Dynamo's tracker for that hides it."""
        given, body, scope, line, keywords, operands = traced
        author = authors.of_code(body, scope)
        site = self._site = Site(body, scope, author, None, line)
        if author in authors.TRACED and not dynamo.is_continuation(body):
            self._on_function(site)
        if authors.is_ignored(body, scope) or given.opname not in dis.opmap:
            return None
        number = given.arg or 0 if given.opcode >= dis.HAVE_ARGUMENT else None
        effect = stack.effect_of(given.opname, number)
        one = stack.Instruction(given.opname, number or 0, given.argval, effect, keywords)
        if one.name in instructions.CELL_USES:
            self._log.dynamo_names.add(one.argument)
        is_own = dynamo.is_continuation(body) and _compat.is_dynamo_global(one.argument)
        if not instructions.matters(one) or (is_own and "GLOBAL" in one.name):
            return None
        self._interpreter.run(one, operands, site)
        if one.name not in ("LOAD_ATTR", "LOAD_METHOD"):
            return None
        (owner,) = operands(1)
        if one.argument == "__dict__" and type(owner) is not Typed and owner is not UNKNOWN:
            return classes.attributes(owner)
        is_lookup = one.argument in ("get", "__getattribute__") and type(owner) is not Typed
        member: Any = getattr(type(owner), one.argument, None) if is_lookup else None
        return member.__get__(owner) if type(member) in natives.BUILTINS else None

    def _on_input(self, value: Any, attributes: list[tuple[Any, str]]) -> None:
        if self._site is not None:
            for owner, name in attributes:
                self._log.attribute(owner, name, self._site)
            if not isinstance(value, (dict, list, tuple, types.FunctionType)):
                self._log.use(value, self._site)

    def _set_compiling(self, is_compiling: bool) -> None:
        self._log.is_compiling = is_compiling
        self._log.reads.compiles = True
        self._site = None
        self._on_compile(is_compiling)


def log_source(function: types.FunctionType, log: AccessLog) -> None:
    """Logs all that a function names as read. For one that is compiled from its text, as a Triton
    kernel is."""
    waiting, scope = [function.__code__], function.__globals__
    site = Site(function.__code__, scope, Author.USER)
    while waiting:
        body = waiting.pop()
        log.reads.ran.add(code.tag(body, scope))
        waiting += code.nested(body)
        value = UNKNOWN
        for one in dis.get_instructions(body):
            if one.opname == "LOAD_GLOBAL":
                log.module_read(scope, one.argval, site)
                value = scope.get(one.argval, UNKNOWN)
            elif one.opname in ("LOAD_ATTR", "LOAD_METHOD") and value is not UNKNOWN:
                log.attribute(value, one.argval, site)
                is_module = type(value) is types.ModuleType
                value = vars(value).get(one.argval, UNKNOWN) if is_module else UNKNOWN
            else:
                value = UNKNOWN
