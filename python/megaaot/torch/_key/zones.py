"""Whose code a function is, which decides how closely it is watched."""

import enum
import functools
import importlib.util
import sys
import sysconfig
from pathlib import Path
from types import CodeType, ModuleType


class Zone(enum.Enum):
    # Compilers, dispatchers and megaaot. They count by version and settings, and aren't watched.
    MACHINERY = enum.auto()
    # Python's own library. Its code counts by version; what it reads of other objects is watched.
    STANDARD = enum.auto()
    # The rest of PyTorch. It is watched as anyone's code is, except when a compiler calls it.
    PYTORCH = enum.auto()
    # The user's code, and that of every other package.
    FOREIGN = enum.auto()


WATCHED = frozenset([Zone.PYTORCH, Zone.FOREIGN])


def _folder_of(package: str) -> str:
    spec = importlib.util.find_spec(package)
    return f"{Path(spec.origin).parent}/" if spec and spec.origin else f"<no {package}>"


TORCH = _folder_of("torch")
_STANDARD = ("<frozen ", *{f"{sysconfig.get_path(name)}/" for name in ("stdlib", "platstdlib")})
_TORCH_MACHINERY = (
    *("_dynamo/", "_inductor/", "_functorch/", "_subclasses/", "_library/", "_logging/", "fx/"),
    *("_higher_order_ops/", "_prims", "_refs/", "_decomp/", "_dispatch/", "_export/", "jit/"),
    *("_ops.py", "_guards.py", "_compile.py", "_utils_internal.py", "_meta_registrations.py"),
    *("library.py", "compiler/", "profiler/", "autograd/profiler", "accelerator/"),
    *("utils/_python_dispatch.py", "utils/_sympy/", "utils/_config_module.py", "utils/_triton.py"),
    *(f"cuda/{name}.py" for name in ("__init__", "_utils", "graphs", "memory", "nvtx", "random")),
    *("cuda/streams.py", "utils/_stats.py", "utils/hooks.py"),
)
# The beginnings of file names.
MACHINERY = (
    f"{Path(__file__).parents[2]}/",
    "<eval_with_key>",
    *(TORCH + part for part in _TORCH_MACHINERY),
    *map(_folder_of, ("triton", "sympy", "mpmath", "networkx", "torchgen", "filelock")),
)

# Dynamo calls these as it looks for code that it has made, and chooses how to make more.
_DYNAMOS_HELPERS = {"__eq__": "torch", "_get_active_ddp_module": "torch.nn.parallel.distributed"}

# PyTorch's compilers use these packages for their own ends. They are watched if the step does too.
_TOOLS = (
    *("numpy", "scipy", "jinja2", "markupsafe", "packaging", "setuptools", "pkg_resources", "yaml"),
    *("optree", "psutil", "tqdm", "dill", "cloudpickle", "fsspec", "pynvml", "cuda", "tabulate"),
    *("colorama", "pulp", "importlib_metadata", "_distutils_hack", "_pytest", "coverage", "gmpy2"),
)

# Nothing that runs beneath these can affect a tensor, or else its result is read where it is used.
_CLOSED_MODULES = (
    *("importlib", "_frozen_importlib", "logging", "warnings", "_py_warnings", "traceback"),
    *("linecache", "pdb"),
)
# These parts of importlib read a package's files for their caller.
_OPEN_MODULES = tuple(
    f"importlib.{part}" for part in ("metadata", "resources", "readers", "_common")
)


@functools.cache
def of_file(file: str) -> Zone:
    if file.startswith(MACHINERY):
        return Zone.MACHINERY
    if file.startswith(TORCH):
        return Zone.PYTORCH
    if file.endswith("/typing_extensions.py"):
        return Zone.STANDARD
    is_installed = "/site-packages/" in file or "/dist-packages/" in file
    return Zone.STANDARD if file.startswith(_STANDARD) and not is_installed else Zone.FOREIGN


def _is_generated(module: object) -> bool:
    return isinstance(module, str) and module.startswith("torch._inductor.")


def of_code(code: CodeType, home: dict[str, object]) -> Zone:
    """`home` is its globals. Code that a library makes from text has only those to go by."""
    module = home.get("__name__")
    if _is_generated(module):
        return Zone.MACHINERY
    if module == _DYNAMOS_HELPERS.get(code.co_name, ...):
        return Zone.MACHINERY
    zone = of_file(code.co_filename)
    if zone is Zone.FOREIGN and code.co_filename.startswith("<"):
        # Dynamo's guards, which take the frame's locals as L.
        if module is None and code.co_varnames[:1] == ("L",):
            return Zone.MACHINERY
        # The constructors of named tuples.
        if str(module).startswith("namedtuple_"):
            return Zone.STANDARD
        return of_module(module) if isinstance(module, str) else zone
    return zone


def of_module(name: str) -> Zone:
    package = name.partition(".")[0]
    members = getattr(sys.modules.get(name), "__dict__", {})
    file = members.get("__file__")
    if _is_generated(name):
        return Zone.MACHINERY
    if isinstance(file, str) and file.startswith("/"):
        return of_file(file)
    if package == "torch":
        return Zone.PYTORCH
    is_standard = package in sys.stdlib_module_names and package != "__main__"
    return Zone.STANDARD if is_standard else Zone.FOREIGN


def of_class(kind: type) -> Zone:
    module = vars(type)["__module__"].__get__(kind)
    return of_module(module) if isinstance(module, str) else Zone.FOREIGN


def is_compilers_settings(module: ModuleType) -> bool:
    """PyTorch gives such modules a class of its own, and so may a package that imitates it."""
    is_special = of_class(type(module)) is Zone.MACHINERY
    return is_special and of_module(module.__name__) is not Zone.FOREIGN


def is_tool(home: dict[str, object]) -> bool:
    """Code with no module's name was made from text by whatever calls it, such as Triton."""
    return "__name__" not in home or str(home["__name__"]).partition(".")[0] in _TOOLS


def is_closed(code: CodeType, home: dict[str, object]) -> bool:
    """Whether all that runs beneath this code goes unwatched: an import, a line for a log, or an
    object's end."""
    if code.co_name == "__del__":
        return True
    if of_file(code.co_filename) is not Zone.STANDARD:
        return False
    name = str(home.get("__name__"))
    return name.partition(".")[0] in _CLOSED_MODULES and not name.startswith(_OPEN_MODULES)
