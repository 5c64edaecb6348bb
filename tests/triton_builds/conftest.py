"""Fixtures for building Triton kernels."""

import json
import os
import shutil
import textwrap

import pytest

HEAD = "import triton\nimport triton.language as tl\n"


class Project:
    """A manifest with one Triton kernel, k, in the command's directory."""

    def __init__(self, megaaot):
        self.megaaot, self.directory = megaaot, megaaot.directory

    def write(self, name, text):
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def module(self, name, text):
        return self.write(name, HEAD + textwrap.dedent(text))

    def edit(self, name, old, new):
        """Keeps the file's time, as a quick edit can, which fools Python's cache of bytecode."""
        path = self.directory / name
        before = path.stat()
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    def kernel(self, top="", value="1.0", source="k.py", **keys):
        """Writes a kernel that stores `value`, after the statements in `top`."""
        store = f"\n@triton.jit\ndef k(y):\n    tl.store(y, {value})\n"
        self.module(source, textwrap.dedent(top) + store)
        self.manifest(source=source, **keys)

    def manifest(self, arguments="out y", **keys):
        manifest = {
            "name": "p",
            "kernels": {"k": {"source": "k.py", "signature": "*fp32"} | keys},
            "buffers": {"state": {"x": "f32[128]", "y": "f32[128]", "half": "f16[128]"}},
            "graphs": {"step": [{"launch": f"k({arguments})", "grid": 1, "block": 128}]},
        }
        self.write("m.yaml", json.dumps(manifest))

    def build(self, *options, **keywords):
        return self.megaaot.json("build", "m.yaml", *options, **keywords)

    def code(self, *options, **keywords):
        """Builds, and identifies the machine code."""
        (built,) = self.build(*options, **keywords)["bundles"]
        return json.dumps(self.megaaot.json("inspect", built["key"])["bundles"][0]["modules"])

    def refusal(self, code=2, **keywords):
        return self.megaaot("build", "m.yaml", code=code, **keywords).stderr


@pytest.fixture
def project(megaaot):
    python = os.environ.get("MEGAAOT_PYTHON") or os.environ["TRITON_PYTHON"]
    assert os.path.exists(python), f"there is no {python}; `./dev test` installs it"
    megaaot.env["MEGAAOT_PYTHON"] = python
    return Project(megaaot)


@pytest.fixture
def rows(project):
    """A project with the example's two kernels."""
    for name in ("rows.py", "stable.py"):
        shutil.copyfile(
            project.megaaot.top / "tests/programs/foreign" / name, project.directory / name
        )
    project.write(
        "m.yaml", (project.megaaot.top / "tests/programs/foreign/triton.yaml").read_text()
    )
    return project
