"""Prints megaaot/_native/declarations.py: the public headers, as ctypes declarations.

Run it from the top of the checkout, with the C compiler as its argument. The output is checked in,
so that installing needs no parser. tests/promises/binding_test.py fails when it is stale.
"""

import re
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from pycparser import CParser, c_ast  # type: ignore[import-untyped]

HEADERS = ("-Iloader/include", "aot/record/include/megaaot_aot.h")
OPENING = '''"""megaaot.h and megaaot_aot.h for ctypes. Don't edit: python/declare.py writes this.

Each of FUNCTIONS has the type of its result, and then those of its arguments.
"""

# fmt: off
# ruff: noqa
from ctypes import *
from typing import Any
'''


def ctype(node: Any, declared: set[str]) -> str:
    """A type that isn't `declared` is either ctypes' own, or opaque and only pointed at."""
    if isinstance(node, c_ast.ArrayDecl):
        return f"{ctype(node.type, declared)} * {node.dim.value}"
    if isinstance(node, c_ast.TypeDecl):
        (name,) = getattr(node.type, "names", ["void"])  # a bare `struct X` has no names
        if name in declared:
            return str(name)
        is_opaque = name == "void" or name.startswith("megaaot_")
        return "None" if is_opaque else "c_" + re.sub(r"(\d)_t$", r"\1", name)
    target = ctype(node.type, declared)
    # ctypes' type of a callback is a pointer already.
    if target.endswith(("_callback", "_function")):
        return target
    return {"None": "c_void_p", "c_char": "c_char_p"}.get(target, f"POINTER({target})")


def signature(function: Any, declared: set[str]) -> str:
    arguments = [ctype(argument.type, declared) for argument in function.args.params]
    return ", ".join([ctype(function.type, declared), *(a for a in arguments if a != "None")])


def declarations(source: str) -> Iterator[str]:
    """`source` has been preprocessed, with its #defines kept."""
    for name, value in re.findall(r"^#define (MEGAAOT_\w+) (.+)", source, re.MULTILINE):
        yield f"{name} = {value}"
    declared: set[str] = set()
    functions = []
    for node in CParser().parse(re.sub(r"(?m)^#.*", "", source)).ext:
        name, inner = node.name or "", getattr(node.type, "type", None)
        if not name.startswith("megaaot_"):
            continue
        if isinstance(node, c_ast.Decl):
            functions.append(f'    "{name}": ({signature(node.type, declared)},),')
            continue
        if isinstance(node.type, c_ast.FuncDecl):
            yield f"{name} = CFUNCTYPE({signature(node.type, declared)})"
        elif isinstance(inner, c_ast.Enum):
            yield f"class {name}(c_int): pass"
            yield from (f"{one.name} = {one.value.value}" for one in inner.values.enumerators)
        elif members := getattr(inner, "decls", None):
            fields = ", ".join(f'("{one.name}", {ctype(one.type, declared)})' for one in members)
            yield f"class {name}(Structure):\n    _fields_ = [{fields}]"
        else:
            continue
        declared.add(name)
    yield from ("", "FUNCTIONS: dict[str, tuple[Any, ...]] = {", *functions, "}")


if __name__ == "__main__":
    # The system's headers use an extension that pycparser doesn't know.
    command = [sys.argv[1], "-E", "-P", "-dD", "-D__attribute__(x)=", *HEADERS]
    print(OPENING, *declarations(subprocess.check_output(command, text=True)), sep="\n")
