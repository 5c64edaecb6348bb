"""What each instruction reads and writes, given its operands. It serves for running code and for
code that Dynamo traces alike.

An instruction that isn't known here is taken to use all of its operands, which is always safe.
"""

import builtins
import contextvars
import functools
import importlib
import logging
import operator
import os
import re
import types
from enum import Enum
from typing import Any, Protocol

import torch

from megaaot.torch._compat.dynamo import EMPTY, UNKNOWN, Operands, Typed
from megaaot.torch._key import authors, binaries, classes, code, imports, natives, questions
from megaaot.torch._key.authors import Author
from megaaot.torch._key.places import Place
from megaaot.torch._key.questions import Question
from megaaot.torch._key.read_list import EVERY
from megaaot.torch._key.tracing import calls
from megaaot.torch._key.tracing.access_log import AccessLog, Site, only_adds
from megaaot.torch._key.tracing.stack import Instruction

_ATTRIBUTE_READS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_GLOBAL_READS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
CELL_USES = ("LOAD_DEREF", "LOAD_CLASSDEREF", "STORE_DEREF", "DELETE_DEREF")
_HANDING_BACK = ("RETURN_VALUE", "YIELD_VALUE")  # only a follower cares, since C may be the caller
# These only move references about.
_IDLE = (
    *("LOAD_", "STORE_FAST", "STORE_NAME", "DELETE_FAST", "POP_TOP", "POP_ITER", "POP_BLOCK"),
    *("COPY", "SWAP", "ROT_", "DUP_", "RETURN_", "YIELD_", "JUMP_FORWARD", "JUMP_BACK"),
    *("JUMP_ABSOLUTE", "BUILD_TUPLE", "BUILD_LIST", "BUILD_MAP", "BUILD_CONST_KEY_MAP", "MAP_ADD"),
    *("LIST_APPEND", "MAKE_", "SET_FUNCTION_", "PUSH_", "NOP", "NOT_TAKEN", "RESUME", "KW_NAMES"),
    *("PRECALL", "END_", "POP_EXCEPT", "RERAISE", "RAISE_", "CHECK_E", "SETUP_FINALLY"),
    *("WITH_EXCEPT_", "CLEANUP_", "CALL_INTRINSIC", "EXTENDED_ARG", "JUMP_IF_NOT_EXC", "GEN_START"),
)
_PUSH_NOTHING = ("POP_JUMP", "JUMP_IF", "LIST_EXTEND", "DICT_", "SET_", "STORE_", "DELETE_")
_SUBSCRIPT = 26  # Python 3.14's BINARY_OP for it
_ATTRIBUTE_CALLS = {
    "getattr": "read",
    "hasattr": "read",
    "__getattribute__": "read",
    "setattr": "write",
    "__setattr__": "write",
    "delattr": "delete",
    "__delattr__": "delete",
}
# They read attributes that no instruction names.
_READ_EVERYTHING = ("dir", "__reduce_ex__", "__reduce__", "__getstate__", "dumps", "dump")


def matters(instruction: Instruction) -> bool:
    name = instruction.name
    if name in (*_ATTRIBUTE_READS, *_GLOBAL_READS, *CELL_USES, *_HANDING_BACK, "LOAD_SPECIAL"):
        return True
    return not name.startswith(_IDLE) and not name.endswith("_NONE")


def operand_count(one: Instruction) -> int:
    if one.name in _HANDING_BACK:
        return 1
    return max(-one.effect if one.name.startswith(_PUSH_NOTHING) else 1 - one.effect, 1)


class Follower(Protocol):
    """Is shown the code that runs, before the log is."""

    def running(self, one: Instruction, operands: Operands, frame: types.FrameType) -> None: ...

    def calling(
        self, function: Any, args: list[Any], kwargs: Any, frame: types.FrameType
    ) -> None: ...


class Interpreter:
    """Turns instructions and their operands into entries of the log."""

    def __init__(self, log: AccessLog) -> None:
        self._log = log
        self.follower: Follower | None = None
        self.questions: dict[Any, Question] = {}
        self.answered: set[types.CodeType] = set()  # the code behind the last question
        # Cached functions whose arguments can't be stored, so that they have to be seen to run.
        self.unanswered: dict[str, str] = {}
        self.called_caches: set[int] = set()
        self.extensions: set[str] = set()

    def run(self, one: Instruction, operands: Operands, site: Site) -> None:
        log, name = self._log, one.name
        if self.follower and site.frame and not log.is_compiling:
            self.follower.running(one, operands, site.frame)
        if name in _HANDING_BACK:
            return
        if name in _ATTRIBUTE_READS:
            self._read_attribute(operands(1)[0], one.argument, site)
        elif name in _GLOBAL_READS:
            self.read_global(one.argument, site)
        elif name.startswith("CALL"):
            self._call(one, operands(1 - one.effect), site)
        elif name == "BINARY_SUBSCR" or (name == "BINARY_OP" and one.number == _SUBSCRIPT):
            log.item(*operands(2), site)  # type: ignore[call-arg]
        elif name == "CONTAINS_OP":
            log.item(*operands(2)[::-1], site)  # type: ignore[call-arg]
        elif name in ("STORE_ATTR", "DELETE_ATTR"):
            action = "write" if name == "STORE_ATTR" else "delete"
            self._attribute(action, operands(1)[0], one.argument, site)
        elif name in ("STORE_SUBSCR", "DELETE_SUBSCR"):
            if name == "DELETE_SUBSCR":
                log.item(*operands(2), site)  # type: ignore[call-arg]
            log.assign_item(*operands(2), site)  # type: ignore[call-arg]
        elif name in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            self._assign_global(one.argument, site)
        elif name == "IMPORT_NAME":
            self._import(one.argument, *operands(2), site)  # type: ignore[call-arg]
        elif name == "IS_OP":
            self._test_identity(operands(2), site)
        elif name == "MATCH_CLASS":
            self._match_class(one.number, *operands(3), site)  # type: ignore[call-arg]
        elif name not in CELL_USES:
            log.use(operands(operand_count(one)), site)

    def cell(self, one: Instruction, cell: types.CellType, site: Site) -> None:
        if self._log.touch(cell, site) and not one.name.startswith("LOAD"):
            self._log.save(Place(cell, "cell"), site)

    def _read_attribute(self, owner: Any, name: str, site: Site) -> None:
        self._log.attribute(owner, name, site)
        if classes.can_change(type(owner)) and site.frame is not None:
            member = Place(type(owner), "attribute", name).get()
            if type(member) is property and type(member.fget) is natives.CACHED_FUNCTION:
                self._cached_call(member.fget, [owner], {}, site)

    def _test_identity(self, pair: list[Any], site: Site) -> None:
        kinds = [one.kind if type(one) is Typed else type(one) for one in pair]
        if site.author is Author.USER and kinds == [torch.Tensor, torch.Tensor]:
            self._log.reads.identity_tests.add(code.label(site.code, site.scope))

    def _match_class(self, count: int, subject: Any, kind: Any, names: Any, site: Site) -> None:
        """For a pattern such as `case Scaled(first, weight=w)`, which reads attributes in C."""
        self._log.attribute(kind, "__match_args__", site)
        self._log.use(subject, site)
        for name in (*getattr(kind, "__match_args__", ())[:count], *names):
            self._read_attribute(subject, name, site)

    def read_global(self, name: str, site: Site) -> None:
        if site.author not in authors.TRACED:
            return
        module = authors.module_of(site.scope)
        # Text that is given to `eval` reads the dicts that were given with it.
        if site.frame is not None and site.code.co_filename == "<string>":
            if site.code.co_name == "<module>" and site.frame.f_locals is not site.scope:
                self._log.item(site.frame.f_locals, name, site)
            if "__name__" not in site.scope:
                self._log.item(site.scope, name, site)
        place = (
            Place(site.scope, "item", name) if module is None else Place(module, "attribute", name)
        )
        if not self._log.journal.has_changed(place):
            self._log.module_read(site.scope, name, site)
        if name not in site.scope:
            self._log.reads.modules["builtins"].add(name)

    def _assign_global(self, name: str, site: Site) -> None:
        if site.author is Author.PYTHON:
            return
        if (module := authors.module_of(site.scope)) is not None:
            self._log.assign_attribute(module, name, site)
        else:
            self.read_global(name, site)
            self._log.save(Place(site.scope, "item", name), site)

    def _import(self, name: str, level: Any, taken: Any, site: Site) -> None:
        if site.author in authors.TRACED and type(level) is int:
            imports.add(self._log.reads, "." * level + name, site.scope.get("__package__"), taken)

    def _attribute(self, action: str, owner: Any, name: Any, site: Site) -> None:
        if not issubclass(type(name), str):
            name = EVERY
        if action != "write":
            self._read_attribute(owner, name, site)
        if action != "read":
            self._log.assign_attribute(owner, name, site)

    def _call(self, one: Instruction, operands: list[Any], site: Site) -> None:
        function, *args = [operand for operand in operands if operand is not EMPTY]
        keywords = args.pop() if one.name.endswith("_KW") else one.keywords
        kwargs: dict[str, Any] = {}
        if one.name == "CALL_FUNCTION_EX":
            packed, args = args, []
            self._log.use([part for part in packed if id(part) in self._log.old], site)
            args = list(packed[0]) if type(packed[0]) in (tuple, list) else [UNKNOWN]
            kwargs = dict(packed[1]) if len(packed) > 1 and type(packed[1]) is dict else {}
        elif type(keywords) is tuple and keywords:
            kwargs = dict(zip(keywords, args[-len(keywords) :], strict=False))
            args = args[: -len(keywords)]
        self.call(function, args, kwargs, site)

    def call(self, function: Any, args: list[Any], kwargs: dict[str, Any], site: Site) -> None:
        log, kind = self._log, type(function)
        log.old.open(function)
        if self.follower and site.frame and not log.is_compiling:
            self.follower.calling(function, args, kwargs, site.frame)
        if function is UNKNOWN or kind is Typed:
            # Dynamo goes through a Python function's instructions, and not through a builtin's.
            if function is UNKNOWN or function.kind is not types.FunctionType:
                log.use([one for one in (*args, *kwargs.values()) if isinstance(one, dict)], site)
        elif kind is types.MethodType:
            self.call(function.__func__, [function.__self__, *args], kwargs, site)
        elif kind is functools.partial:
            log.touch(function, site)
            self.call(function.func, [*function.args, *args], function.keywords | kwargs, site)
        elif kind is natives.CACHED_FUNCTION:
            self._cached_call(function, args, kwargs, site)
        elif kind is types.FunctionType:
            self._python_call(function, args, kwargs, site)
        elif kind in natives.BUILTINS:
            parts = natives.parts(function)
            self._native_call(function, [parts["of"], *args] if parts else args, kwargs, site)
        elif issubclass(kind, type):
            log.attribute(function, "__init__", site)
            log.attribute(function, "__new__", site)
            # Before Python 3.11 an enumeration has no `__init__`, though no C code makes it.
            if type(function.__init__) is not types.FunctionType and not issubclass(function, Enum):
                self._native_call(function, args, kwargs, site)
            elif authors.of_class(function) is Author.MACHINERY:
                log.use([args, kwargs], site)
        else:
            self._object_call(function, args, kwargs, site)

    def _object_call(self, function: Any, args: list[Any], kwargs: Any, site: Site) -> None:
        log, kind = self._log, type(function)
        log.use(function, site)
        if authors.of_class(kind) is Author.MACHINERY or classes.native_base(kind):
            log.use([args, kwargs], site)
        if classes.label(kind).startswith("ctypes."):
            self.extensions.add(binaries.at_address(function))

    def _python_call(self, function: Any, args: list[Any], kwargs: Any, site: Site) -> None:
        log, name = self._log, calls.name_of(function)
        if function is importlib.import_module and args and site.author is Author.USER:
            imports.add(log.reads, args[0], args[1] if len(args) > 1 else kwargs.get("package"))
        # PyTorch asks a logger only whether to log.
        is_idle = name.startswith("logging.") and site.author is not Author.USER
        if name in calls.QUESTIONS and not is_idle and self._ask(function, args, kwargs, site):
            return
        if calls.VOLATILE.fullmatch(name) and site.author is Author.USER:
            log.refuse(name, site, f"calls {name}, whose answer a graph can't follow")
        if authors.of_code(function.__code__, function.__globals__) is Author.MACHINERY:
            log.use([args, kwargs], site)
            # Dynamo's code makes a step's assignments through helpers of its own.
            is_assignment = "setattr" in function.__name__ and len(args) == 3
            if is_assignment and type(args[1]) is str:
                log.assign_attribute(args[0], args[1], site)

    def _is_storable(self, value: Any) -> bool:
        if type(value) in (tuple, torch.Size):
            return all(map(self._is_storable, value))
        kinds = (*natives.SCALARS, torch.dtype, torch.device, logging.Logger)
        is_plain = issubclass(type(value), kinds)
        return is_plain or (id(value) in self._log.old and not isinstance(value, torch.Tensor))

    def _ask(self, function: Any, args: list[Any], kwargs: dict[str, Any], site: Site) -> bool:
        """Makes the call a question, if a lookup can repeat it. Its code is then not traced."""
        given = (*args, *kwargs.values())
        if not self._is_storable(given):
            return False
        identities = [
            repr(one) if type(one) in (*natives.SCALARS, tuple) else id(one) for one in given
        ]
        key = id(function), *kwargs, *identities
        is_cached = type(function) is natives.CACHED_FUNCTION
        if key not in self.questions:
            modes = questions.current_modes() if is_cached else None
            self.questions[key] = Question(function, tuple(args), kwargs, modes, site.line())
        inner = function.__wrapped__ if is_cached else function
        self.answered = {inner.__code__} if type(inner) is types.FunctionType else set()
        return True

    def _cached_call(self, function: Any, args: list[Any], kwargs: Any, site: Site) -> None:
        self.called_caches.add(id(function))
        inner = function.__wrapped__
        if site.frame is None or type(inner) is not types.FunctionType:
            self.call(inner, args, kwargs, site)
        elif authors.of_code(inner.__code__, inner.__globals__) is Author.USER:
            if id(function) not in self._log.old or not self._ask(function, args, kwargs, site):
                self.answered = set()
                self.unanswered.setdefault(code.label_of(inner), site.line())
        else:
            # Python's and PyTorch's own caches hold only what would be worked out again.
            self.answered = {inner.__code__}

    def _native_call(self, function: Any, args: list[Any], kwargs: Any, site: Site) -> None:
        log, name, word = self._log, calls.name_of(function), function.__name__
        first = args[0] if args else None
        if any(function is one for one in calls.SHALLOW):
            if function is isinstance or function is type:
                log.class_test(first, site)
        elif function is builtins.__import__:
            imports.add(log.reads, first, None)
        elif word == "__subclasses__" and site.author is Author.USER:
            log.refuse("type.__subclasses__", site, "lists subclasses, which a lookup can't find")
        elif word in _ATTRIBUTE_CALLS and len(args) > 1:
            self._attribute(_ATTRIBUTE_CALLS[word], first, args[1], site)
        elif function is builtins.vars and args:
            log.attribute(first, "__dict__", site)
        elif function is builtins.globals:
            if authors.module_of(site.scope) is None:
                log.module_read(site.scope, EVERY, site)
        elif word in ("get", "__getitem__", "__contains__") and issubclass(type(first), dict):
            log.item(first, args[1] if len(args) > 1 else UNKNOWN, site)
        elif only_adds(first, word) and function is getattr(type(first), word):
            log.use_surface(first, site)
            log.use(args[1:], site)
        elif type(first) is contextvars.ContextVar:
            log.context_variable(first, site)
        elif any(function is one for one in calls.OPENERS):
            self._open(function, args, kwargs, site)
        elif issubclass(type(first), torch.Generator) and word in ("get_state", "set_state"):
            log.used.pop(id(first), None)
        elif not (name in calls.QUESTIONS and self._ask(function, args, kwargs, site)):
            self._other_native_call(function, name, args, kwargs, site)

    def _other_native_call(
        self, function: Any, name: str, args: list[Any], kwargs: Any, site: Site
    ) -> None:
        log, word, given = self._log, function.__name__, [*args, *kwargs.values()]
        is_standard = calls.is_standard(name)
        is_threading = str(site.scope.get("__name__")).startswith(calls.THREADING_MODULES)
        if is_standard and not calls.is_pure(name) and not is_threading:
            name = name.replace("posix.", "os.")
            log.refuse(name, site, f"calls {name}, whose answer a graph can't follow")
        if name == "random.Random.seed" and args[1:] in ([], [None]):
            log.refuse("random.Random", site, "makes a generator of random numbers with no seed")
        is_getter = function is operator.attrgetter or function is operator.methodcaller
        if is_getter or any(one is getattr or one is hasattr for one in given):
            log.words(given, site)
        if word in ("format", "format_map") and type(args[0] if args else None) is str:
            log.words(re.findall(r"\{[^}.]*\.([\w.]+)", args[0]), site)
        if file := binaries.of_module(getattr(function, "__module__", None)):
            self.extensions.add(file)
        if not is_standard:
            log.reads.files.update(calls.files_among(given))
        is_users = not is_standard and not name.startswith("torch")
        log.use(given, site, is_users or word in _READ_EVERYTHING)

    def _open(self, function: Any, args: list[Any], kwargs: Any, site: Site) -> None:
        path = args[0] if args else kwargs.get("file", kwargs.get("path"))
        if not isinstance(path, str | bytes | os.PathLike):
            return
        name = os.fsdecode(path)
        if calls.writes_file(function, args, kwargs):
            self._log.refuse(f"file:{name}", site, f"writes to {name}, which a graph can't do")
        elif os.path.exists(name) and (not os.path.isfile(name) or name.startswith("/proc/")):
            self._log.refuse(f"file:{name}", site, f"reads {name}, which is not a plain file")
        else:
            self._log.reads.files.add(name)
