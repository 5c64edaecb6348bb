"""Tests of a block's copies that run both on a GPU and on the CPU.

Each needs the fixture `place`, with the package `_block`, a device and its current stream.
"""

import sys
import types

import pytest
import torch

BLOCK = 16384
SIZES = [1, 15, 16, 17, 4095, 4096, 4112, BLOCK - 1, BLOCK, BLOCK + 1, BLOCK + 16, 5 * BLOCK + 7]


@pytest.fixture(params=["kernel", "pytorch"])
def copying(place, request, monkeypatch):
    """`check` copies values in and out again, and returns how many the kernel took in."""
    kernel, taken = place.inner.copy_kernel.load(place.device), []
    assert kernel is not None

    def counting(copies, stream):
        taken.extend(copies)
        kernel(copies, stream)

    has_kernel = request.param == "kernel"
    monkeypatch.setattr(place.inner.copy_kernel, "load", lambda _: counting if has_kernel else None)
    copier = place.inner.copies.Copier(place.device)

    def check(values, views=None):
        views = views or [torch.empty_like(one) for one in values]
        expected = [torch.empty_like(to).copy_(one) for to, one in zip(views, values, strict=True)]
        fixed = [place.inner.copies.Fixed(view, at % 3 == 1) for at, view in enumerate(views)]
        copier.put(zip(fixed, values, strict=True), place.stream())
        count = len(taken)
        copies = copier.take(fixed, place.stream())
        for view, copy, right in zip(views, copies, expected, strict=True):
            assert (copy.stride(), copy.dtype) == (view.stride(), view.dtype)
            assert not copy.numel() or copy.data_ptr() != view.data_ptr()
            assert view.tolist() == copy.tolist() == right.tolist()
        return count

    def noise(*shape, dtype=torch.uint8):
        return torch.randint(1, 100, shape).to(dtype).to(place.device)

    return types.SimpleNamespace(check=check, noise=noise, has_kernel=has_kernel)


@pytest.mark.parametrize("count", [1, 2, 12, 31, 32, 33, 70])
def test_every_byte_is_copied_and_none_beside_it(copying, count):
    values = [copying.noise(SIZES[(count + index) % len(SIZES)]) for index in range(count)]
    rooms = [value.new_zeros(len(value) + 2 * BLOCK) for value in values]
    assert (
        copying.check(values, [room[BLOCK:-BLOCK] for room in rooms]) == count * copying.has_kernel
    )
    assert not any(room[:BLOCK].any() or room[-BLOCK:].any() for room in rooms)


def test_every_type_is_copied_in_one_call(copying, place):
    values = [copying.noise(3, 11, dtype=dtype) for dtype in [*place.types, *place.types]]
    assert copying.check(values) == len(values) * copying.has_kernel


def test_a_tensor_in_another_order_keeps_it(copying):
    values = [copying.noise(5, 7, 3).permute(2, 0, 1), copying.noise(), copying.noise(4, 0)]
    assert copying.check(values) == 2 * copying.has_kernel


class Doubled(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is torch.Tensor.copy_:
            return args[0].copy_(args[1].as_subclass(torch.Tensor) * 2)
        return super().__torch_function__(func, types, args, kwargs)


UNLIKE = {
    "transposed": lambda x: x.T,
    "expanded": lambda x: x[:1].expand(8, 8),
    "fewer rows": lambda x: x[:1],
    "with gaps": lambda x: x.repeat(1, 2)[:, :8],
    "unaligned": lambda x: x.repeat(2, 1).flatten()[1:65].view(8, 8),
    "of another type": lambda x: x.real.double(),
    "conjugate": torch.conj,
    "negative": torch._neg_view,
    "a subclass": lambda x: x.as_subclass(Doubled),
    "without memory": lambda x: torch._efficientzerotensor(8, 8, dtype=x.dtype, device=x.device),
}


@pytest.mark.parametrize("kind", UNLIKE)
def test_what_is_more_than_moving_bytes_is_left_to_pytorch(copying, kind):
    plain = copying.noise(8, 8, dtype=torch.complex64) * (1 + 2j)
    views = [torch.full_like(plain, 7), torch.full_like(plain, 7)]
    assert copying.check([UNLIKE[kind](plain), plain], views) == copying.has_kernel


def test_a_part_of_autograds_zeros_is_not_read_at_its_address(copying):
    values = []
    first, second = (copying.noise(8, dtype=torch.float32).requires_grad_() for _ in range(2))
    second.register_hook(values.append)
    torch.cat([first, second]).sgn().sum().backward()
    assert values[0].data_ptr() == first.nbytes
    assert copying.check(values, [torch.ones_like(first)]) == 0


@pytest.mark.parametrize("part", [slice(8), slice(8, None), slice(1, 9), slice(None, None, 2)])
def test_a_tensor_whose_memory_was_freed_is_refused(copying, place, part):
    value = copying.noise(16, dtype=torch.float32)[part]
    fixed = place.inner.copies.Fixed(value.new_ones(8))
    value.untyped_storage().resize_(0)
    with pytest.raises(sys.modules["megaaot"].UsageError, match=r"f32\[8\].*memory was freed"):
        place.inner.copies.Copier(place.device).put([(fixed, value)], place.stream())
    assert fixed.view.tolist() == [1] * 8


def test_an_unaligned_place_is_left_to_pytorch(copying):
    values = [copying.noise(40, dtype=torch.float32) for _ in range(2)]
    assert copying.check(values, [one.new_zeros(41)[1:] for one in values]) == 0
