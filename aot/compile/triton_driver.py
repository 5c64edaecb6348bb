"""Compiles Triton functions with no GPU. foreign.c runs this text in the user's Python.

gather FILE DIRECTORY...  gives the interpreter, the compiler's version, and a parcel of the file
                          and of all that it imports from its own directory and those.
compile TARGET OPTION...  takes that parcel as its input, and gives a UnitResult (unit.h).

Results go to descriptor 3, in the encoding of base/codec.h.
"""

# ruff: noqa: E402
import sys

# -c puts the current directory first, where any file could stand in for a library.
sys.path[:] = filter(None, sys.path)

import ast
import importlib
import json
import os
import re
import struct
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

UNIT_COMPILED, UNIT_IS_UNUSABLE = 0, 3
# From aot/prototype/prototype.h.
DECLARED_POINTER, DECLARED_INTEGER, DECLARED_FLOAT = 1, 2, 3
DECLARED_16, DECLARED_HIDDEN = 2, 4
OPTIONS = ("num_warps", "num_stages", "maxnreg", "enable_fp_fusion")
PARAMETER = re.compile(r"(\*\w+|fp32|fp64|[iu](?:8|16|32|64))(:16)?")


class UnusableError(Exception):
    """A mistake in the manifest."""


def encode(*values: int | str | bytes) -> bytes:
    fields = [value.encode() if isinstance(value, str) else value for value in values]
    return b"".join(
        struct.pack("<I", field)
        if isinstance(field, int)
        else struct.pack("<I", len(field)) + field
        for field in fields
    )


def declaration(kind: int, pointee: str = "", reach: int = 0, flags: int = 0) -> bytes:
    """One parameter, as prototype_code reads it."""
    return encode(kind, pointee, reach, flags, 0, "", 0, 0, 0)


def import_triton() -> Any:
    """Without the variables that would change the machine code behind the revision's back."""
    for name in list(os.environ):
        if name.startswith("TRITON_") and not name.endswith("_PATH"):
            del os.environ[name]
    os.environ.pop("PTXAS_OPTIONS", None)
    triton = importlib.import_module("triton")
    if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 6):
        sys.exit(f"its Triton is {triton.__version__}")
    for name in triton._C.libtriton.get_cache_invalidating_env_vars():
        os.environ.pop(name, None)
    os.environ["TRITON_DISABLE_LINE_INFO"] = "1"
    return triton


def imported_names(text: str, package: list[str]) -> Iterator[list[str]]:
    try:
        tree = ast.parse(text)
    except SyntaxError:
        return  # Compiling reports it.
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) + 1 - node.level] if node.level else []
            start += node.module.split(".") if node.module else []
            yield from ([*start, alias.name] for alias in node.names)


def read_source(path: Path) -> str:
    """As an editor saved it. A comment in another encoding does no harm."""
    is_wide = path.read_bytes()[:2] in (b"\xff\xfe", b"\xfe\xff")
    return path.read_text(encoding="utf-16" if is_wide else "utf-8-sig", errors="replace")


def collect(name: list[str], roots: list[Path], files: dict[str, str]) -> None:
    """Adds the files that importing `name` would run."""
    for length in range(1, len(name) + 1):
        stem = "/".join(name[:length])
        for file in (f"{stem}/__init__.py", f"{stem}.py"):
            path = next((root / file for root in roots if (root / file).is_file()), None)
            if path and file not in files:
                files[file] = read_source(path)
                for other in imported_names(files[file], file.split("/")[:-1]):
                    collect(other, roots, files)


def gather(source: str, *directories: str) -> bytes:
    triton = import_triton()
    assembler = subprocess.check_output([triton.knobs.nvidia.ptxas.path, "--version"], text=True)
    path, *roots = (Path(os.path.abspath(name)) for name in (source, *directories))
    root = next((root for root in roots if path.is_relative_to(root)), path.parent)
    name = list(path.relative_to(root).with_suffix("").parts)
    files: dict[str, str] = {}
    collect(name, [root, *roots], files)
    parcel = json.dumps({"module": ".".join(name), "files": files}, sort_keys=True)
    return encode(sys.executable, f"triton {triton.__version__}\n{assembler}", parcel)


def value_of(triton: Any, text: str) -> object:
    if text.startswith("tl."):
        return getattr(triton.language, text[3:])
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except (SyntaxError, ValueError):
        return text


def find_function(triton: Any, module: object, name: str) -> Any:
    """Under any autotuner or heuristics, whose choices the manifest makes."""
    found = {}
    for key, value in vars(module).items():
        function = value
        while isinstance(function, triton.runtime.Autotuner | triton.runtime.Heuristics):
            function = function.fn
        if isinstance(function, triton.JITFunction):
            found[key] = function
    if name not in found:
        raise UnusableError(f"it has no @triton.jit function '{name}', only {sorted(found)}")
    return found[name]


def specialise(triton: Any, function: Any, written: str, defines: dict[str, object]) -> Any:
    """The source to compile, and a declaration for each parameter."""
    names = [parameter.name for parameter in function.params]
    for name in defines.keys() - set(names):
        raise UnusableError(f"the define {name} is none of its parameters, which are {names}")
    for parameter in function.params:
        if parameter.is_constexpr and parameter.name not in defines:
            if not parameter.has_default:
                raise UnusableError(f"give its constexpr {parameter.name} under `defines`")
            defines[parameter.name] = parameter.default
    left = [name for name in names if name not in defines]
    types = written.replace(",", " ").split()
    if len(types) != len(left):
        raise UnusableError(f"`signature` has {len(types)} types for the parameters {left}")
    signature, hints, kinds = dict.fromkeys(names, "constexpr"), {}, []
    for name, text in zip(left, types, strict=True):
        match = PARAMETER.fullmatch(text)
        if not match or (match[2] and text[0] == "f"):
            raise UnusableError(f"'{text}' is not a type like *bf16, *fp32:16, i32:16 or fp32")
        signature[name] = match[1]
        kind = {"*": DECLARED_POINTER, "f": DECLARED_FLOAT}.get(text[0], DECLARED_INTEGER)
        kinds.append(declaration(kind, flags=DECLARED_16 if match[2] else 0))
        if match[2]:
            hints[(names.index(name),)] = [["tt.divisibility", 16]]
    return triton.compiler.ASTSource(function, signature, defines, hints), kinds


def watch_functions(triton: Any, folder: str) -> None:
    """Refuses a function that is neither in the parcel nor Triton's own."""
    parse = triton.JITFunction.parse

    def checked(function: Any) -> Any:
        file = function.fn.__code__.co_filename
        if not file.startswith((folder + "/", os.path.dirname(triton.__file__) + "/")):
            raise UnusableError(
                f"it uses {function.__name__} from {file}, which the revision doesn't cover; "
                "list the directory that holds its package under `include`"
            )
        return parse(function)

    triton.JITFunction.parse = checked


def compile_in(folder: str, target: str, words: list[str]) -> bytes:
    triton = import_triton()
    os.environ["TRITON_CACHE_DIR"] = f"{folder}/.cache"
    parcel = json.load(sys.stdin)
    for name, text in parcel["files"].items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(text, encoding="utf-8")
    sys.path.insert(0, folder)
    defines, given = {}, {}
    for word in words:
        name, _, text = word.partition("=")
        if name.startswith("-D"):
            defines[name[2:]] = value_of(triton, text)
        else:
            given[name.lstrip("-").replace("-", "_")] = text
    module = importlib.import_module(parcel["module"])
    function = find_function(triton, module, given.pop("function"))
    source, kinds = specialise(triton, function, given.pop("signature"), defines)
    for name in given.keys() - set(OPTIONS):
        raise UnusableError(f"{name} is not an option; use --NAME=VALUE with one of {OPTIONS}")
    watch_functions(triton, folder)
    kernel = triton.compile(
        source,
        triton.backends.compiler.GPUTarget("cuda", int(target[3:].rstrip("a")), 32),
        {name: value_of(triton, text) for name, text in given.items()},
    )
    facts = kernel.metadata
    if facts.global_scratch_size or facts.profile_scratch_size:
        raise UnusableError("it needs Triton's allocator, as tl.make_tensor_descriptor does")
    # Triton adds a pointer to each of those two scratch areas.
    kinds += 2 * [declaration(DECLARED_POINTER, flags=DECLARED_HIDDEN)]
    start = encode(UNIT_COMPILED, "", 1, facts.name, len(kinds))
    return start + b"".join(kinds) + encode(facts.shared, kernel.asm["cubin"])


def compile_unit(target: str, *words: str) -> bytes:
    with tempfile.TemporaryDirectory(prefix="megaaot-") as folder:
        try:
            return compile_in(folder, target, list(words))
        except Exception as error:
            # Triton wraps an error once for each function that it was inside.
            causes: list[BaseException] = [error]
            while cause := causes[-1].__cause__:
                causes.append(cause)
            if isinstance(causes[-1], UnusableError):
                return encode(UNIT_IS_UNUSABLE, str(causes[-1]), 0, b"")
            if not isinstance(error, importlib.import_module("triton").TritonError):
                raise
            sys.exit("\n".join(map(str, causes)))


if __name__ == "__main__":
    with open(3, "wb") as output:
        output.write((gather if sys.argv[1] == "gather" else compile_unit)(*sys.argv[2:]))
