"""Kernels from the newest toolkit, from the newest PyTorch's, and from the newest Triton's ptxas
give the same results pruned as whole. The rule `newest_modules` compiles and prunes them."""

import ctypes
from pathlib import Path

import cuda_driver as cuda
import numpy as np
import pytest

FOLDER = Path("tests/gpu/newest").absolute()
START = np.arange(128, dtype=np.float32)
EXPECTED = {
    "weighed": START * np.tile([0.5, 1.5, 2.5, 3.5], 32) + np.tile([1, 2, 3, 4], 32),
    "reversed": START[::-1] + 128,
    "sines": np.sin(START.astype(np.float64) * 2**20),
}


@pytest.fixture(scope="module")
def context():
    if cuda.target() != "sm_90":
        pytest.skip("the modules are for sm_90a")
    handle = ctypes.c_void_p()
    cuda.call("cuDevicePrimaryCtxRetain", ctypes.byref(handle), 0)
    cuda.call("cuCtxSetCurrent", handle)


def result_of(image, kernel):
    module, function, address = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()
    values, size = START.copy(), ctypes.c_size_t(START.nbytes)
    host = ctypes.c_void_p(values.ctypes.data)
    cuda.call("cuModuleLoadData", ctypes.byref(module), image)
    cuda.call("cuModuleGetFunction", ctypes.byref(function), module, kernel.encode())
    cuda.call("cuMemAlloc_v2", ctypes.byref(address), size)
    cuda.call("cuMemcpyHtoD_v2", address, host, size)
    arguments = (ctypes.c_void_p * 1)(ctypes.addressof(address))
    cuda.call("cuLaunchKernel", function, 1, 1, 1, len(START), 1, 1, 0, None, arguments, None)
    cuda.call("cuMemcpyDtoH_v2", host, address, size)
    cuda.call("cuMemFree_v2", address)
    cuda.call("cuModuleUnload", module)
    return values


@pytest.mark.parametrize("kernel", EXPECTED)
@pytest.mark.parametrize("compiler", ["toolkit", "pytorch", "triton"])
def test_a_pruned_kernel_gives_what_the_whole_modules_does(context, compiler, kernel):
    whole, pruned = (
        (FOLDER / f"{compiler}.{name}.cubin").read_bytes() for name in ("whole", kernel)
    )
    assert b"never_kept" in whole and b".text.never_kept" not in pruned
    expected = result_of(whole, kernel)
    np.testing.assert_allclose(expected, EXPECTED[kernel], atol=1e-5)
    np.testing.assert_array_equal(result_of(pruned, kernel), expected)
