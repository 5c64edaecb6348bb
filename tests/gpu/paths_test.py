"""Reads, coins, uploads and rare shapes on a GPU: the cases of tests/python, and what only CUDA
can show."""

import sys
import threading
from pathlib import Path

import pytest
import torch
from torch.utils.checkpoint import checkpoint

sys.path.insert(0, str(Path("tests/python").absolute()))
pytest.register_assert_rewrite("path_cases")
from path_cases import *  # noqa: E402, F403
from path_cases import PADDING, batch, is_refused, mask, steps, trains_as_plain  # noqa: E402


class Halving(torch.autograd.Function):
    """Reads and uploads on autograd's own thread."""

    @staticmethod
    def forward(context, x, kept):
        context.kept = kept
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient * torch.tensor([1 if context.kept.all() else 0.5], device="cuda"), None


def by_padding(job):
    return [job(batch(index), mask(one)) for index, one in enumerate(PADDING)]


def test_a_backward_pass_can_read_and_upload(adapter):
    def forward(job, x, kept):
        return Halving.apply(job.spare(x), kept).square().mean()

    assert len(set(trains_as_plain(adapter, forward, by_padding))) == 2


@pytest.mark.parametrize(
    "is_whole",
    [
        lambda kept: kept.all().cpu(),
        lambda kept: kept.sum().tolist() == 6,
        lambda kept: torch.equal(kept, torch.ones_like(kept)),
        lambda kept: 0 not in kept,
    ],
)
def test_each_way_to_read_is_an_assumption(adapter, is_whole):
    def forward(job, x, kept):
        return job.model(x).square().mean() * (1 if is_whole(kept) else 2)

    assert len(set(trains_as_plain(adapter, forward, by_padding))) == 2


def test_numbers_and_indices_that_pytorch_uploads_are_served(adapter):
    def forward(job, x):
        x = x[torch.randperm(6)]
        x[torch.arange(2, device="cuda"), 1] = 0.25
        x[0] = torch.arange(8)
        return (job.model(x) - x.new_tensor(0.5)).square().mean()

    assert len(set(trains_as_plain(adapter, forward, steps(4), hit_seed=1))) == 1


def test_a_count_that_a_kernel_asserts_is_never_given_a_batch_with_another(adapter):
    def forward(job, x, counts):
        return job.model(x.repeat_interleave(counts, 0)).square().mean()

    counts = torch.arange(1, 7, device="cuda")
    trains_as_plain(
        adapter, forward, lambda job: [job(batch(0), counts), job(batch(1), counts + 1)]
    )


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_tosses_its_coin_again(adapter, reentrant):
    def forward(job, x):
        def layer(h):
            return h + job.spare(h) if torch.rand([]) < 0.6 else h.sin()

        factor = 2 if torch.rand([]) < 0 else 1
        return checkpoint(layer, job.model(x), use_reentrant=reentrant).square().mean() * factor

    assert len(set(trains_as_plain(adapter, forward, steps(8), hit_seed=3))) == 2


def test_a_coin_that_inductor_tosses_is_refused(adapter):
    toss = torch.compile(lambda: torch.rand([]) < 0.5)

    def forward(job, x):
        return job.model(job.spare(x) if toss() else x).square().mean()

    is_refused(adapter, forward, "draws from PyTorch's CPU generator")


def test_draws_on_the_gpu_that_are_all_rewound_are_right_or_refused(adapter):
    def forward(job, x):
        with torch.random.fork_rng():
            return job.model(x).square().mean()

    def script(job):
        return [(job(batch(index)), torch.rand(2, device="cuda")) for index in range(3)]

    try:
        trains_as_plain(adapter, forward, script, hit_seed=1)
    except adapter.UsageError as error:
        print(error)


def test_a_list_from_the_batch_is_refused(adapter):
    def forward(job, x):
        return job.model(x).square().mean() * (x[:, 0] * 9).long().tolist()[0]

    is_refused(adapter, forward, "never settles")


def test_a_shape_that_depends_on_data_is_refused(adapter):
    def forward(job, x):
        return job.model(x)[x > 0].square().mean()

    is_refused(adapter, forward, r"paths_test.py:\d+: `return job.* a shape that depends on data")


def test_another_threads_uploads_are_not_the_steps(adapter):
    stop, staging, sums = threading.Event(), torch.ones(4).pin_memory(), []

    def prefetch():
        with torch.cuda.stream(torch.cuda.Stream()):
            target = torch.empty(4, device="cuda")
            while not stop.wait(0.001):
                sums.append(target.copy_(staging, non_blocking=True))

    thread = threading.Thread(target=prefetch)
    thread.start()
    try:
        trains_as_plain(adapter, lambda job, x: job.model(x).square().mean(), steps(2))
    finally:
        stop.set()
        thread.join()
    assert sums
