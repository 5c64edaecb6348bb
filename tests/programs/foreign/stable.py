import triton
import triton.language as tl


@triton.jit
def shifted(row):
    return row - tl.max(row)
