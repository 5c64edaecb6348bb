"""The tree that `./dev package` makes."""

import json
import re
import zipfile
from pathlib import Path

import pytest

BINARIES = [
    "bin/megaaot",
    "lib/libmegaaot.so.1",
    "lib/libmegaaot_aot.so.1",
    "libexec/megaaot_dicts.so",
]
GLIBC = {"libc.so.6", "libm.so.6", "libdl.so.2", "libpthread.so.0", "ld-linux-x86-64.so.2"}
MANIFEST = "regression/regression.yaml"


def needed(outside, program):
    return set(outside(outside.prefix / "bin/patchelf", "--print-needed", program).stdout.split())


@pytest.mark.parametrize("name", BINARIES)
def test_a_binary_needs_only_what_the_wheels_tag_says(outside, tree, wheel, name):
    assert wheel.name.endswith("-py3-none-manylinux_2_28_x86_64.whl")
    assert needed(outside, tree / name) <= GLIBC
    assert (
        max(map(int, re.findall(rb"GLIBC_2\.(\d+)", (tree / name).read_bytes())), default=0) <= 28
    )
    assert not outside(outside.prefix / "bin/patchelf", "--print-rpath", tree / name).stdout.strip()


@pytest.mark.parametrize(
    "library", ["icu", "libsodium", "libyaml", "lmdb", "lz4", "xxhash", "zstd"]
)
def test_each_package_has_the_notice_of_a_library_that_is_linked_in(tree, wheel, library):
    notice = (tree / f"share/licenses/megaaot/{library}.txt").read_bytes()
    assert b"Copyright" in notice
    assert (tree / f"share/megaaot/bazel/licenses/{library}.txt").read_bytes() == notice
    with zipfile.ZipFile(wheel) as archive:
        assert archive.read(f"megaaot/licenses/{library}.txt") == notice


def test_no_file_knows_where_it_was_made(outside, tree):
    for file in filter(Path.is_file, tree.rglob("*")):
        for place in (outside.prefix, f"{outside.top}/", "first place"):
            assert str(place).encode() not in file.read_bytes(), file


def test_it_builds_with_a_conda_prefix(outside, tree):
    nvrtc = outside.nvrtc_of(tree / "bin/megaaot", MANIFEST, CONDA_PREFIX=outside.prefix)
    assert nvrtc.is_relative_to(outside.prefix)


def test_it_builds_with_the_machines_toolkit(outside, tree):
    toolkit = Path("/usr/local/cuda").resolve()
    if not list(toolkit.glob("lib64/libnvrtc.so.1[23]")):
        pytest.skip("there is no toolkit in /usr/local/cuda")
    assert outside.nvrtc_of(tree / "bin/megaaot", MANIFEST).is_relative_to(toolkit)


@pytest.mark.parametrize("name", ["megaaot", "megaaot_aot"])
def test_a_program_links_through_pkg_config(outside, tree, version, name):
    outside.need("cc", "pkg-config")
    outside.env["PKG_CONFIG_PATH"] = tree / "lib/pkgconfig"
    assert outside("pkg-config", "--modversion", name).stdout == f"{version}\n"
    outside("cc", "main.c", *outside("pkg-config", "--cflags", "--libs", name).stdout.split())
    assert needed(outside, "a.out") - GLIBC == {f"lib{name}.so.1"}
    outside(tree / "bin/megaaot", "build", MANIFEST, CUDA_HOME=outside.prefix)
    outside.env["LD_LIBRARY_PATH"] = tree / "lib"
    assert outside("./a.out", "regression.lock").stdout == f"{version}\n"
    assert "absent.lock" in outside("./a.out", "absent.lock", code=2).stdout


def test_programs_link_through_cmake(outside, tree, version):
    outside.need("cc", "cmake", "make")
    configure = ("cmake", "-S.", "-Bout", f"-DCMAKE_PREFIX_PATH={tree}")
    assert f"version: {version}" in outside(*configure, "-DWANTED=999", code=1).stderr
    outside(*configure, f"-DWANTED={version}")
    outside("cmake", "--build", "out", CUDA_HOME=outside.prefix)
    libraries = {"megaaot": {"libmegaaot.so.1"}, "static": set(), "aot": {"libmegaaot_aot.so.1"}}
    for target, expected in libraries.items():
        assert needed(outside, f"out/with_{target}") - GLIBC == expected
        assert outside(f"out/with_{target}", "out/regression.lock").stdout == f"{version}\n"


def test_completion_is_where_each_shell_looks(outside, tree):
    for shell, path in {
        "bash": "bash-completion/completions/megaaot",
        "zsh": "zsh/site-functions/_megaaot",
        "fish": "fish/vendor_completions.d/megaaot.fish",
    }.items():
        script = outside(tree / "bin/megaaot", "completion", shell).stdout
        assert (tree / "share" / path).read_text() == script


def test_the_slurm_example_builds_in_parts(outside, tree):
    outside.env |= {"CUDA_HOME": outside.prefix, "MEGAAOT_SHARED": "shared"}
    outside.env["PATH"] += f":{tree}/bin"
    job = ("deploy/slurm-build.sh", MANIFEST, "--json")
    for task in range(2):
        array = {"SLURM_ARRAY_TASK_ID": task, "SLURM_ARRAY_TASK_COUNT": 2}
        part = json.loads(outside(*job, **array, MEGAAOT_CACHE=f"node{task}").stdout)
        assert [bundle["status"] for bundle in part["bundles"]] == ["built"]
    whole = json.loads(outside(*job).stdout)
    assert [bundle["status"] for bundle in whole["bundles"]] == ["cached"] * 2
