"""Triton files as people name, save and write them."""

import pytest

LIBDEVICE = (
    "import copy, queue\nfrom triton.language.extra import libdevice\nqueue.Queue(), copy.copy"
)


@pytest.mark.parametrize("name", ["copy", "queue", "triton", "k.v2", "my kernel-1", "__init__"])
def test_a_file_builds_whatever_it_is_called(project, name):
    project.kernel(LIBDEVICE, "libdevice.asin(tl.load(y))", source=f"ops/{name}.py")
    project.build()


@pytest.mark.parametrize("source", ["pack/ops/k.v2.py", "pack/ops/__init__.py", "random/k.py"])
def test_a_file_in_a_package_imports_its_neighbours(project, source):
    project.write("src/pack/__init__.py", "")
    project.module(f"src/{source.rpartition('/')[0]}/near.py", "NEAR = tl.constexpr(1.0)")
    top = "from .near import NEAR\n" + ("from .. import ops" if "ops" in source else "")
    project.kernel(top, "NEAR", source=f"src/{source}", include="src")
    project.build()


def test_a_neighbour_hides_no_module_from_a_library(project):
    project.write("ops/colorsys.py", "raise SystemExit('a script of the user')")
    project.module("ops/sched.py", "MEAN = tl.constexpr(1.0)")
    project.write("site-packages/library.py", "import colorsys")
    project.kernel("import library\nfrom sched import MEAN", "MEAN", source="ops/k.py")
    project.build(env={"PYTHONPATH": "site-packages"})


@pytest.mark.parametrize(
    ("top", "code", "message"),
    [
        ("from copy import helper", 2, "copy.py; rename that file"),
        ("from ..common import helper", 2, "list the directory that holds its package"),
        ("import absent", 1, "No module named 'absent'"),
        ("def (", 1, "SyntaxError"),
        ("raise SystemExit('usage: k FILE')", 1, "usage: k FILE"),
        (
            "triton.runtime.driver.active.utils.get_device_properties(0)",
            2,
            "top level runs without a GPU; move that into a function",
        ),
        ("raise RuntimeError('Found no NVIDIA driver on your system')", 2, "k.py:3 (`raise"),
    ],
)
def test_a_file_that_cannot_be_imported_is_told_why(project, top, code, message):
    project.write("copy.py", "helper = 1")
    project.kernel(top)
    assert message in project.refusal(code)


def test_questions_about_the_gpu_are_answered_for_the_target(project):
    project.write("site-packages/torch/__init__.py", "from . import cuda")
    project.write("site-packages/torch/cuda.py", "")
    top = """
        import torch
        from triton.language.target_info import cuda_capability_geq as at_least
        target = triton.runtime.driver.active.get_current_target()
        assert (target.backend, target.arch) == ("cuda", 86)
        assert torch.cuda.get_device_capability(torch.cuda.current_device()) == (8, 6)
        @triton.jit
        def checked():
            tl.static_assert(at_least(8, 6) and not at_least(8, 7))
            return 1.0
    """
    project.kernel(top, "checked()")
    project.build("--arch=sm_86", env={"PYTHONPATH": "site-packages"})


def test_a_file_builds_as_editors_save_it(project):
    project.module("near.py", "# café\n@triton.jit\ndef one():\n    return 1.0\n")
    project.kernel("# café\nfrom near import one", "one()")
    clean = project.build()
    texts = {path: path.read_text() for path in project.directory.glob("*.py")}
    for encoding in ("utf-8-sig", "utf-16", "cp1252"):
        for path, text in texts.items():
            path.write_text(text, encoding, newline="\r\n")
        # The comment can't be read in the last, so it has another revision.
        assert (project.build()["revision"] == clean["revision"]) == (encoding != "cp1252")


def test_an_import_that_never_ends_is_stopped(project):
    project.kernel(
        "import signal\ntriton.runtime.driver.active.get_current_target()\nsignal.pause()"
    )
    error = project.megaaot("build", "m.yaml", "--time-limit=1", "--retries=0", code=1).stderr
    assert "ran past the time limit" in error
