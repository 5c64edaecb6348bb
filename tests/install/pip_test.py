"""pip install, from the wheel and from git. NVIDIA's packages come from the package index."""

import json
import shutil

import pytest

# Prints where the library is, and lastly which CUPTI it opens.
PROBE = """
import megaaot
from megaaot._native.library import library, library_path
print(library_path())
try:
    library().megaaot_watch_modules()
except megaaot.MachineError as error:
    print(error)
print(*{line.split(None, 5)[5].strip() for line in open("/proc/self/maps") if "libcupti" in line})
"""


def package_in(venv):
    (package,) = venv.glob("lib/*/site-packages/megaaot")
    return package


@pytest.mark.parametrize("release", ["12.8.1", "13.0.2"])
def test_the_wheel_builds_with_nvidias_packages(outside, wheel, release):
    major = release.split(".")[0]
    venv = outside.install(f"{wheel}[cuda{major}]", f"cuda-toolkit=={release}")
    command, package = venv / "bin/megaaot", package_in(venv)
    for copy in (command, package / "bin/megaaot"):
        assert outside.nvrtc_of(copy, "regression/regression.yaml").is_relative_to(venv)
    (bundle, _) = json.loads(outside(command, "inspect", "regression.lock", "--json").stdout)[
        "bundles"
    ]
    assert bundle["oldest_driver"] == 1000 * int(major)

    # The kernel library, then CUB and cooperative groups, then ptxas.
    assert (
        "warning" not in outside(command, "build", "gpt2/gpt2.yaml", "--arch=sm_80,sm_90a").stderr
    )
    outside(command, "build", "foreign/borrowed.yaml")
    outside(command, "build", "foreign/scale.yaml", PATH="/nowhere")

    # Without its cache the dynamic linker doesn't know the machine's own CUPTI.
    python = ("/lib64/ld-linux-x86-64.so.2", "--inhibit-cache", outside.prefix / "bin/python")
    probe = outside(*python, "-c", PROBE, PYTHONPATH=package.parent).stdout.splitlines()
    assert probe[0] == f"{package}/lib/libmegaaot_aot.so.1"
    assert probe[-1].startswith(f"{package.parent}/nvidia/")
    doctor = (*python[:2], package / "bin/megaaot", "doctor")
    assert probe[-1] in outside(*doctor, MEGAAOT_TOOLKIT=venv).stdout

    # As when PyTorch has brought NVRTC.
    shutil.rmtree(next(venv.rglob("cuda/std")))
    assert "without all of CUDA's headers" in outside(*doctor, MEGAAOT_TOOLKIT=venv).stdout
    error = outside(command, "build", "foreign/borrowed.yaml", MEGAAOT_TOOLKIT=venv, code=1).stderr
    assert f"install megaaot's wheel with [cuda{major}]" in error


def test_the_wheel_works_beside_the_newest_pytorch(outside, wheel):
    venv = outside.install(wheel)
    (newest,) = outside.top.glob(".env.torch/lib/*/site-packages")
    for package in newest.iterdir():
        (package_in(venv).parent / package.name).symlink_to(package)
    script = "import megaaot.torch, torch; print(torch.__version__)"
    release = outside(venv / "bin/python", "-c", script).stdout.strip()
    report = outside(venv / "bin/megaaot", "doctor", "--json", PATH=venv / "bin").stdout
    (check,) = [one for one in json.loads(report)["checks"] if one["name"] == "pytorch"]
    assert check["detail"].startswith(release) and "/libcupti.so" in check["detail"]


def test_a_program_links_against_the_wheel(outside, wheel, version):
    outside.need("cc", "pkg-config")
    venv = outside.install(wheel)
    lib = package_in(venv) / "lib"
    flags = outside(
        "pkg-config", "--cflags", "--libs", "megaaot", PKG_CONFIG_PATH=lib / "pkgconfig"
    )
    outside("cc", "main.c", *flags.stdout.split())
    outside(venv / "bin/megaaot", "build", "regression/regression.yaml", CUDA_HOME=outside.prefix)
    assert outside("./a.out", "regression.lock", LD_LIBRARY_PATH=lib).stdout == f"{version}\n"
    assert (venv / "share/bash-completion/completions/megaaot").is_file()
    helpers = {file.name for file in (package_in(venv) / "libexec").iterdir()}
    assert helpers == {"megaaot_copy.fatbin", "megaaot_dicts.so"}


@pytest.fixture
def repository(outside):
    """The checkout as it stands, committed in a new repository."""
    outside.need("git")
    if not (outside.top / ".git").exists():
        pytest.skip("this is not a git checkout")
    path = outside.directory / "repository"
    listing = outside("git", "ls-files", "-zco", "--exclude-standard", cwd=outside.top).stdout
    for name in listing.split("\0"):
        if (outside.top / name).is_file():
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(outside.top / name, path / name)
    author = (
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@localhost",
        "-c",
        "commit.gpgsign=false",
    )
    for words in (("init",), ("add", "."), (*author, "commit", "-m", "All")):
        outside("git", *words, cwd=path)
    return path


@pytest.mark.usefixtures("tree")
def test_pip_installs_from_git(outside, repository, version):
    venv = outside.install(f"git+file://{repository}", MEGAAOT_BUILD_ENV=outside.prefix)
    outside(venv / "bin/megaaot", "build", "regression/regression.yaml", CUDA_HOME=outside.prefix)
    outside(venv / "bin/python", "-c", "import megaaot; megaaot.apply_env_defaults()")
    assert (package_in(venv).parent / f"megaaot-{version}.dist-info").is_dir()


def test_a_borrowed_toolchain_that_differs_is_refused_and_kept(outside, repository):
    refusal = outside(repository / "dev", "tree", "out", MEGAAOT_BUILD_ENV="regression", code=2)
    assert "lacks this version's tools" in refusal.stderr
    assert (outside.directory / "regression/regression.yaml").exists()


def test_a_micromamba_with_another_hash_is_not_run(outside, repository):
    if shutil.which("micromamba", path=outside.env["PATH"]):
        pytest.skip("micromamba is installed in /usr/bin")
    other = outside.directory / "other"
    other.write_text(f"#!/bin/sh\ntouch {outside.directory}/ran\n")
    refusal = outside(repository / "dev", "bazel", "version", MICROMAMBA_URL=other, code=1)
    assert "cannot get micromamba" in refusal.stderr
    assert not (outside.directory / "ran").exists()
    assert not (repository / ".micromamba").exists()
