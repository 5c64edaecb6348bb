"""Shows `HostValues` what Python itself does with them: the calls and instructions of a trace.

An operator's work is seen as it is dispatched. A draw from one of Python's or NumPy's generators is
not, nor a comparison of the number that it gives, nor C code that reads a tensor's memory.
"""

import functools
import math
import random
import types
from collections.abc import Iterable
from typing import Any

import torch

from megaaot.torch import _compat
from megaaot.torch._compat.dynamo import Operands
from megaaot.torch._engine import host_work
from megaaot.torch._engine.recording import waits
from megaaot.torch._engine.recording.host_values import HostValues
from megaaot.torch._key import authors, classes, natives
from megaaot.torch._key.authors import Author
from megaaot.torch._key.tracing import calls, instructions
from megaaot.torch._key.tracing.stack import Instruction

# These give one of so many numbers that an equal one, met later, is that one.
_CONTINUOUS = frozenset(
    ["random", "random_sample", "rand", "randn", "uniform", "normal", "standard_normal"]
)
# The methods of a generator that change nothing but itself, so that they can be called twice.
_DRAWS = _CONTINUOUS | {"getrandbits", "integers", "randint", "binomial", "choice", "seed"}
# Behind `choice` and `randint`. It draws until it likes the result, and counts as one draw.
# These leave a generator as it is. In later releases, PyTorch's operators ask the second in Python.
_TYPE_CHECKS = ("isinstance", "__instancecheck__")
_BELOW = vars(random.Random)["_randbelow"].__code__
_DRAWS |= {_BELOW.co_name}
# A tensor's methods that look only at its layout, or dispatch an operator if they do anything.
_BLIND = frozenset(
    [
        *("size", "dim", "ndimension", "numel", "nelement", "stride", "element_size", "is_pinned"),
        *("is_contiguous", "is_floating_point", "is_complex", "to", "cpu", "type_as", "contiguous"),
        *("float", "double", "half", "bfloat16", "long", "int", "bool", "as_tensor", "flatten"),
        *("len", "has_torch_function", "has_torch_function_unary", "has_torch_function_variadic"),
    ]
)
# Python 3.10 has an instruction for each, and later ones number them.
_OPERATIONS = {"ADD": "+", "SUBTRACT": "-", "MULTIPLY": "*", "TRUE_DIVIDE": "/"}
_NUMBERED = {0: "+", 5: "*", 10: "-", 11: "/", 13: "+", 18: "*", 23: "-", 24: "/"}
# These take nothing from the stack, or ask only for identities. A call is seen by `calling`.
_NO_USE = (
    *("CALL", "IS_OP", "LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM", "DELETE_GLOBAL"),
    *instructions.CELL_USES,
)
# These take a container apart, or an item from it, and do nothing to a number that it holds.
_SHALLOW = (
    *("UNPACK_", "GET_ITER", "FOR_ITER", "BINARY_SUBSCR", "LOAD_ATTR", "LOAD_METHOD", "POP_JUMP"),
    *("TO_BOOL", "LIST_EXTEND", "DICT_"),
)
_CONTAINERS = (tuple, list, set, frozenset, dict)


def _arithmetic_of(one: Instruction) -> str | None:
    if one.name == "COMPARE_OP":
        return str(one.argument)
    if one.name == "BINARY_OP":
        return _NUMBERED.get(one.number)
    return _OPERATIONS.get(one.name.partition("_")[2])


def _contents(operands: Iterable[Any]) -> list[Any]:
    """The operands, and all that the containers among them hold."""
    found, seen = list(operands), set()
    for one in found:
        if type(one) in _CONTAINERS and id(one) not in seen:
            seen.add(id(one))
            found += one.values() if type(one) is dict else one
    return found


class HostUses:
    def __init__(self, followed: HostValues) -> None:
        self._followed = followed
        # By a frame's id, the Python code that its present instruction calls with no C in between.
        self._callees: dict[int, types.CodeType] = {}
        # And the frames whose present instruction calls compiled code or an extension.
        self._calling_unseen: set[int] = set()
        followed.is_unseen = self._is_unseen

    def _is_unseen(self) -> bool:
        """Inductor's code draws a seed with an operator, and then reads it in a kernel."""
        return id(waits.own_frame()) in self._calling_unseen

    def running(self, one: Instruction, operands: Operands, frame: types.FrameType) -> None:
        followed = self._followed
        followed.begin_instruction()
        self._callees.pop(id(frame), None)
        self._calling_unseen.discard(id(frame))
        if one.name.endswith("SUBSCR") and type(index := operands(1)[0]) in (list, tuple):
            # PyTorch reads the tensors in a list of indices with no operator.
            lists = [part for part in _contents([index]) if type(part) is list]
            followed.lose_all(_contents(lists))
        if not followed.numbers or one.name.startswith(_NO_USE):
            return
        if one.name == "RETURN_VALUE" and self._callees.get(id(frame.f_back)) is frame.f_code:
            return
        name, given = _arithmetic_of(one), operands(instructions.operand_count(one))
        if not (name and self._calculate(name, given)):
            numbers = given if one.name.startswith(_SHALLOW) else _contents(given)
            followed.lose_all(one for one in numbers if isinstance(one, float))

    def _calculate(self, name: str, given: list[Any]) -> bool:
        """Writes down arithmetic on a number that was drawn, and returns whether it was that."""
        followed = self._followed
        are_numbers = all(type(one) in (bool, int) or isinstance(one, float) for one in given)
        if not are_numbers or not any(map(followed.find_number, given)):
            return False
        plain = [float(one) if isinstance(one, float) else one for one in given]
        try:
            result = host_work.ARITHMETIC[name](*plain)
        except (ArithmeticError, ValueError):
            return False
        if entry := followed.add("arithmetic", name, plain, {}):
            # A rounded number, or a product with 0, is too likely to equal another.
            is_rare = (
                name != "round" and isinstance(result, float) and not (result * 2**20).is_integer()
            )
            followed.add_answer(entry, result, is_rare and math.isfinite(result))
        return True

    def calling(self, function: Any, args: list[Any], kwargs: Any, frame: types.FrameType) -> None:
        followed, kind = self._followed, type(function)
        is_item = kind in natives.BUILTINS and function.__name__ in ("item", "__float__")
        followed.gives_python = is_item or function is float
        if frame.f_code is _BELOW:
            return
        # The first two are shown again, unwrapped.
        if (
            kind in (types.MethodType, functools.partial)
            or function is isinstance
            or function is len
        ):
            return
        if kind is types.FunctionType:
            if authors.of_code(function.__code__, function.__globals__) is Author.MACHINERY:
                followed.lose_all(_contents([*args, *kwargs.values()]))
                self._calling_unseen.add(id(frame))
            elif function.__code__ is _BELOW:
                self._draw(function.__name__, args, kwargs)
            self._callees[id(frame)] = function.__code__
        elif kind in natives.BUILTINS and (parts := natives.parts(function)):
            self._calling_c(function, [parts["of"], *args], kwargs, frame)
        elif function is not float and (kind in natives.BUILTINS or not _is_pythons(function)):
            self._calling_c(function, args, kwargs, frame)

    def _calling_c(
        self, function: Any, args: list[Any], kwargs: Any, frame: types.FrameType
    ) -> None:
        followed, word = self._followed, getattr(function, "__name__", "")
        if args and natives.generator_access(args[0]):
            if word not in _TYPE_CHECKS:
                self._draw(word, args, kwargs)
            return
        if word in ("int", "round", "bool") and not kwargs and self._calculate(word, args):
            return
        is_named = type(function) in natives.BUILTINS or issubclass(type(function), type)
        name = calls.name_of(function) if is_named else "extension"
        if calls.is_standard(name) and not followed.numbers:
            return
        given = _contents([*args, *kwargs.values()])
        followed.lose_all(one for one in given if isinstance(one, float))
        for one in given:
            if type(one) is torch.Generator and one.device.type == "cpu" and followed.is_old(one):
                followed.meet_generator(one)
        if name.startswith("torch") and word != "numpy":
            direct = set(map(id, args)) if word.strip("_") in _BLIND else ()
            followed.await_dispatch(one for one in given if id(one) not in direct)
        elif not calls.is_standard(name):
            followed.lose_all(given)
            self._calling_unseen.add(id(frame))

    def _draw(self, word: str, args: list[Any], kwargs: dict[str, Any]) -> None:
        generator, followed = args[0], self._followed
        if isinstance(generator, torch.Generator):
            self._use_pytorchs(word, *args, *kwargs.values())
        elif not followed.is_old(generator) or word not in _DRAWS:
            followed.lose([id(generator)])
            followed.lose_all(_contents([*args, *kwargs.values()]))
        elif entry := followed.add("method", word, args, kwargs, generator):
            # A tracer isn't shown results, so the draw is made twice.
            with host_work.rewinding([generator], always=True), _compat.without_modes():
                answer = host_work.function_of("method", word)(*args, **kwargs)
            followed.add_answer(entry, answer, word in _CONTINUOUS)

    def _use_pytorchs(self, word: str, generator: torch.Generator, *args: Any) -> None:
        """The draws from one of PyTorch's generators are operators, which aren't seen here."""
        followed = self._followed
        if generator.device.type != "cpu" or not followed.is_old(generator):
            return
        followed.meet_generator(generator)
        with _compat.without_modes():
            if word == "get_state":
                followed.save_state(generator)
            elif word == "set_state":
                followed.restore_state(generator, *args)
            else:
                followed.lose([id(generator)])


def _is_pythons(function: Any) -> bool:
    """Whether calling this object or class runs traced Python code, and nothing else."""
    if isinstance(function, type):
        kind, member = function, function.__init__  # type: ignore[misc]
    else:
        kind, member = type(function), classes.member(type(function), "__call__")
    return type(member) is types.FunctionType and authors.of_class(kind) is not Author.MACHINERY
