"""Which NVRTC is chosen. Each is an empty file, so the error from opening it gives its path."""

import shutil

import pytest

PACKAGES = "lib/python3.12/site-packages/nvidia"
HEADERS = ("cuda_bf16.h", "crt/mma.h", "cccl/cuda/std/type_traits")
VARIABLES = ("MEGAAOT_TOOLKIT", "CUDA_HOME", "CUDA_PATH", "VIRTUAL_ENV", "CONDA_PREFIX")


def touch(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    return path


def toolkit(root, library="lib/libnvrtc.so.13", headers=HEADERS):
    for header in headers:
        touch((root / library).parent.parent / "include" / header)
    return touch(root / library)


@pytest.fixture
def error(megaaot, regression):
    def build(**env):
        return megaaot("build", regression, env=dict.fromkeys(VARIABLES) | env, code=5).stderr

    return build


def install(megaaot, path):
    megaaot.program = shutil.copy(megaaot.program, touch(path))


@pytest.mark.parametrize(
    "library",
    [
        "targets/x86_64-linux/lib/libnvrtc.so.12",
        "lib64/libnvrtc.so.13",
        f"{PACKAGES}/cu13/lib/libnvrtc.so.13",
        f"{PACKAGES}/cuda_nvrtc/lib/libnvrtc.so.12",
        "lib/python3/dist-packages/nvidia/cu13/lib/libnvrtc.so.13",
        "nvidia/cuda_nvrtc/lib/libnvrtc.so.12",
        "cu13/lib/libnvrtc.so.13",
    ],
)
def test_each_layout_is_known(error, tmp_path, library):
    root = tmp_path / "odd [name] *"
    assert f"{toolkit(root, library)}:" in error(MEGAAOT_TOOLKIT=root)


def test_the_order_of_places(megaaot, error, tmp_path):
    order = [VARIABLES[0], "own", *VARIABLES[1:]]
    libraries = [toolkit(tmp_path / place) for place in order]
    install(megaaot, tmp_path / "own/bin/megaaot")
    env = {name: tmp_path / name for name in VARIABLES}
    for place, library in zip(order, libraries, strict=True):
        assert f"{library}:" in error(**env)
        library.unlink()
        if place == "MEGAAOT_TOOLKIT":
            assert "MEGAAOT_TOOLKIT is" in error(**env)
            del env[place]


def test_the_command_in_the_package_finds_its_neighbours(megaaot, error, tmp_path):
    install(megaaot, tmp_path / "packages/megaaot/bin/megaaot")
    assert f"{toolkit(tmp_path / 'packages/nvidia/cu13')}:" in error()


def test_a_part_beside_the_command_gives_way_to_a_named_toolkit(megaaot, error, tmp_path):
    install(megaaot, tmp_path / "own/bin/megaaot")
    toolkit(tmp_path / "own", headers=[])
    assert f"{toolkit(tmp_path / 'named', headers=[])}:" in error(CUDA_HOME=tmp_path / "named")


def test_13_is_preferred_to_12(error, tmp_path):
    toolkit(tmp_path, "lib64/libnvrtc.so.12")
    assert f"{toolkit(tmp_path)}:" in error(CUDA_HOME=tmp_path)


@pytest.mark.parametrize("lacking", HEADERS)
def test_a_part_does_not_hide_a_whole_unless_it_is_named(error, tmp_path, lacking):
    part = toolkit(tmp_path / "part", headers=set(HEADERS) - {lacking})
    whole = toolkit(tmp_path / "whole")
    env = {"VIRTUAL_ENV": tmp_path / "part", "CONDA_PREFIX": tmp_path / "whole"}
    assert f"{whole}:" in error(**env)
    assert f"{part}:" in error(**env, CUDA_HOME=tmp_path / "part")
