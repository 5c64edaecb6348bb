"""Whose code a function is, which decides whether it is traced and how it counts in the key."""

import enum
import functools
import importlib.util
import sys
import sysconfig
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from megaaot.torch import _compat
from megaaot.torch._calls import names
from megaaot.torch._compat import ranks


class Author(enum.Enum):
    # Compilers, dispatchers and the adapter. They count by version and settings, and aren't traced.
    MACHINERY = enum.auto()
    # Python's own library. Its code counts by version; what it reads of other objects is traced.
    PYTHON = enum.auto()
    # The rest of PyTorch. It is traced as anyone's code is, except when a compiler calls it.
    PYTORCH = enum.auto()
    # The user's code, and that of every other package.
    USER = enum.auto()


TRACED = frozenset([Author.PYTORCH, Author.USER])


def _folder_of(package: str) -> str:
    spec = importlib.util.find_spec(package)
    return f"{Path(spec.origin).parent}/" if spec and spec.origin else f"<no {package}>"


TORCH = _folder_of("torch")
_STANDARD = ("<frozen ", *{f"{sysconfig.get_path(name)}/" for name in ("stdlib", "platstdlib")})
# The beginnings of file names.
MACHINERY = (
    # The integrations with frameworks are left out, and so are traced as a user's code is.
    *(f"{Path(__file__).parents[2]}/{part}" for part in ("torch/", "_native/", "_errors.py")),
    "<eval_with_key>",
    *(TORCH + part for part in _compat.MACHINERY_FILES),
    *map(_folder_of, ("triton", "sympy", "mpmath", "networkx", "torchgen", "filelock")),
)

# PyTorch's compilers use these packages for their own ends. They are traced if the step does too.
_TOOLS = (
    *("numpy", "scipy", "jinja2", "markupsafe", "packaging", "setuptools", "pkg_resources", "yaml"),
    *("optree", "psutil", "tqdm", "dill", "cloudpickle", "fsspec", "pynvml", "cuda", "tabulate"),
    *("colorama", "pulp", "importlib_metadata", "_distutils_hack", "_pytest", "coverage", "gmpy2"),
)

# Nothing that runs beneath these can affect a tensor, or else its result is read where it is used.
_IGNORED_MODULES = (
    *("importlib", "_frozen_importlib", "logging", "warnings", "_py_warnings", "traceback"),
    *("linecache", "pdb"),
)
# These parts of importlib read a package's files for their caller.
_FILE_READERS = tuple(
    f"importlib.{part}" for part in ("metadata", "resources", "readers", "_common")
)


@functools.cache
def of_file(file: str) -> Author:
    if file.startswith(MACHINERY):
        return Author.MACHINERY
    if file.startswith(TORCH):
        return Author.PYTORCH
    if file.endswith("/typing_extensions.py"):
        return Author.PYTHON
    is_installed = "/site-packages/" in file or "/dist-packages/" in file
    return Author.PYTHON if file.startswith(_STANDARD) and not is_installed else Author.USER


def _is_generated(module: object) -> bool:
    return isinstance(module, str) and module.startswith(_compat.INDUCTOR_MODULES)


def of_code(code: CodeType, scope: dict[str, object]) -> Author:
    """`scope` is its globals. Code that a library makes from text has only those to go by."""
    module = scope.get("__name__")
    if _is_generated(module):
        return Author.MACHINERY
    if module == _compat.DYNAMO_HELPERS.get(code.co_name, ...):
        return Author.MACHINERY
    author = of_file(code.co_filename)
    if author is Author.USER and code.co_filename.startswith("<"):
        # Dynamo's guards, which take the frame's locals as L.
        if module is None and code.co_varnames[:1] == ("L",):
            return Author.MACHINERY
        # The constructors of named tuples.
        if str(module).startswith("namedtuple_"):
            return Author.PYTHON
        return of_module(module) if isinstance(module, str) else author
    return author


def of_module(name: str) -> Author:
    package = name.partition(".")[0]
    members = getattr(sys.modules.get(name), "__dict__", {})
    file = members.get("__file__")
    if _is_generated(name):
        return Author.MACHINERY
    if isinstance(file, str) and file.startswith("/"):
        return of_file(file)
    if package == "torch":
        return Author.MACHINERY if name.startswith(ranks.MODULES) else Author.PYTORCH
    is_standard = package in sys.stdlib_module_names and package != "__main__"
    return Author.PYTHON if is_standard else Author.USER


def module_of(scope: dict[str, Any]) -> ModuleType | None:
    """The module whose globals these are, if there is one."""
    name = scope.get("__name__")
    module = sys.modules.get(name) if type(name) is str else None
    return module if getattr(module, "__dict__", None) is scope else None


def of_class(kind: type) -> Author:
    module = vars(type)["__module__"].__get__(kind)
    author = of_module(module) if isinstance(module, str) else Author.USER
    is_users = author is Author.PYTHON and names.has_borrowed_module(kind)
    return Author.USER if is_users else author


def is_compilers_settings(module: ModuleType) -> bool:
    """Whether it is a module of PyTorch's settings. Another package's may have the same class."""
    is_special = of_class(type(module)) is Author.MACHINERY
    return is_special and of_module(module.__name__) is not Author.USER


def is_tool(scope: dict[str, object]) -> bool:
    """Whether a compiler may run this code for its own ends. That includes code with no module's
    name, which its caller made from text, as Triton does."""
    return "__name__" not in scope or str(scope["__name__"]).partition(".")[0] in _TOOLS


def is_ignored(code: CodeType, scope: dict[str, object]) -> bool:
    """Whether all that runs beneath this code goes untraced: an import, a line for a log, or an
    object's end."""
    if code.co_name == "__del__":
        return True
    if of_file(code.co_filename) is not Author.PYTHON:
        return False
    name = str(scope.get("__name__"))
    return name.partition(".")[0] in _IGNORED_MODULES and not name.startswith(_FILE_READERS)
