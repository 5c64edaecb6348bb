"""`megaaot doctor`, on sound and broken machines."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import small, write

TOOLKIT = Path(os.environ["MEGAAOT_TOOLKIT"])


@pytest.fixture
def fake(megaaot):
    megaaot.env["LD_LIBRARY_PATH"] = f"{megaaot.directory}:{megaaot.top}/tests/fake"
    return megaaot


def examine(megaaot, *options, **how):
    """The checks by name. Each that isn't sound says how to mend it."""
    result = megaaot("doctor", "--json", *options, code=None, **how)
    checks = json.loads(result.stdout)["checks"]
    assert result.returncode == (5 if any(c["status"] == "failed" for c in checks) else 0)
    assert all(c["detail"] and bool(c["mend"]) == (c["status"] != "ok") for c in checks)
    return {c["name"]: f"{c['status']}: {c['detail']} / {c['mend']}" for c in checks}


def snapshot(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def test_a_sound_machine_passes_and_is_left_as_it_was(fake, tmp_path):
    assert "not made yet" in examine(fake)["local_cache"]
    assert snapshot(tmp_path) == {}
    fake("build", small(tmp_path), "--shared=shared")
    before = snapshot(tmp_path)
    checks = examine(fake, "--shared=shared")
    del checks["graphviz"], checks["pytorch"]
    assert [finding for finding in checks.values() if not finding.startswith("ok: ")] == []
    assert "for CUDA 13.0, with 1 GPU: sm_90" in checks["driver"]
    assert "tests/fake/libnccl.so.2" in checks["nccl"]
    assert snapshot(tmp_path) == before


def test_no_gpu_and_no_graphviz_are_no_failure(megaaot, tmp_path):
    checks = examine(megaaot, env={"CUDA_VISIBLE_DEVICES": "", "PATH": tmp_path})
    assert checks["driver"].startswith("absent: ")
    assert checks["graphviz"].startswith("absent: ")
    assert checks["pytorch"].startswith("absent: there is no python3")
    assert checks["compiler"].startswith("ok: NVRTC 13.0")


@pytest.mark.parametrize(
    ("env", "name", "expected"),
    [
        (
            {"MEGAAOT_TIMEOUT": "soon"},
            "settings",
            "failed: MEGAAOT_TIMEOUT: 'soon' is not a duration / write",
        ),
        ({"MEGAAOT_TRUSTED_KEYS": "absent.pub"}, "settings", "failed: "),
        *(
            (
                {f"MEGAAOT_{name}": "2"},
                "settings",
                f"failed: MEGAAOT_{name}: it is '2', and must be",
            )
            for name in (
                "GRAPHS",
                "SHARE_MODULES",
                "PRUNE",
                "TAKE_TURNS",
                "NO_ENV_DEFAULTS",
                "DISABLE",
                "ON_MISS",
            )
        ),
        ({"MEGAAOT_EVENT_FILES": "absent/%r"}, "event_files", "ok: absent/%r"),
        ({"MEGAAOT_EVENT_FILES": "file/below"}, "event_files", "failed: cannot open file/below"),
        ({"MEGAAOT_TOOLKIT": "absent"}, "compiler", "failed: MEGAAOT_TOOLKIT"),
        ({"FAKE_CUDA_SM": 70}, "driver", "warning: for CUDA 13.0, with 1 GPU: sm_70"),
        ({"MEGAAOT_CACHE": "file"}, "local_cache", "failed: file is not a directory"),
        ({"MEGAAOT_CACHE": "file/below"}, "local_cache", "failed: cannot open file/below"),
        (
            {"MEGAAOT_SHARED": "ty; po"},
            "shared_cache",
            "failed: ty; po is not there / check the path",
        ),
        ({"MEGAAOT_SHARED": "."}, "shared_cache", "warning: .: empty"),
        ({"MEGAAOT_EVENTS": "absent/%r"}, "events", "failed: cannot write events to absent/0"),
    ],
)
def test_a_wrong_setting_is_named(fake, env, name, expected):
    (fake.directory / "file").touch()
    assert examine(fake, env=env)[name].startswith(expected)


@pytest.mark.parametrize(
    ("library", "name"),
    [
        ("libcuda.so.1", "driver"),
        ("libnccl.so.2", "nccl"),
        ("libcublasLt.so.13", "cublaslt"),
        ("libcupti.so.13", "cupti"),
    ],
)
def test_a_library_that_is_broken_is_not_taken_for_absent(fake, library, name):
    shutil.copy(fake.top / "tests/command/libscripted_nvrtc.so", fake.directory / library)
    assert examine(fake)[name].startswith("failed: ")
    # A machine's other release would be used instead.
    for broken in {library, library.replace(".13", ".12")}:
        (fake.directory / broken).unlink(missing_ok=True)
        (fake.directory / broken).write_text("not a library")
    assert examine(fake)[name].startswith("failed: ")


def test_a_python_that_cannot_serve_is_no_failure(megaaot, tmp_path):
    env = {"MEGAAOT_PYTHON": sys.executable, "PYTHONPATH": tmp_path / "site"}
    write(tmp_path / "megaaot.py", "raise SystemExit('the current directory was used')")
    assert "has no package megaaot / set MEGAAOT_PYTHON" in examine(megaaot, env=env)["pytorch"]
    for source, cause in [("1 / 0", "ZeroDivisionError"), ("import os; os.abort()", "")]:
        write(tmp_path / "site/megaaot.py", source)
        finding = examine(megaaot, env=env)["pytorch"]
        assert finding.startswith("warning: ") and f"can't import megaaot.torch: {cause}" in finding


def test_the_toolkits_stub_is_not_a_driver(fake):
    (fake.directory / "libcuda.so.1").symlink_to(
        TOOLKIT / "targets/x86_64-linux/lib/stubs/libcuda.so"
    )
    assert "is the toolkit's stub, and not a driver / take its directory" in examine(fake)["driver"]


def test_a_library_that_crashes_costs_only_its_own_check(fake):
    source = "__attribute__((constructor)) static void start(void) { __builtin_trap(); }"
    words = [TOOLKIT / "bin/gcc", "-shared", "-xc", "-", "-o", fake.directory / "libnccl.so.2"]
    subprocess.run(words, input=source, text=True, check=True)
    checks = examine(fake)
    assert checks["nccl"].startswith("failed: checking it crashed")
    assert checks["driver"].startswith("ok: ")


def test_a_damaged_database_is_reported_and_not_set_aside(fake, tmp_path):
    fake("build", small(tmp_path))
    data = fake.cache / "data.mdb"
    data.write_bytes(data.read_bytes()[:9000])
    names = sorted(os.listdir(fake.cache))
    assert examine(fake)["local_cache"].endswith("/ run `megaaot cache verify --repair`")
    assert (data.stat().st_size, sorted(os.listdir(fake.cache))) == (9000, names)


def test_a_library_that_never_opens_is_given_up_on(fake):
    os.mkfifo(fake.directory / "libnccl.so.2")
    assert "does not answer within 2 s" in examine(fake, env={"MEGAAOT_TIMEOUT": 2})["nccl"]
