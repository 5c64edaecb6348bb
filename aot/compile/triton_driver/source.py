"""Imports the user's file where it lies, and notes the text of each module of theirs that runs."""

import importlib.util
import io
import linecache
import os
import sys
import sysconfig
import tokenize
import traceback
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, FrameType, ModuleType

from .compiler import digest

# The package that a file is put in when it has none, so that its name can't be another module's.
ALONE = "megaaot_source"
STANDARD_LIBRARY = sysconfig.get_path("stdlib") + "/"


def is_installed(file: str) -> bool:
    return "/site-packages/" in file or "/dist-packages/" in file


def library_of(file: str) -> str | None:
    """Which of the libraries that are known by their version holds the file, if one does.

    Code that has no file, such as this package's, counts as Python's.
    """
    for name in ("triton", "torch", "numpy"):
        start = getattr(sys.modules.get(name), "__file__", None)
        if start and file.startswith(start.removesuffix("__init__.py")):
            return name
    is_standard = file.startswith(STANDARD_LIBRARY) and not is_installed(file)
    return "python" if is_standard or file.startswith("<") else None


def read_text(path: str) -> str:
    """As an editor saved it. A comment in another encoding does no harm."""
    data = Path(path).read_bytes()
    try:
        encoding = tokenize.detect_encoding(io.BytesIO(data).readline)[0]
    except SyntaxError:
        encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    return io.TextIOWrapper(io.BytesIO(data), encoding, errors="replace").read()


class Source:
    """A file, and the directories that its imports are looked for in."""

    def __init__(self, path: str, include: list[str]) -> None:
        self.path = Path(os.path.abspath(path))
        folders = [Path(os.path.abspath(folder)) for folder in include]
        self.root = next((f for f in folders if self.path.is_relative_to(f)), self.path.parent)
        self.folders = [str(folder) for folder in (self.root, *folders)]
        self.texts: dict[str, str] = {}  # a digest for each module's name

    def is_users(self, file: str) -> bool:
        return file == str(self.path) or not (is_installed(file) or library_of(file))

    def compile_module(self, name: str, file: str) -> CodeType:
        """From the text: cached bytecode misses an edit that keeps the size and the second."""
        text = read_text(file)
        self.texts[name] = digest(text)
        # Triton reads its functions' source from here. An entry with no time is never replaced.
        linecache.cache[file] = (len(text), None, io.StringIO(text).readlines(), file)
        return compile(text, file, "exec", dont_inherit=True)

    def find_spec(self, name: str, path: object, *_: object) -> ModuleSpec | None:
        """Puts the user's directories first for the user's imports, and for those alone.

        A kernel in queue.py must not be taken for the module that PyTorch asks for.
        """
        frame: FrameType | None = sys._getframe(1)
        while frame and "importlib" in frame.f_code.co_filename:
            frame = frame.f_back
        if path is not None or not frame:
            return None
        file = frame.f_code.co_filename
        is_in_folders = file.startswith(tuple(f"{folder}/" for folder in self.folders))
        if not (self.is_users(file) or (is_in_folders and not library_of(file))):
            return None
        spec = PathFinder.find_spec(name, self.folders)
        # In torch.py, `import torch` doesn't mean that file.
        return spec if spec and spec.origin not in (None, str(self.path), file) else None

    def import_package(self) -> str:
        """Imports the package that holds the file, and returns its name."""
        parts = self.path.parent.relative_to(self.root).parts
        if parts and all(map(str.isidentifier, parts)) and parts[0] not in sys.modules:
            spec = PathFinder.find_spec(parts[0], self.folders)
            if spec and spec.submodule_search_locations is not None:
                sys.modules[parts[0]] = package = importlib.util.module_from_spec(spec)
                if spec.origin and spec.loader:
                    spec.loader.exec_module(package)
                return importlib.import_module(".".join(parts)).__name__
        sys.modules[ALONE] = ModuleType(ALONE)
        sys.modules[ALONE].__path__ = [str(self.path.parent)]
        return ALONE

    def load(self) -> ModuleType:
        usual = SourceFileLoader.get_code

        def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
            if self.is_users(loader.path):
                return self.compile_module(name, loader.path)
            return usual(loader, name)

        SourceFileLoader.get_code = get_code  # type: ignore[method-assign, assignment]
        sys.meta_path.insert(0, self)
        sys.path += self.folders
        sys.argv = [str(self.path)]
        package = self.import_package()
        name = f"{package}.{self.path.stem.replace('.', '_')}".removesuffix(".__init__")
        # The package may have imported it.
        if getattr(sys.modules.get(name), "__file__", None) != str(self.path):
            loader = SourceFileLoader(name, str(self.path))
            spec = importlib.util.spec_from_file_location(name, self.path, loader=loader)
            assert spec
            sys.modules[name] = importlib.util.module_from_spec(spec)
            loader.exec_module(sys.modules[name])
        return sys.modules[name]

    def place_of(self, error: BaseException) -> str:
        """The innermost line of the user's code that the error came through."""
        frames = traceback.extract_tb(error.__traceback__)
        lines = [
            f"{f.filename}:{f.lineno} (`{f.line}`)" for f in frames if self.is_users(f.filename)
        ]
        return lines[-1] if lines else "its package"

    def cure_for(self, error: BaseException) -> str | None:
        """For an import that failed because of where a file is, or of what it is called."""
        name = str(error.name) if isinstance(error, ImportError) else ""
        if isinstance(error, AttributeError):
            name = getattr(error.obj, "__name__", "")
        for folder in self.folders if name in sys.modules else []:
            hidden = Path(folder, f"{name}.py")
            if hidden.is_file() and getattr(sys.modules[name], "__file__", "") != str(hidden):
                return f"Python's own module {name} hides {hidden}; rename that file"
        if isinstance(error, ImportError) and "relative import" in str(error):
            return "list the directory that holds its package under `include`"
        return None
