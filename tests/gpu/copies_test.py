"""A block's copies on a GPU: the cases of tests/python, and what only CUDA can show."""

import sys
import threading
import types
from pathlib import Path

import cuda_driver
import pytest
import torch

sys.path.insert(0, str(Path("tests/python").absolute()))
pytest.register_assert_rewrite("copy_cases")
from copy_cases import *  # noqa: E402, F403


@pytest.fixture
def place(adapter):
    if cuda_driver.version() < 13000:
        pytest.skip("the kernel needs driver 580")
    return types.SimpleNamespace(
        inner=adapter.torch._block,
        types=adapter.torch._tensors._TYPE_NAMES,
        device=torch.zeros(1, device="cuda").device,
        stream=lambda: torch.cuda.current_stream().cuda_stream,
    )


@pytest.mark.parametrize("is_default", [True, False])
@pytest.mark.parametrize("count", [1 << 10, 1 << 20, 1 << 24])
def test_a_copy_keeps_its_place_among_kernels_graphs_and_copies(place, is_default, count):
    """The host is held ahead, or no two launches would be in flight at once."""
    copier, rounds = place.inner.copies.Copier(place.device), 100
    x = torch.zeros(count, dtype=torch.int32, device=place.device)
    first, second = (place.inner.copies.Fixed(torch.zeros_like(x)) for _ in range(2))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        torch.add(first.view.flip(0), 1, out=second.view)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.default_stream() if is_default else torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        for _ in range(rounds):
            copier.put([(first, x.flip(0) + 1)], place.stream())
            graph.replay()
            copier.put([(first, *copier.take([second], place.stream()))], place.stream())
            [x] = copier.take([first], place.stream())
            first.view.fill_(-1)
        assert x.eq(2 * rounds).all()


def test_a_copy_keeps_its_place_among_transfers_and_other_streams(place):
    """FSDP2 gathers a block's weights on one stream, and reduces its gradients on another."""
    copier, main = place.inner.copies.Copier(place.device), torch.cuda.current_stream()
    side, x = torch.cuda.Stream(), torch.zeros(1 << 22, dtype=torch.int32, device=place.device)
    fixed, host = place.inner.copies.Fixed(torch.zeros_like(x)), x.cpu().pin_memory()
    for _ in range(50):
        side.wait_stream(main)
        with torch.cuda.stream(side):
            torch.cuda._sleep(2_000_000)
            host.copy_(x.add_(1), non_blocking=True)
            x.add_(1)
        fixed.view.fill_(-1)
        main.wait_stream(side)
        copier.put([(fixed, x)], place.stream())
        x.copy_(host, non_blocking=True)
        y = fixed.view.clone()
        copier.put([(fixed, x)], place.stream())
        x = y + copier.take([fixed], place.stream())[0] - x
        x.copy_(*copier.take([place.inner.copies.Fixed(x)], place.stream()))
    assert x.eq(100).all()


def test_a_tensor_on_the_host_is_left_to_pytorch(copying):
    value = copying.noise(64)
    assert copying.check([value.cpu()], [torch.zeros_like(value)]) == 0


def test_a_thread_with_no_context_can_copy(place):
    copier, source = place.inner.copies.Copier(place.device), torch.arange(99, device=place.device)
    fixed = place.inner.copies.Fixed(torch.zeros_like(source))
    thread = threading.Thread(target=copier.put, args=([(fixed, source)], 0))
    thread.start()
    thread.join()
    assert fixed.view.equal(source)


def test_a_tensor_of_over_4_gib_is_copied(place):
    source = torch.arange(2**29 + 3, device=place.device)
    fixed = [*map(place.inner.copies.Fixed, [source, source[:7]])]
    large, small = place.inner.copies.Copier(place.device).take(fixed, place.stream())
    assert large.equal(source) and small.equal(source[:7])
