"""Telling the user's code from libraries', and what a piece of code is and refers to."""

import dis
import functools
import hashlib
import os
import sys
import sysconfig
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

_STANDARD = tuple({sysconfig.get_path("stdlib"), sysconfig.get_path("platstdlib")})
_OWN = str(Path(__file__).parents[1])


def digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=8).hexdigest()


@functools.cache
def is_user_file(file: str | None) -> bool:
    """Code that is typed into a notebook or a prompt is the user's too."""
    if file is None or file.startswith(("<frozen", _OWN + "/", *_STANDARD)):
        return False
    return "/site-packages/" not in file and "/dist-packages/" not in file


def is_user_module(name: str | None) -> bool:
    if name == "__main__" or name not in sys.modules:
        return name is not None
    module = vars(sys.modules[name or ""])
    folders = list(module.get("__path__", ()))
    return is_user_file(module.get("__file__") or (f"{folders[0]}/" if folders else None))


def file_label(module: str | None, file: str | None) -> str:
    """The file as its module's name spells it, so that no path of this machine is in a key."""
    if not module or module in ("__main__", "__mp_main__"):
        return Path(file).name if file and Path(file).is_file() else "__main__"
    return module.replace(".", "/") + ".py"


@functools.cache
def file_digest(file: str) -> str:
    """Of the file as it was first read; the code that was loaded from it is hashed too."""
    try:
        return digest(Path(file).read_bytes().replace(b"\r\n", b"\n"))
    except OSError:
        return ""


@functools.cache
def library_version(package: str) -> str | None:
    """None for Python's own modules."""
    module = sys.modules.get(package)
    if module is None or package in sys.stdlib_module_names or package == "megaaot":
        return None
    version = vars(module).get("__version__")
    if isinstance(version, str):
        return str(version)
    # Reading every package's metadata is slow, so only this one's folder is looked for.
    place = Path(vars(module).get("__file__") or "")
    folder = place.parent.parent if place.name == "__init__.py" else place.parent
    return (
        " ".join(sorted(path.stem for path in folder.glob(f"{package}-*.dist-info"))) or "unknown"
    )


class Facts(NamedTuple):
    digest: str
    globals: tuple[str, ...]
    # Every attribute's name and every string that might be one.
    words: frozenset[str]
    imports: tuple[tuple[str, int, tuple[str, ...]], ...]  # name, level, and what is taken from it


def _constant_text(value: Any) -> str:
    if isinstance(value, CodeType):
        return facts(value).digest
    if isinstance(value, tuple | frozenset):
        texts = list(map(_constant_text, value))
        return f"({','.join(texts if isinstance(value, tuple) else sorted(texts))})"
    return repr(value)


@functools.cache
def facts(code: CodeType) -> Facts:
    """Of the code and all that is nested in it."""
    text = f"{code.co_code.hex()} {code.co_names} {_constant_text(code.co_consts)}"
    names: list[str] = []
    words = set(code.co_names)
    imports = []
    instructions = [one for one in dis.get_instructions(code) if one.opname != "EXTENDED_ARG"]
    for index, one in enumerate(instructions):
        if one.opname in ("LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL"):
            names.append(one.argval)
        elif one.opname == "IMPORT_NAME":
            level, taken = (instructions[index - back].argval for back in (2, 1))
            imports.append((one.argval, level, tuple(taken or ())))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner = facts(constant)
            names += inner.globals
            words |= inner.words
            imports += inner.imports
        elif isinstance(constant, str | tuple):
            items = constant if isinstance(constant, tuple) else (constant,)
            words |= {item for item in items if isinstance(item, str)}
    return Facts(
        digest(text.encode()), tuple(dict.fromkeys(names)), frozenset(words), tuple(imports)
    )


@functools.cache
def neighbour_versions(torch_file: str) -> str:
    """Of cuBLAS, cuDNN and Triton, if they are installed beside PyTorch. None is loaded."""
    folder = Path(torch_file).parent.parent
    names = (
        name.removesuffix(".dist-info")
        for name in os.listdir(folder)
        if name.endswith(".dist-info")
    )
    return " ".join(
        sorted(n for n in names if n.startswith(("nvidia_cublas", "nvidia_cudnn", "triton")))
    )
