"""Kernels that weren't written for NVRTC."""

import os
import random
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import edit, write

TOOLS = Path(os.environ["MEGAAOT_TOOLKIT"]) / "bin"


@pytest.fixture
def foreign(megaaot):
    for file in (megaaot.top / "tests/programs/foreign").iterdir():
        shutil.copyfile(file, megaaot.directory / file.name)
    return megaaot.directory


def assemble(folder, arch, *options):
    name = f"{arch}.cubin"
    words = [TOOLS / "ptxas", f"-arch={arch}", *options, "scale.ptx", "-o", name]
    subprocess.run(words, cwd=folder, check=True)
    return name


def pack(folder, mode, *archs):
    images = [f"--image3=kind=elf,sm={a[3:]},file={assemble(folder, a)}" for a in archs]
    options = ["--create=scale.fatbin", "--compress-all", f"--compress-mode={mode}"]
    ptx = "--image3=kind=ptx,sm=80,file=scale.ptx"
    subprocess.run([TOOLS / "fatbinary", *options, *images, ptx], cwd=folder, check=True)


def use(folder, source):
    text = (folder / "scale.yaml").read_text()
    return write(folder / "other.yaml", text.replace("scale.ptx", source))


def inspect(megaaot, manifest, *options):
    (built,) = megaaot.json("build", manifest, *options)["bundles"]
    return megaaot.json("inspect", built["key"])["bundles"][0]


def test_a_file_for_nvcc_compiles_with_its_host_headers(megaaot, foreign):
    kernels = inspect(megaaot, "borrowed.yaml")["kernels"]
    assert [kernel["static_shared"] > 0 for kernel in kernels] == [True, False]


def test_a_header_of_the_users_comes_before_a_stand_in(megaaot, foreign):
    write(foreign / "mine/stdint.h", "#error mine was found")
    write(foreign / "k.cu", "#include <stdint.h>")
    assert (
        "mine was found" in megaaot("build", use(foreign, "k.cu\n    include: mine"), code=1).stderr
    )


def test_the_library_needs_no_file_and_no_file_replaces_it(megaaot, foreign):
    write(foreign / "megaaot/compress.cu", "#error mine was found")
    error = megaaot("build", use(foreign, "megaaot/compress.cu"), code=2).stderr
    assert "megaaot/compress.cu has no kernel 'scale'" in error
    assert (
        "mine was found" in megaaot("build", use(foreign, "./megaaot/compress.cu"), code=1).stderr
    )
    error = megaaot("build", use(foreign, "megaaot/compres.cu"), code=2).stderr
    assert "did you mean 'megaaot/compress.cu'" in error


def test_ptx_is_assembled_once_and_keyed_by_its_bytes(megaaot, foreign):
    first = megaaot.json("build", "scale.yaml", "--check")
    edit(foreign / "scale.yaml", "f32 3", "f32 4")
    second = megaaot.json("build", "scale.yaml")
    edit(foreign / "scale.ptx", "mul.f32", "add.f32")
    third = megaaot.json("build", "scale.yaml")
    assert (second["compiled"], third["compiled"]) == (0, 1)
    assert len({result["revision"] for result in (first, second, third)}) == 3
    edit(foreign / "scale.ptx", "add.f32", "plus.f32")
    assert "scale.ptx, line 17" in megaaot("build", "scale.yaml", code=1).stderr


def test_the_assembler_is_in_the_revision(megaaot, foreign):
    (foreign / "toolkit/lib").mkdir(parents=True)
    library = (TOOLS.parent / "lib/libnvrtc.so.13").resolve()
    shutil.copyfile(library, foreign / "toolkit/lib/libnvrtc.so.13")
    megaaot.env |= {"MEGAAOT_TOOLKIT": "toolkit", "PATH": "/nowhere"}
    assert "PTX needs ptxas" in megaaot("build", "scale.yaml", code=5).stderr
    revisions = set()
    # A site's script, found on PATH and then in the toolkit. It may change, or what it runs may.
    for folder, version, level in [("site", 1, 3), ("site", 1, 0), ("toolkit/bin", 2, 0)]:
        script = f'[ "$1" = --version ] && echo $RELEASE || exec {TOOLS}/ptxas -O{level} "$@"'
        write(foreign / folder / "ptxas", f"#!/bin/sh\n{script}").chmod(0o755)
        env = {"PATH": f"/nowhere:{foreign}/site", "RELEASE": str(version)}
        result = megaaot.json("build", "scale.yaml", env=env)
        assert result["compiled"] == 1
        revisions.add(result["revision"])
    assert len(revisions) == 3
    shutil.rmtree(foreign / "toolkit")


@pytest.mark.parametrize("mode", ["none", "speed", "size"])
def test_a_fatbin_gives_the_cubin_that_suits_the_target(megaaot, foreign, mode):
    pack(foreign, mode, "sm_80", "sm_90a", "sm_86", "sm_90")
    for target, best in {"sm_89": "sm_86", "sm_90": "sm_90", "sm_90a": "sm_90a"}.items():
        taken, plain = (
            inspect(megaaot, use(foreign, source), f"--arch={target}")["modules"]
            for source in ("scale.fatbin", f"{best}.cubin")
        )
        assert taken == plain
    error = megaaot("build", use(foreign, "scale.fatbin"), "--arch=sm_100", code=2).stderr
    assert "no machine code for sm_100 (it has only sm_80, sm_90a, sm_86, sm_90)" in error


def test_code_for_one_architecture_serves_no_target_that_is_loaded_on_another(megaaot, foreign):
    pack(foreign, "none", "sm_90a", "sm_100a", "sm_100f")
    served = {"sm_90": "sm_90a", "sm_100a": "sm_100a", "sm_100": "sm_100f", "sm_103a": "sm_100f"}
    for target, best in served.items():
        taken, plain = (
            inspect(megaaot, use(foreign, source), f"--arch={target}")["modules"]
            for source in ("scale.fatbin", f"{best}.cubin")
        )
        assert taken == plain
    for target, message in {
        "sm_100": "put sm_100a in `arch`",
        "sm_100f": "put sm_100a in `arch`",
        "sm_103": "it is for sm_100a, not sm_103",
    }.items():
        done = megaaot("build", use(foreign, "sm_100a.cubin"), f"--arch={target}", code=2)
        assert message in done.stderr


def test_a_family_target_has_its_familys_instructions(megaaot, foreign):
    source = 'extern "C" __global__ void k() { asm("tcgen05.fence::before_thread_sync;"); }'
    write(foreign / "k.cu", source)
    step = "graphs: {step: [{launch: k(), grid: 1, block: 32}]}"
    write(foreign / "k.yaml", f"name: k\nkernels: {{k: {{source: k.cu}}}}\n{step}")
    assert inspect(megaaot, "k.yaml", "--arch=sm_100f")["arch"] == "sm_100f"
    assert "tcgen05" in megaaot("build", "k.yaml", "--arch=sm_100", code=1).stderr


def test_a_cubin_of_a_later_toolkit_needs_a_later_driver(megaaot, foreign):
    cubin = foreign / assemble(foreign, "sm_90")
    manifest = use(foreign, cubin.name)
    assert inspect(megaaot, manifest)["oldest_driver"] == 13000
    # Its note has a version, the PTX's target and the toolkit's release.
    notes = [b"NVIDIA Corp\0" + struct.pack("<3H", 2, 80, release) for release in (130, 141)]
    cubin.write_bytes(cubin.read_bytes().replace(*notes))
    assert inspect(megaaot, manifest)["oldest_driver"] == 14000


def test_a_damaged_fatbin_never_crashes_a_worker(megaaot, foreign):
    pack(foreign, "speed", "sm_90")
    whole, manifest = (foreign / "scale.fatbin").read_bytes(), use(foreign, "scale.fatbin")
    rolls, codes = random.Random(0), set()
    for at in [*range(0, 80, 4), *rolls.sample(range(80, 400), 10)]:
        (foreign / "scale.fatbin").write_bytes(whole[:at] + b"\xff\xff" + whole[at + 2 :])
        codes.add(megaaot("build", manifest, "--retries=0", code=None).returncode)
    assert 2 in codes and codes <= {0, 2, 4}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("sm_80.cubin", "it is for sm_80, not sm_90"),
        ("sm_90a.cubin", "without -rdc"),
        ("text.cubin", "not a linked cubin"),
        ("text.fatbin", "not a whole fatbin"),
        ("absent.cubin", "absent.cubin: No such file"),
        ("sm_90.cubin\n    entry: scales", "did you mean 'scale'"),
        ("sm_90.cubin\n    defines: {A: 1}", "'defines' means nothing for a .cubin source"),
        ("scale.ptx\n    options: [--output-file=x]", "the module goes into the bundle"),
        ("rows.py", "needs 'signature'"),
    ],
)
def test_a_source_that_cannot_serve_is_the_manifests_mistake(megaaot, foreign, source, message):
    for arguments in (["sm_80"], ["sm_90"], ["sm_90a", "-c"]):
        assemble(foreign, *arguments)
    for name in ("text.cubin", "text.fatbin"):
        write(foreign / name, "text")
    error = megaaot("build", use(foreign, source), code=2).stderr
    assert message in error and "other.yaml:" in error


@pytest.mark.parametrize(
    ("python", "cause"), [("absent", "cannot run absent"), (sys.executable, "no Triton here")]
)
def test_triton_needs_a_python_that_has_it(megaaot, foreign, python, cause):
    write(foreign / "site/triton.py", "raise ImportError('no Triton here')")
    env = {"MEGAAOT_PYTHON": python, "PYTHONPATH": foreign / "site"}
    error = megaaot("build", "triton.yaml", code=5, env=env).stderr
    assert "name one with MEGAAOT_PYTHON" in error and cause in error
