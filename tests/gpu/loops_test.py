"""Training loops on a GPU: the cases of tests/python, and what only CUDA can show."""

import ctypes
import functools
import gc
import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path("tests/python").absolute()))
pytest.register_assert_rewrite("loop_cases")
from loop_cases import *  # noqa: E402, F403
from loop_cases import agree  # noqa: E402

SCRATCH = 0x4080_0000_0000


def is_mapped(address):
    driver, handle = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint64()
    if driver.cuMemRetainAllocationHandle(ctypes.byref(handle), ctypes.c_void_p(address)):
        return False
    return driver.cuMemRelease(handle) == 0


def test_memory_is_given_back(adapter):
    scratch = SCRATCH + 5 * 2**40

    def script(loop):
        accumulate, update = loop.wrap(loop.backward), loop.wrap(loop.update)
        for x in loop.batches[:2]:
            for call in (functools.partial(accumulate, x.t().contiguous().t()), update):
                loop.note(call())
                for step in loop.steps[:1]:
                    assert is_mapped(scratch)
                    step.release_scratch()
                    assert not is_mapped(scratch)
        accumulate(x)
        for step in loop.steps:
            step.close()
        loop.note(loop.whole(x))

    loop = agree(adapter, script, slot=5)
    steps, state = loop.steps, loop.model[0].weight.data_ptr()
    assert (is_mapped(state), is_mapped(scratch)) == (True, False)
    del loop
    gc.collect()
    assert not is_mapped(state)
    with pytest.raises(adapter.UsageError, match="has been closed"):
        steps[1]()
