"""A block's copies, with the kernel's source on the CPU. The cases also run on a GPU."""

import ctypes
import importlib
import os
import sys
import types

import pytest
import torch

pytest.register_assert_rewrite("copy_cases")
from copy_cases import *  # noqa: E402, F403

DRIVER = os.path.abspath("tests/python/copy_driver.so")
STREAM, CONTEXT = 0x7F00_0000_1230, 0x7F00_0000_4560


def variable(name, kind=ctypes.c_int):
    return kind.in_dll(ctypes.CDLL(DRIVER), name)


@pytest.fixture
def place(monkeypatch):
    monkeypatch.syspath_prepend("python")
    adapter = importlib.import_module("megaaot.torch")
    monkeypatch.setattr(adapter._block.copy_kernel, "_DRIVER", DRIVER)
    adapter._block.copy_kernel.load.cache_clear()
    for name, value in dict(version=13000, generation=9, load_result=0, launch_result=0).items():
        variable(name).value = value
    variable("current", ctypes.c_void_p).value = CONTEXT
    return types.SimpleNamespace(
        inner=adapter._block,
        types=adapter._tensors._TYPE_NAMES,
        device=torch.device("cpu"),
        stream=lambda: STREAM,
    )


def copy_once(place):
    fixed = place.inner.copies.Fixed(torch.arange(5))
    [copy] = place.inner.copies.Copier(place.device).take([fixed], STREAM)
    assert copy.tolist() == [*range(5)]


@pytest.mark.parametrize(("generation", "overlaps"), [(8, False), (9, True), (12, True)])
def test_a_launch_overlaps_only_where_the_kernel_waits(place, generation, overlaps):
    variable("generation").value, variable("overlaps").value = generation, -1
    copy_once(place)
    assert variable("overlaps").value == overlaps
    assert variable("last_stream", ctypes.c_void_p).value == STREAM


@pytest.mark.parametrize("other", [None, CONTEXT + 16])
def test_a_launch_is_in_the_blocks_context_and_leaves_the_threads_own(place, other):
    current, used = (variable(name, ctypes.c_void_p) for name in ("current", "last_context"))
    place.inner.copy_kernel.load(place.device)
    current.value = used.value = other
    copy_once(place)
    assert (used.value, current.value) == (CONTEXT, other)


def test_only_a_copy_that_gives_way_streams_its_stores(place):
    words, Fixed = {1: False, 2: True, 4: False, 8: True}, place.inner.copies.Fixed
    fixed = [Fixed(torch.ones(4 * count), gives_way) for count, gives_way in words.items()]
    variable("streamed").value = 0
    place.inner.copies.Copier(place.device).take(fixed, STREAM)
    assert variable("streamed").value == 2 + 8


def test_a_tensor_of_another_device_is_unlike(place):
    fixed, tensor = place.inner.copies.Fixed(torch.ones(4, device="meta")), torch.ones(4)
    assert fixed.find_bytes(tensor) is None
    assert place.inner.copies.Fixed(torch.ones(4)).find_bytes(tensor) == tensor.data_ptr()


def test_an_older_driver_is_not_shown_the_kernel(place):
    variable("version").value = 12090
    assert place.inner.copy_kernel.load(place.device) is None


def test_a_checkout_has_no_kernel(place, monkeypatch, tmp_path):
    monkeypatch.setattr(place.inner.copy_kernel, "_FILE", tmp_path / "absent")
    assert place.inner.copy_kernel.load(place.device) is None


def test_a_kernel_that_does_not_load_costs_a_warning(place):
    variable("load_result").value = variable("launch_result").value = 200
    with pytest.warns(UserWarning, match="cuModuleLoad gave CUDA_ERROR_FAKE.*slower copies"):
        copy_once(place)


def test_a_launch_that_fails_is_an_error(place):
    variable("launch_result").value = 700
    with pytest.raises(sys.modules["megaaot"].MachineError, match="cuLaunchKernelEx gave CUDA_"):
        copy_once(place)
