"""The built libraries, `megaaot run` and the example trainer, on the fake driver."""

import ctypes
import os
import re
import subprocess

import numpy as np
import pytest

BUNDLES = os.path.abspath("tests/programs/bundles")
LOCK = f"{BUNDLES}/regression.lock"
INPUTS = ["--set", "batch=256", "--in", "x=x.npy", "--in", "labels=y.npy", "--in", "rate=r.npy"]


@pytest.fixture
def fake(megaaot):
    megaaot.env["LD_LIBRARY_PATH"] = str(megaaot.top / "tests/fake")
    megaaot.env["MEGAAOT_SHARED"] = f"{BUNDLES}/shared"
    np.save(megaaot.directory / "x.npy", np.ones((256, 64), np.float32))
    np.save(megaaot.directory / "y.npy", np.arange(256, dtype=np.int32) % 10)
    np.save(megaaot.directory / "r.npy", np.float32(0.5))
    return megaaot


def symbols(megaaot, *arguments):
    nm = f"{megaaot.env['MEGAAOT_TOOLKIT']}/bin/gcc-nm"
    listing = subprocess.check_output([nm, *arguments], text=True)
    return {line.split()[2].split("@")[0] for line in listing.splitlines() if line.count(" ") == 2}


@pytest.mark.parametrize(("flag", "library"), [("-D", "libmegaaot.so"), ("-g", "libmegaaot.a")])
def test_the_library_exports_the_header_and_nothing_else(megaaot, flag, library):
    header = (megaaot.top / "loader/include/megaaot.h").read_text()
    declared = set(re.findall(r"^(?!typedef)\w.*?\b(megaaot_\w+)\(", header, re.MULTILINE))
    assert "megaaot_launch" in declared
    assert symbols(megaaot, flag, "--defined-only", f"loader/{library}") - {"MEGAAOT_1"} == declared


def test_the_library_holds_no_compiler(megaaot):
    contents = (megaaot.top / "loader/libmegaaot.so").read_bytes()
    assert b"cuGraphLaunch" in contents
    assert b"nvrtc" not in contents.lower()
    assert b"cupti" not in contents.lower()


def test_the_shared_library_opens_with_no_driver(megaaot):
    if b"libasan" in (megaaot.top / "loader/libmegaaot.so").read_bytes():
        pytest.skip("Python can't open a library that is built with ASan")
    library = ctypes.CDLL(str(megaaot.top / "loader/libmegaaot.so"))
    library.megaaot_version.restype = ctypes.c_char_p
    assert megaaot("--version").stdout == f"megaaot {library.megaaot_version().decode()}\n"


def test_run_moves_tensors_in_and_out(fake):
    weights = np.asfortranarray(np.arange(640, dtype=">f4").reshape(10, 64))
    np.save(fake.directory / "w.npy", weights)
    np.save(fake.directory / "loss.npy", np.float32([9]))
    files = ["--in", "w=w.npy", "--in", "loss=loss.npy", "--out", "w=after.npy"]
    result = fake.json("run", LOCK, *INPUTS, *files, "--steps", "3")
    # The fake runs memsets and no kernels.
    assert (result["steps"], result["outputs"]) == (3, {"loss": [0.0]})
    assert np.array_equal(np.load(fake.directory / "after.npy"), weights)
    assert fake.json("run", result["key"], *INPUTS[2:])["key"] == result["key"]


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        ([], 2, "several values of 'batch'"),
        (["--set", "batch=3"], 3, "differs in batch (wanted 3, found 256)"),
        (INPUTS[:6], 2, "every input needs a file; add --in rate=FILE.npy"),
        (
            [*INPUTS, "--in", "w=x.npy"],
            2,
            "x.npy: it has the shape (256, 64), and 'w' has (10, 64)",
        ),
        ([*INPUTS, "--in", "loss=y.npy"], 2, "it holds int32, and 'loss' is f32"),
        ([*INPUTS, "--in", "w=absent.npy"], 2, "cannot read absent.npy"),
        ([*INPUTS, "--out", "w=absent/w.npy"], 2, "cannot write absent/w.npy"),
        ([*INPUTS, "--out", "los=l.npy"], 2, "did you mean 'loss'?"),
        ([*INPUTS, "--graph", "eval"], 2, "there is no graph 'eval'"),
    ],
)
def test_run_refuses(fake, arguments, code, cause):
    assert cause in fake("run", LOCK, *arguments, code=code).stderr


def test_run_on_another_gpu_names_the_target(fake):
    result = fake("run", LOCK, *INPUTS, env={"FAKE_CUDA_SM": 80}, code=3)
    assert "differs in target (wanted sm_80, found sm_90)" in result.stderr


def test_run_without_a_gpu_says_so(fake):
    hidden = {"LD_LIBRARY_PATH": None, "CUDA_VISIBLE_DEVICES": ""}
    assert "a machine with a GPU" in fake("run", LOCK, *INPUTS, env=hidden, code=5).stderr


def test_the_example_trainer_loads_its_batch_and_no_compiler(fake):
    np.ones((1797, 64), np.float32).tofile(fake.directory / "x")
    np.zeros(1797, np.int32).tofile(fake.directory / "y")
    fake.program = fake.top / "examples/regression/train"
    result = fake(LOCK, "x", "y", "w", "50", env={"LD_DEBUG": "files"})
    assert "step 50: loss" in result.stdout
    assert "libcuda.so.1" in result.stderr
    assert "nvrtc" not in result.stderr
    assert (fake.directory / "w").stat().st_size == 2560
    assert [event["name"] for event in fake.events()] == ["aot_cache_hit", "after_load"]
