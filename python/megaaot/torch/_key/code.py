"""Names and digests of code that are the same in every process."""

import dis
import functools
from collections.abc import Container, Iterator
from types import CodeType, FunctionType
from typing import Any

from megaaot.torch._digest import digest
from megaaot.torch._key import authors

_PADDING = frozenset(map(dis.opmap.get, ["NOP", "EXTENDED_ARG", "NOT_TAKEN", "RESUME"]))
_CACHE, _CONSTANTS = dis.opmap.get("CACHE"), frozenset(dis.hasconst)
_BACKWARD = ("JUMP_BACKWARD", "POP_JUMP_BACKWARD", "END_ASYNC_FOR")  # how their names begin
JUMPS = frozenset([*dis.hasjrel, *dis.hasjabs])


def module_name(name: object) -> str:
    """The name, with a spawned process's name for the main script turned back into the usual."""
    return "__main__" if name == "__mp_main__" else str(name)


def label(code: CodeType, scope: dict[str, Any]) -> str:
    """`scope` is the code's globals. Lambdas, and before Python 3.11 methods, can share a label."""
    name = getattr(code, "co_qualname", code.co_name).replace(".<locals>", "")
    return f"{module_name(scope.get('__name__'))}.{name}"


def label_of(function: FunctionType) -> str:
    return label(function.__code__, function.__globals__)


def nested(code: CodeType) -> Iterator[CodeType]:
    """The functions, classes and comprehensions that the code itself defines."""
    return (one for one in code.co_consts if isinstance(one, CodeType))


def _constant_text(value: Any) -> str:
    if isinstance(value, CodeType):
        return value.co_name
    if isinstance(value, tuple | frozenset):
        texts = list(map(_constant_text, value))
        return f"({','.join(texts if isinstance(value, tuple) else sorted(texts))})"
    return repr(value)


def _instructions(code: CodeType) -> Iterator[tuple[int, int, int]]:
    """Each one's place, opcode and argument. `dis` takes four times as long to give them, and
    every hit goes through all the code that the step ran."""
    raw, high = code.co_code, 0
    for place, (opcode, low) in enumerate(zip(raw[::2], raw[1::2], strict=True)):
        if opcode != _CACHE:
            yield place, opcode, high | low
            high = (high | low) << 8 if opcode == dis.EXTENDED_ARG else 0


def _instructions_text(code: CodeType) -> str:
    """Spells out constants and counts jumps in instructions, so that a docstring or a line break,
    which renumber the first and pad the second, change nothing."""
    found, numbers, count = list(_instructions(code)), {}, 0
    for place, opcode, _ in found:
        numbers[place] = count
        count += opcode not in _PADDING
    ends = [*(place for place, _, _ in found[1:]), len(code.co_code) // 2]
    lines: list[object] = [code.co_names, code.co_cellvars, code.co_freevars]
    for (_, opcode, argument), end in zip(found, ends, strict=True):
        if opcode in _CONSTANTS:
            lines.append((opcode, _constant_text(code.co_consts[argument])))
        elif opcode in JUMPS:
            step = -argument if dis.opname[opcode].startswith(_BACKWARD) else argument
            lines.append((opcode, numbers[argument if opcode in dis.hasjabs else end + step]))
        elif opcode not in _PADDING:
            lines.append((opcode, argument if opcode >= dis.HAVE_ARGUMENT else 0))
    has_handlers = getattr(code, "co_exceptiontable", None)
    for entry in vars(dis.Bytecode(code))["exception_entries"] if has_handlers else ():
        lines.append([numbers.get(at // 2) for at in (entry.start, entry.end, entry.target)])
    return repr(lines)


@functools.cache
def _own_text(code: CodeType) -> str:
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
    # The flags for *args and **kwargs.
    signature = f"{counts} {code.co_flags & 0xC} {code.co_varnames}"
    if authors.of_file(code.co_filename) is authors.Author.USER:
        return digest(f"{signature} {_instructions_text(code)}")
    # Python's and PyTorch's code is never reformatted, so hash its bytes: that is much quicker.
    return digest(f"{signature} {code.co_code!r} {code.co_names} {_constant_text(code.co_consts)}")


def tag(code: CodeType, scope: dict[str, Any]) -> str:
    """How a read list names code that ran: by its label, and a lambda by its text too."""
    name = label(code, scope)
    return f"{name} {_own_text(code)}" if code.co_name == "<lambda>" else name


def tag_of(function: FunctionType) -> str:
    return tag(function.__code__, function.__globals__)


def code_digest(code: CodeType, scope: dict[str, Any], ran: Container[str] | None) -> str:
    """A digest of the code, and of the nested code that is in `ran`: of all, if that is None."""
    inner = [
        code_digest(one, scope, ran) if ran is None or tag(one, scope) in ran else ""
        for one in nested(code)
    ]
    return digest(f"{_own_text(code)} {inner}") if any(inner) else _own_text(code)
