"""All that a Triton kernel's code depends on is in the revision, or is refused."""

import shutil
import subprocess
from pathlib import Path

import pytest


def test_a_build_is_reproducible_and_cached(rows, tmp_path_factory):
    first = rows.build("--check")
    other = rows.build("--set=size=32")
    assert (other["revision"], other["compiled"]) == (first["revision"], 1)
    elsewhere = shutil.copytree(rows.directory, tmp_path_factory.mktemp("moved") / "project")
    env = {"TRITON_DEBUG": 1, "DISABLE_MMA_V3": 1, "RANK": 3, "HOME": elsewhere}
    assert rows.build("--check", cwd=elsewhere, env=env)["revision"] == first["revision"]
    rows.edit("stable.py", "tl.max", "tl.min")
    edited = rows.build()
    assert edited["revision"] != first["revision"] and edited["compiled"] == 2


# A package that is installed, so that no text of it is in the revision for its own sake.
PACKAGE = """
    import enum, functools, os
    CONSTANT = 101
    TABLE = {"a": [102]}
    BY_NAME = 103
    FROM_VARIABLE = tl.constexpr(int(os.environ["IN_PACKAGE"]))
    class Kind(enum.Enum):
        A = 104
    class Settings:
        def scale(self):
            return 105
    SETTINGS = Settings()
    @functools.cache
    def plain(first=106):
        return first
    @triton.constexpr_function
    def computed():
        from package import SETTINGS as settings, plain as function
        return TABLE["a"][0] + Kind.A.value + settings.scale() + function()
    @triton.jit
    def device():
        return 107
    device.extra = 108
"""
READER = """
    import json, os, pathlib, subprocess
    import package
    from package import computed, device
    tuned = pathlib.Path(__file__).with_name("tuned.json")
    FROM_FILE = tl.constexpr(json.loads(tuned.read_text()) if tuned.exists() else 0)
    FROM_VARIABLE = tl.constexpr(int(os.getenv("IN_FILE", 0)))
    FROM_PROGRAM = tl.constexpr(int(subprocess.check_output(["cat", "answer"])))
    @triton.constexpr_function
    def late(name):
        from lazy import LAZY
        return getattr(package, name.upper()) + LAZY
"""
SUM = "package.CONSTANT + package.FROM_VARIABLE + computed() + device() + late('by_name')"
SUM += " + device.extra + FROM_FILE + FROM_VARIABLE + FROM_PROGRAM"


def test_each_value_that_reaches_a_kernel_changes_its_code(project):
    env = project.megaaot.env
    env |= {"PYTHONPATH": "site-packages", "IN_PACKAGE": 1, "PYTHONDONTWRITEBYTECODE": 1}
    project.module("site-packages/package.py", PACKAGE)
    project.write("site-packages/lazy.py", "LAZY = 1")
    project.write("answer", "1")
    project.kernel(READER, SUM, source="kernels/k.py")
    changes = [
        *(
            lambda n=n: project.edit("site-packages/package.py", str(n), str(n + 100))
            for n in range(101, 109)
        ),
        lambda: project.write("site-packages/lazy.py", "LAZY = 2"),
        lambda: project.write("kernels/tuned.json", "5"),
        lambda: project.write("answer", "2"),
        lambda: env.update(IN_PACKAGE=2),
        lambda: env.update(IN_FILE=1),
    ]
    seen = [project.code()]
    for index, change in enumerate(changes):
        change()
        seen.append(project.code())
        assert seen[-1] != seen[-2], index


def test_cached_bytecode_hides_no_edit(project):
    project.module("path/common.py", "@triton.constexpr_function\ndef scale():\n    return 1.0")
    project.kernel("from common import scale", "scale()", source="kernels/k.py")
    project.megaaot.env["PYTHONPATH"] = project.directory / "path"
    python = project.megaaot.env["MEGAAOT_PYTHON"]
    subprocess.run([python, "-m", "compileall", "-q", project.directory / "path"], check=True)
    before = project.code()
    project.edit("path/common.py", "1.0", "2.0")
    assert project.code() != before


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("len(os.getenv('SCALE', ''))", "reads the environment's SCALE at"),
        ("helpers.remembered()", "reads the environment's HOME at"),
        ("len(open('m.yaml').read())", "opens m.yaml at"),
        ("os.path.exists('tuned.json')", "(`return os.path.exists('tuned.json')`)"),
        ("len(pkgutil.get_data('helpers', 'm.yaml'))", "m.yaml at"),
        ("time.time()", "calls time at"),
        ("globals()['HIDDEN']", "uses globals, which the revision can't follow"),
        ("getattr(helpers, 'hid' + 'den'.lower())()", "runs hidden at"),
        ("next(counter)", "uses a generator, whose value the revision can't read"),
        ("CHANCE", "two imports of it gave the kernel different code or constants"),
    ],
)
def test_what_the_revision_cannot_hold_is_refused(project, expression, message):
    helpers = """
        import functools, os
        remembered = functools.cache(lambda: len(os.getenv("HOME", "")))
        remembered()
        def hidden(): return 1
    """
    project.write("helpers.py", helpers)
    top = f"""
        import random
        HIDDEN, CHANCE, counter = 1, random.random(), (n for n in range(9))
        @triton.constexpr_function
        def value():
            import helpers, os, pkgutil, time
            return {expression}
    """
    project.kernel(top, "value()")
    assert message in project.refusal()


def test_an_error_does_not_print_the_environment(project):
    project.kernel("import os", "os.environ.get('SCALE')")
    error = project.refusal(code=1, env={"TOKEN": "private"})
    assert "os.environ" in error and "private" not in error


def test_a_kernel_cannot_read_a_file_itself(project):
    top = """
        import pathlib
        FILE = tl.constexpr(pathlib.Path("m.yaml"))
        @triton.jit
        def size(file: tl.constexpr):
            return len(file.read_text())
    """
    project.kernel(top, "size(FILE)")
    assert "opens m.yaml" in project.refusal()


def test_a_function_that_is_patched_into_triton_is_refused(project):
    patch = "@triton.jit\ndef add(a, b):\n    return a + b\ntl.standard._sum_combine = add"
    project.module("site-packages/patch.py", patch)
    project.kernel("import patch", "tl.sum(tl.arange(0, 4))")
    assert "compiles add from" in project.refusal(env={"PYTHONPATH": "site-packages"})


def test_what_a_kernel_does_not_use_leaves_the_revision_alone(project):
    project.kernel("import os, time\ny = time.time()\nHERE = os.getcwd(), os.getenv('RANK')")
    assert project.build()["revision"] == project.build(env={"RANK": 1})["revision"]


def test_the_tools_that_are_used_are_in_the_revision(project):
    project.kernel("from triton.language.extra import libdevice", "libdevice.asin(tl.load(y))")
    prefix = Path(project.megaaot.env["MEGAAOT_PYTHON"]).parents[1]
    nvidia = next(prefix.glob("lib/*/*/triton/backends/nvidia"))
    usual = project.code("--arch=sm_100a")
    script = f'#!/bin/sh\nexec {nvidia}/bin/ptxas-blackwell "$@" -O0'
    project.write("ptxas", script).chmod(0o755)
    assert project.code("--arch=sm_100a", env={"TRITON_PTXAS_BLACKWELL_PATH": "./ptxas"}) != usual
    library = Path(shutil.copy(nvidia / "lib/libdevice.10.bc", project.directory))
    env = {"TRITON_LIBDEVICE_PATH": library}
    assert project.build("--arch=sm_100a", env=env)["compiled"] == 0
    library.write_bytes(b"another")
    assert project.megaaot("build", "m.yaml", "--arch=sm_100a", env=env, code=None).returncode


@pytest.mark.parametrize("assembler", ["ptxas", "ptxas-blackwell"])  # of CUDA 12, and of 13
def test_its_code_for_blackwell_serves_only_the_specific_target(project, assembler):
    project.kernel()
    prefix = Path(project.megaaot.env["MEGAAOT_PYTHON"]).parents[1]
    path = next(prefix.glob(f"lib/*/*/triton/backends/nvidia/bin/{assembler}"))
    env = {"TRITON_PTXAS_BLACKWELL_PATH": path}
    assert project.build("--arch=sm_90,sm_100a", env=env)["compiled"] == 2
    for target in ("sm_100", "sm_100f"):
        done = project.megaaot("build", "m.yaml", f"--arch={target}", env=env, code=2)
        assert "put sm_100a in `arch`" in done.stderr


def test_a_product_and_a_sum_are_fused_whatever_tritons_default(project):
    def code(*options):
        top = "triton.knobs.language.default_fp_fusion = False"
        project.kernel(top, "tl.load(y) * tl.load(y + 1) + 3", options=list(options))
        return project.code()

    assert code() == code("--enable-fp-fusion=true") != code("--enable-fp-fusion=false")


def test_a_setting_that_the_file_makes_is_in_the_revision(project):
    top = "import os\nif os.getenv('EXACT'): triton.knobs.language.fp32_default = 'ieee'"
    project.kernel(top)
    assert project.build()["revision"] != project.build(env={"EXACT": 1})["revision"]


def test_a_value_that_only_one_target_reads_is_in_the_revision_of_all(project):
    top = """
        import os
        arch = triton.runtime.driver.active.get_current_target().arch
        VALUE = tl.constexpr(float(os.getenv("TUNED", 1)) if arch == 100 else 1.0)
    """
    project.kernel(top, "VALUE")
    assert project.build("--arch=sm_90")["revision"] == project.build("--arch=sm_100a")["revision"]
    assert project.code("--arch=sm_100a") != project.code("--arch=sm_100a", env={"TUNED": 2})


@pytest.mark.parametrize(
    "definition", ["SM90 = types.SimpleNamespace(scale=1.0)", "class SM90: scale = 1.0"]
)
def test_an_installed_object_counts_when_its_name_is_computed(project, definition):
    project.write(
        "site-packages/tuned.py",
        f"import logging, types\nlog = logging.getLogger('tuned')\n{definition}",
    )
    top = """
        import tuned
        @triton.constexpr_function
        def scale(sm):
            return getattr(tuned, f"SM{sm}").scale
    """
    project.kernel(top, "scale(90)")
    env = {"PYTHONPATH": str(project.directory / "site-packages"), "PYTHONDONTWRITEBYTECODE": "1"}
    before = project.code(env=env)
    project.edit("site-packages/tuned.py", "1.0", "2.0")
    assert project.code(env=env) != before


def test_an_object_that_is_saved_by_name_counts_by_its_attributes(project):
    top = """
        import logging, os
        log = logging.getLogger("k")
        log.setLevel(int(os.environ["LEVEL"]))
        @triton.constexpr_function
        def level():
            return log.level
    """
    project.kernel(top, "level()")
    assert project.code(env={"LEVEL": 3}) != project.code(env={"LEVEL": 7})
