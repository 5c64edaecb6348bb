"""The program for `python -c`. Its arguments are the name and the text of each module of this
package, then "--", then a command of main.py."""

# ruff: noqa: E402
import sys

# -c puts the current directory first, where any file could stand in for a library.
sys.path[:] = filter(None, sys.path)

import importlib.util
import os
from importlib.machinery import ModuleSpec
from types import ModuleType

PACKAGE = "megaaot_triton_driver"


class EmbeddedModules:
    """The finder and the loader of the modules on the command line."""

    def __init__(self, words: list[str]) -> None:
        self.texts = {f"{PACKAGE}.{n}": t for n, t in zip(words[::2], words[1::2], strict=True)}
        self.texts[PACKAGE] = ""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name not in self.texts:
            return None
        return ModuleSpec(name, self, is_package=name == PACKAGE)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        exec(compile(self.texts[module.__name__], f"<{module.__name__}>", "exec"), vars(module))


# The order of a set of strings could otherwise differ between one import and the next.
if os.environ.get("PYTHONHASHSEED") != "0":
    os.execve(
        sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {"PYTHONHASHSEED": "0"}
    )

end = sys.argv.index("--")
sys.meta_path.insert(0, EmbeddedModules(sys.argv[1:end]))
importlib.import_module(f"{PACKAGE}.main").main(*sys.argv[end + 1 :])
