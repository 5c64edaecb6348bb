"""Fixtures for `./dev test-install`, which uses megaaot as a stranger does: outside the checkout,
with the machine's own compiler, and with none of the toolchain's variables."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

TOP = Path.cwd()
PREFIX = Path(os.environ["MEGAAOT_PREFIX"])
PATH = "/usr/bin:/bin"
OURS = re.compile(r"MEGAAOT_|CUDA_|CONDA_|VIRTUAL_ENV|LD_|CC$|JAVA_HOME|CMAKE_|PKG_CONFIG")


class Outside:
    """A directory with copies of the examples, and a way to run programs in it."""

    top, prefix = TOP, PREFIX

    def __init__(self, directory):
        self.directory = directory
        for name in ("regression", "gpt2", "deploy"):
            shutil.copytree(TOP / "examples" / name, directory / name)
        shutil.copytree(TOP / "tests/programs/foreign", directory / "foreign")
        shutil.copytree(TOP / "tests/install/outside", directory, dirs_exist_ok=True)
        self.env = {name: value for name, value in os.environ.items() if not OURS.match(name)}
        self.env |= {"PATH": PATH, "MEGAAOT_CACHE": directory / "cache"}

    def __call__(self, *words, code=0, cwd=None, **env):
        result = subprocess.run(
            [str(word) for word in words],
            cwd=cwd or self.directory,
            env={name: str(value) for name, value in (self.env | env).items()},
            capture_output=True,
            text=True,
            timeout=1200,
        )
        assert result.returncode == code, f"{words}\n{result.stdout}\n{result.stderr}"
        return result

    def need(self, *programs):
        for program in programs:
            if not shutil.which(program, path=PATH):
                pytest.skip(f"there is no {program}")

    def install(self, *requirements, **env):
        """Makes a virtual environment, which is never activated."""
        venv = self.directory / "venv"
        self(sys.executable, "-m", "venv", "--without-pip", venv)
        pip = (sys.executable, "-m", "pip", "--python", venv / "bin/python")
        self(*pip, "install", "--no-compile", *requirements, **env)
        return venv

    def nvrtc_of(self, command, *arguments, **env):
        """Builds, and returns the path of the NVRTC that was used."""
        log = self(command, "build", *arguments, LD_DEBUG="files", **env).stderr
        (path,) = set(re.findall(r"calling init: (.*/libnvrtc\.so.*)", log))
        return Path(path)


@pytest.fixture
def outside(tmp_path):
    yield Outside(tmp_path)
    shutil.rmtree(tmp_path / "venv", ignore_errors=True)


@pytest.fixture(scope="session")
def tree(tmp_path_factory):
    """What `./dev package` made, after a move."""
    directory = tmp_path_factory.mktemp("package")
    subprocess.run(["tools/dev/package.sh", directory / "first place"], check=True)
    return (directory / "first place").rename(directory / "moved")


@pytest.fixture(scope="session")
def wheel(tree):
    (path,) = tree.glob("*.whl")
    return path


@pytest.fixture(scope="session")
def version():
    header = (TOP / "loader/include/megaaot.h").read_text()
    return re.search(r'MEGAAOT_VERSION "(.*)"', header)[1]
