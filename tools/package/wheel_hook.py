"""Hatchling's build hook: puts the installed tree inside the Python package.

The libraries and the command are then where they expect each other, however the wheel is installed.
"""

import os
import platform
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# ctypes needs no ABI of Python's, and environment.yml's sysroot sets the oldest glibc.
TAG = "py3-none-manylinux_2_28_x86_64"


class TreeHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            raise SystemExit("megaaot can't be installed with -e, since it holds compiled code")
        if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
            raise SystemExit("megaaot builds only on Linux x86-64")
        self.work = tempfile.TemporaryDirectory()
        work = Path(self.work.name)
        tree = Path(os.environ.get("MEGAAOT_TREE") or self.build_tree(work / "tree"))
        for file in sorted(tree.rglob("*")):
            name = file.relative_to(tree)
            if file.is_dir() or name.parts[0] == "share":
                continue
            if file.is_symlink():
                # A wheel holds no links. The linker follows this script in the same way.
                script = work / file.name
                script.write_text(f"INPUT({file.readlink()})\n")
                file = script
            build_data["force_include"][str(file)] = f"megaaot/{name}"
        build_data["force_include"][str(tree / "share/licenses/megaaot")] = "megaaot/licenses"
        build_data["shared_scripts"][str(tree / "bin/megaaot")] = "megaaot"
        for shell in ("bash-completion", "zsh", "fish"):
            build_data["shared_data"][str(tree / "share" / shell)] = f"share/{shell}"
        build_data.update(tag=TAG, pure_python=False)

    def build_tree(self, tree: Path) -> Path:
        if subprocess.run([Path(self.root) / "dev", "tree", tree]).returncode:
            raise SystemExit("megaaot did not build; the reason is above")
        return tree

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.work.cleanup()
