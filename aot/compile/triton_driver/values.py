"""Describes a kernel by all that it can reach by name: functions, constants, and their parts.

The description has no path, address or time in it unless one of those values does. The libraries
of source.library_of are described by name and version, and all else by its contents.
"""

import ast
import dis
import functools
import importlib
import os
import sys
import threading
import types
from collections.abc import Iterator, Mapping
from typing import Any

from .compiler import digest, file_digest
from .errors import UnusableError
from .source import library_of

OBJECTS_MAX = 100_000
CURE = "compute the value at the file's top level as a tl.constexpr, or give it under `defines`"
ATOMS = (type(None), bool, int, float, complex, str, bytes, range, type(...))
# Through these, code can reach anything.
UNBOUNDED = {
    id(value): name
    for name, value in {
        "globals": globals,
        "eval": eval,
        "exec": exec,
        "__import__": __import__,
        "importlib.import_module": importlib.import_module,
        "sys.modules": sys.modules,
    }.items()
}
# What Python keeps in a class for itself.
BOOKKEEPING = {"__dict__", "__weakref__", "__slotnames__", "__dataclass_fields__", "_abc_impl"}
IMMUTABLE_TYPE = 1 << 8
ABSENT = "<absent>"

# A name and the attributes after it, such as ("config", "SCALE").
Chain = tuple[str, ...]


def chains_in_tree(node: ast.AST) -> Iterator[Chain]:
    attributes: Chain = ()
    while isinstance(node, ast.Attribute):
        attributes = (node.attr, *attributes)
        node = node.value
    if isinstance(node, ast.Name):
        yield (node.id, *attributes)
    for child in ast.iter_child_nodes(node):
        yield from chains_in_tree(child)


def instructions_of(code: types.CodeType) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]


def chains_in_code(code: types.CodeType) -> Iterator[Chain]:
    chain: Chain = ()
    for instruction in instructions_of(code):
        if chain and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chain += (instruction.argval,)
            continue
        if chain:
            yield chain
        chain = (instruction.argval,) if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME") else ()


def imports_in_code(code: types.CodeType, scope: dict[str, Any]) -> Iterator[object]:
    """Runs the import statements in a function, and gives their modules."""
    instructions = instructions_of(code)
    for index, instruction in enumerate(instructions):
        if instruction.opname == "IMPORT_NAME":
            level, names = (each.argval for each in instructions[index - 2 : index])
            try:
                yield __import__(instruction.argval, scope, None, names, level)
            except Exception:
                yield ABSENT


def code_within(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from code_within(constant)


def closure_of(function: types.FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:
            yield ABSENT


def origin_of(module_name: object) -> tuple[bool, str]:
    """Whether a module is of a known library, and its version, or else the digest of its file."""
    name = str(module_name)
    package = sys.modules.get(name.partition(".")[0])
    file = getattr(sys.modules.get(name), "__file__", None) or getattr(package, "__file__", None)
    if not file:
        return name.partition(".")[0] in sys.stdlib_module_names, ""
    if library_of(file):
        return True, str(getattr(package, "__version__", ""))
    return False, file_digest(file) if file.endswith(".so") else ""


class Description:
    """Numbers each object that a kernel can reach, and lists the parts of each in that order."""

    def __init__(self, triton: Any, kernel: object) -> None:
        self.triton = triton
        self.objects: list[object] = []
        self.numbers: dict[int, int] = {}
        self.lines: list[str] = []
        self.code: set[types.CodeType] = set()  # of the functions that are described
        self.attribute_names: set[str] = set()  # all that those and the kernels mention
        self.loose_modules: list[types.ModuleType] = []
        self.refer(kernel)
        self.refer(triton.knobs.runtime.add_stages_inspection_hook)
        done, attributes = 0, dict[str, str]()
        while done < len(self.objects):
            while done < len(self.objects):
                self.lines.append(" ".join(map(self.refer, self.parts_of(self.objects[done]))))
                done += 1
            attributes |= self.loose_attributes(attributes)
        self.digest = digest("\n".join(self.lines) + repr(attributes))

    def refer(self, value: object) -> str:
        if type(value) in ATOMS:
            return repr(value)
        if id(value) in UNBOUNDED:
            raise UnusableError(
                f"a function that it calls uses {UNBOUNDED[id(value)]}, which the revision can't "
                f"follow; {CURE}"
            )
        if id(value) not in self.numbers:
            if len(self.objects) == OBJECTS_MAX:
                raise UnusableError(f"it can reach more than {OBJECTS_MAX} objects; {CURE}")
            self.numbers[id(value)] = len(self.objects)
            self.objects.append(value)
        return f"#{self.numbers[id(value)]}"

    def loose_attributes(self, known: dict[str, str]) -> dict[str, str]:
        """A module that is passed around can be asked for any attribute that some code names.

        Where there is a getattr, it can be asked for any at all. Plain functions are then left
        out, since watch.py sees one run.
        """
        is_open = bool({"getattr", "hasattr", "vars", "__dict__"} & self.attribute_names)
        found = {}
        for index, module in enumerate(self.loose_modules):
            takes_all = is_open and not origin_of(module.__name__)[0]
            for name, value in sorted(vars(module).items()):
                is_data = not name.startswith("__") and not isinstance(value, types.FunctionType)
                is_named = name in self.attribute_names and name != "__builtins__"
                if (is_named or (takes_all and is_data)) and f"{index}.{name}" not in known:
                    found[f"{index}.{name}"] = self.refer(value)
        return found

    def look_up(self, chain: Chain, scope: Mapping[str, object]) -> Iterator[object]:
        """Gives the chain, and its value as far as that leads through modules."""
        self.attribute_names.update(chain)
        value = scope.get(chain[0], vars(sys.modules["builtins"]).get(chain[0], ABSENT))
        for name in chain[1:]:
            if not isinstance(value, types.ModuleType) or name == "__dict__":
                break
            value = getattr(value, name, ABSENT)
        yield from (".".join(chain), value)

    def parts_of(self, value: Any) -> list[object]:
        jit = self.triton.runtime.jit
        if type(value) in (tuple, list):
            return [type(value).__name__, *value]
        if type(value) in (set, frozenset):
            return ["set", *sorted(value, key=repr)]
        if type(value) in (dict, types.MappingProxyType):
            return ["dict", *(part for item in value.items() for part in item)]
        if isinstance(value, types.ModuleType):
            self.loose_modules.append(value)
            return ["module", value.__name__, origin_of(value.__name__)[1]]
        if isinstance(value, jit.JITCallable) and hasattr(value, "fn"):
            return list(self.parts_of_triton_function(value))
        if isinstance(value, types.FunctionType):
            # Code from exec has no file, and is nobody's.
            file = value.__code__.co_filename
            is_known = file != "<string>" and library_of(file) is not None
            return list(self.parts_of_function(value, is_known))
        if isinstance(value, types.CodeType):
            return [value.co_code, value.co_consts, value.co_names, value.co_varnames]
        if isinstance(value, type):
            return self.parts_of_class(value)
        return self.parts_of_object(value)

    def parts_of_triton_function(self, function: Any) -> Iterator[object]:
        yield from (type(function), function.__module__, function.__qualname__)
        if library_of(function.fn.__code__.co_filename) == "triton":
            return
        usual = vars(self.triton.language.sum)
        yield {name: value for name, value in vars(function).items() if name not in usual}
        if not isinstance(function, self.triton.JITFunction):
            yield from self.parts_of_function(function.fn, is_known=False)
            return
        self.code.add(function.fn.__code__)
        yield from (function.src, function.noinline, function.debug, function._repr)
        yield from (function.fn.__defaults__, function.fn.__kwdefaults__)
        yield [parameter.is_constexpr for parameter in function.params]
        scope, tree = function.get_capture_scope(), function.parse().body[0]
        self.attribute_names.update(n.attr for n in ast.walk(tree) if isinstance(n, ast.Attribute))
        in_signature = set(chains_in_tree(tree.args))
        for chain in chains_in_tree(tree):
            # A script may well have a global tensor of the same name as a kernel's variable.
            is_local = chain[0] in function.fn.__code__.co_varnames and chain not in in_signature
            if not is_local or self.is_visible_to_kernels(scope.get(chain[0])):
                yield from self.look_up(chain, scope)

    def is_visible_to_kernels(self, value: object) -> bool:
        kinds = (types.ModuleType, types.FunctionType, type, tuple)
        return isinstance(value, kinds) or type(value).__module__.startswith("triton.")

    def parts_of_function(self, function: types.FunctionType, is_known: bool) -> Iterator[object]:
        # The closure of a library's decorator holds the user's function.
        yield from (function.__qualname__, *closure_of(function))
        if is_known:
            yield from (function.__module__, origin_of(function.__globals__.get("__name__"))[1])
            return
        yield from (function.__code__, function.__defaults__, function.__kwdefaults__)
        yield vars(function)
        for code in code_within(function.__code__):
            self.code.add(code)
            strings = (each for each in code.co_consts if isinstance(each, str))
            self.attribute_names.update(code.co_names, strings)
            for chain in chains_in_code(code):
                yield from self.look_up(chain, function.__globals__)
            yield from imports_in_code(code, function.__globals__)

    def parts_of_class(self, value: type) -> list[object]:
        is_known, version = origin_of(value.__module__)
        parts: list[object] = [value.__module__, value.__qualname__, version]
        if value.__flags__ & IMMUTABLE_TYPE or (is_known and self.is_named(value)):
            return parts
        members = {name: each for name, each in vars(value).items() if name not in BOOKKEEPING}
        return [*parts, type(value), value.__bases__, members]

    @staticmethod
    def is_named(value: type) -> bool:
        """False for a class that a library made for the user, as make_dataclass does."""
        found = sys.modules.get(value.__module__)
        return value.__module__ == "builtins" or hasattr(found, value.__qualname__.split(".")[0])

    def parts_of_object(self, value: Any) -> list[object]:
        """By what pickle would save of it, or else by how it prints."""
        kind = type(value)
        # watch.py sees each read of the environment, and the driver answers for the target.
        stateless = (type(os.environ), type(self.triton.runtime.driver), type(threading.Lock()))
        if isinstance(value, stateless) or kind in (type(threading.RLock()), object):
            return [kind]
        if kind.__module__.startswith(str(__package__)):
            return [kind.__name__]
        if isinstance(value, types.MethodType):
            return [kind, value.__func__, value.__self__]
        if isinstance(value, property):
            return [kind, value.fget]
        if isinstance(value, functools.cached_property):
            return [kind, value.func]
        if isinstance(value, staticmethod | classmethod):
            return [kind, value.__func__]
        if isinstance(value, functools._lru_cache_wrapper):
            value.cache_clear()  # so that watch.py sees what its results come from
            return [kind, value.__wrapped__]
        if kind.__module__.partition(".")[0] in ("numpy", "torch") and hasattr(kind, "tolist"):
            return [kind, str(value.dtype), repr(value.tolist())]
        try:
            saved = value.__reduce_ex__(4)
        except Exception:
            if " at 0x" not in repr(value):
                return [kind, repr(value)]
            raise UnusableError(
                f"it uses a {kind.__qualname__}, whose value the revision can't read; {CURE}"
            ) from None
        if isinstance(saved, str):
            return [kind, saved, origin_of(getattr(value, "__module__", kind.__module__))[1]]
        # A class may leave attributes out of what is saved. A library's count if they are simple.
        attributes = getattr(value, "__dict__", None)
        if attributes and origin_of(kind.__module__)[0]:
            attributes = {name: one for name, one in attributes.items() if isinstance(one, ATOMS)}
        parts = (list(part) if isinstance(part, Iterator) else part for part in saved)
        return [kind, attributes, *parts]
