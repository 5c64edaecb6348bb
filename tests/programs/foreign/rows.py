"""Triton functions, as a PyTorch project would have them."""

import triton
import triton.language as tl
from stable import shifted


@triton.autotune([triton.Config({"BLOCK": size}) for size in (256, 512)], key=["columns"])
@triton.jit
def softmax(x, y, columns, BLOCK: tl.constexpr):
    at = tl.program_id(0) * columns + tl.arange(0, BLOCK)
    inside = tl.arange(0, BLOCK) < columns
    powers = tl.exp(shifted(tl.load(x + at, mask=inside, other=-float("inf"))))
    tl.store(y + at, powers / tl.sum(powers), mask=inside)


@triton.jit
def square(x, y, scale, SIZE: tl.constexpr, TYPE: tl.constexpr = tl.bfloat16):
    at = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    tile = tl.load(x + at).to(TYPE)
    tl.store(y + at, scale * tl.dot(tile, tile))
