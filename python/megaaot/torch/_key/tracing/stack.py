"""The operands of the instruction that a frame is about to run.

Python tells a tracer where a frame is, and not what is on its stack. Without that, `x.dtype` would
be a read of every object's `dtype`. So the stack is read from the frame's memory: it follows the
local variables, and its depth at each instruction is fixed by the bytecode.
"""

import ctypes
import dis
import functools
import sys
from types import CodeType, FrameType
from typing import Any, NamedTuple

from megaaot._errors import MachineError
from megaaot.torch._compat.dynamo import EMPTY
from megaaot.torch._key.code import JUMPS

KNOWN_PYTHONS = ((3, 10), (3, 14))  # the first and the last whose frames have been tested

_WORD = ctypes.sizeof(ctypes.c_void_p)
_ENDINGS = (
    *("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"),
    *("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE"),
)


class Instruction(NamedTuple):
    name: str
    number: int  # its raw argument
    argument: Any
    effect: int  # on the stack's depth
    keywords: tuple[str, ...] = ()  # of a call, where they aren't on the stack
    top: int = 0  # the place above its operands, counted from the first local variable


def effect_of(name: str, number: int | None, jump: bool = False) -> int:
    """The change in the stack's depth. Corrects `dis` where the interpreter differs from it."""
    if name == "RETURN_GENERATOR":
        return 1
    if sys.version_info[:2] == (3, 11) and name in ("PRECALL", "CALL"):
        return 0 if name == "PRECALL" else -1 - (number or 0)
    return dis.stack_effect(dis.opmap[name], number, jump=jump)


def _depths(code: CodeType, instructions: list[dis.Instruction]) -> dict[int, int]:
    places = {one.offset: index for index, one in enumerate(instructions)}
    handlers = getattr(dis.Bytecode(code), "exception_entries", ())
    waiting = [(entry.target, entry.depth + 1 + entry.lasti) for entry in handlers]
    waiting.append((0, int(instructions[0].opname == "GEN_START")))
    depths: dict[int, int] = {}
    while waiting:
        offset, depth = waiting.pop()
        if offset in depths:
            continue
        depths[offset], one = depth, instructions[places[offset]]
        if one.opcode in JUMPS:
            waiting.append((one.argval, depth + effect_of(one.opname, one.arg, jump=True)))
        if not one.opname.startswith(_ENDINGS) and one is not instructions[-1]:
            following = instructions[places[offset] + 1].offset
            waiting.append((following, depth + effect_of(one.opname, one.arg)))
    return depths


# By the code's id, since code that Dynamo makes may hold a dict, and then can't be hashed.
_decoded: dict[int, tuple[CodeType, dict[int, Instruction]]] = {}


def instructions_of(code: CodeType) -> dict[int, Instruction]:
    """By offset. A tracer may be told only of an instruction's prefix, so that maps to it too."""
    if id(code) not in _decoded:
        _decoded[id(code)] = code, _decode(code)
    return _decoded[id(code)][1]


def _decode(code: CodeType) -> dict[int, Instruction]:
    instructions = list(dis.get_instructions(code))
    depths, found = _depths(code, instructions), {}
    cells = code.co_cellvars
    if sys.version_info >= (3, 11):
        cells = tuple(name for name in cells if name not in code.co_varnames)
    variables = code.co_nlocals + len(cells) + len(code.co_freevars)
    keywords, prefixes = (), []
    for one in instructions:
        prefixes.append(one.offset)
        if one.opname == "EXTENDED_ARG":
            continue
        if one.opname == "KW_NAMES":
            keywords = code.co_consts[one.arg or 0]
        number = one.arg or 0
        if sys.version_info < (3, 11) and one.opcode in dis.hasfree:
            number += code.co_nlocals
        if one.offset in depths:
            effect, top = effect_of(one.opname, one.arg), variables + depths[one.offset]
            made = Instruction(one.opname, number, one.argval, effect, keywords, top)
            found.update(dict.fromkeys(prefixes, made))
        if one.opname == "CALL":
            keywords = ()
        prefixes = []
    return found


def _word_at(address: int) -> int:
    return ctypes.c_size_t.from_address(address).value


def _unknown_python() -> MachineError:
    oldest, newest = KNOWN_PYTHONS
    return MachineError(
        f"cannot record: megaaot can't watch a step under this Python ({sys.version.split()[0]}"
        f"); use CPython {oldest[0]}.{oldest[1]} to {newest[0]}.{newest[1]}"
    )


def check_python() -> None:
    oldest, newest = KNOWN_PYTHONS
    if sys.implementation.name != "cpython" or not oldest <= sys.version_info[:2] <= newest:
        raise _unknown_python()


def _data_of(frame: FrameType) -> int:
    """From Python 3.11 a frame points at its data, in the word after its link to its caller."""
    if sys.version_info < (3, 11):
        return id(frame)
    return _word_at(id(frame) + object.__basicsize__ + _WORD)


@functools.cache
def _first_variable() -> int:
    """How far into a frame's data its variables begin, found by looking for two that are known."""

    def probe(first: object, second: object) -> int:
        start = _data_of(sys._getframe())
        for offset in range(0, 64 * _WORD, _WORD):
            if _word_at(start + offset) & ~1 == id(first):
                return offset if _word_at(start + offset + _WORD) & ~1 == id(second) else -1
        return -1

    check_python()
    offset = probe(object(), object())
    if offset < 0:
        raise _unknown_python()
    return offset


def check_supported() -> None:
    _first_variable()


def read(frame: FrameType, start: int, end: int) -> list[Any]:
    """The objects at these places. The frame must be stopped in a tracer, and `end` no higher than
    its instruction's `top`."""
    address = _data_of(frame) + _first_variable() + start * _WORD
    words = (ctypes.c_size_t * (end - start)).from_address(address)
    # From Python 3.14 the low bits mark a borrowed reference (1) or a bare number (3).
    return [
        ctypes.cast(word & ~1, ctypes.py_object).value if word > 1 and not word & 2 else EMPTY
        for word in words
    ]
