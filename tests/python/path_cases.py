"""Steps that read from the GPU, draw or upload on the host, or meet many shapes.

They run on a GPU and on the simulated one. Each case needs the fixture `adapter`.
"""

import gc
import itertools
import random
import warnings
import weakref

import numpy
import pytest
import torch
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_names = itertools.count()


def on_host(tensor):
    if DEVICE == "cuda":
        return tensor.pin_memory()
    return pytest.importorskip("simulated_gpu").on_host(tensor)


class Job:
    """`forward(job, *batch)` gives the loss. A job can be made again, to run plainly or to hit."""

    def __init__(self, adapter, forward, way, name, seed=0, whole=None):
        gc.collect()
        for seed_with in (torch.manual_seed, random.seed, numpy.random.seed):
            seed_with(seed)
        layers = nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.25), nn.Linear(16, 8)
        self.model = nn.Sequential(*layers).to(DEVICE)
        self.spare = nn.Linear(8, 8).to(DEVICE)
        self.coin = numpy.random.default_rng(seed)
        self.own = torch.Generator().manual_seed(seed)
        self.spare.register_buffer("count", torch.zeros((), device=DEVICE))
        self.size = 0
        self.staging = on_host(torch.ones(8))
        weights = [*self.model.parameters(), *self.spare.parameters()]
        self.optimizer = torch.optim.SGD(weights, lr=0.0625)
        self.keys = []

        def function(*batch):
            if whole:
                return whole(self, *batch)
            self.optimizer.zero_grad()
            loss = forward(self, *batch)
            loss.backward()
            self.optimizer.step()
            return loss.detach()

        state = {"model": self.model, "spare": self.spare, "optimizer": self.optimizer}
        self.step = function
        if way != "plain":
            self.step = adapter.torch.step(function, name=name, state=state, on_miss=way)

    def __call__(self, *batch):
        loss = self.step(*batch)
        self.keys.append(getattr(self.step, "key", None))
        return loss

    def outcome(self):
        """All that a call may change, the generators included."""
        draws = [random.random(), numpy.random.random(), self.coin.random()]
        draws += [torch.rand(()).item(), torch.rand((), generator=self.own).item()]
        weights = [*self.model.state_dict().values(), *self.spare.state_dict().values()]
        return [one.clone() for one in weights], draws, torch.rand(2, device=DEVICE)


def batch(index, rows=6):
    values = torch.arange(rows * 8, dtype=torch.float32).view(rows, 8)
    return (values * 0.37 + index).sin().to(DEVICE)


def mask(is_padded):
    made = torch.ones(6, device=DEVICE, dtype=torch.int64)
    made[4:] = 0 if is_padded else 1
    return made


def trains_as_plain(adapter, forward, script, whole=None, hit_seed=0):
    """From a miss and from a hit. Returns the key of each of the hit's calls."""
    name = f"paths{next(_names)}"
    for way, seed in (("record", 0), ("error", hit_seed)):
        results = []
        for one in ("plain", way):
            job = Job(adapter, forward, one, name, seed, whole)
            results.append((script(job), job.outcome()))
        torch.testing.assert_close(results[1], results[0], rtol=1e-5, atol=1e-6, equal_nan=True)
        keys = job.keys
        job.step.close()
        del job
    assert None not in keys
    return keys


def steps(count):
    return lambda job: [job(batch(index)) for index in range(count)]


def is_refused(adapter, forward, cause, *arguments, whole=None):
    untouched = Job(adapter, forward, "plain", "", whole=whole).outcome()
    job = Job(adapter, forward, "record", f"paths{next(_names)}", whole=whole)
    with pytest.raises(adapter.UsageError, match=cause):
        job(batch(0), *arguments)
    torch.testing.assert_close(job.outcome(), untouched, rtol=0, atol=0)


def masked(job, x, kept):
    errors = (job.model(x) - x).square()
    return errors.mean() if kept.all() else (errors * kept[:, None]).sum() / 7


PADDING = [False, False, True, False, True, True, False]


def test_a_read_selects_among_recordings(adapter):
    def script(job):
        return [job(batch(index), mask(one)) for index, one in enumerate(PADDING)]

    keys = trains_as_plain(adapter, masked, script, hit_seed=1)
    assert [key != keys[0] for key in keys] == PADDING


def test_a_path_that_was_never_recorded_misses_by_name_and_changes_nothing(adapter):
    Job(adapter, masked, "record", "single")(batch(0), mask(False))
    untouched = Job(adapter, masked, "plain", "").outcome()
    job = Job(adapter, masked, "error", "single")
    with pytest.raises(adapter.MissError, match=r'masked \(wanted "False", found "True"'):
        job(batch(0), mask(True))
    torch.testing.assert_close(job.outcome(), untouched, rtol=0, atol=0)


def test_preparing_records_the_path_of_its_example(adapter):
    untouched = Job(adapter, masked, "plain", "").outcome()
    job = Job(adapter, masked, "record", "prepared")
    for is_padded in (False, True, False):
        job.step.prepare(batch(0), mask(is_padded))
    torch.testing.assert_close(job.outcome(), untouched, rtol=0, atol=0)
    job.step.close()
    job = Job(adapter, masked, "error", "prepared")
    job(batch(0), mask(True))
    job(batch(0), mask(False))
    assert len(set(job.keys)) == 2


def test_a_count_can_give_a_shape(adapter):
    def forward(job, x, kept):
        return job.model(x[: int(kept.sum())]).square().mean()

    trains_as_plain(adapter, forward, lambda job: [job(batch(0), mask(one)) for one in PADDING])


def test_verification_uses_only_batches_on_which_the_answers_hold(adapter):
    def forward(job, x, counts, kept):
        # With another sum the first is out of bounds, and with no row kept the second is 0 / 0.
        starts = torch.zeros(int(counts.sum()) + 1, dtype=torch.int64, device=DEVICE)
        rows = starts.index_fill(0, counts.cumsum(0), 1).cumsum(0)[:-1]
        errors = job.model(x[rows])[:6].square().mean(1)
        return (errors * kept).sum() / kept.sum() if kept.any() else errors.sum()

    counts = torch.arange(1, 7, device=DEVICE)
    trains_as_plain(adapter, forward, lambda job: [job(batch(0), counts, counts == 1)])


def test_a_write_that_changed_nothing_in_the_recording_is_put_back_too(adapter):
    def forward(job, x, kept):
        job.spare.count.data.add_((kept == 0).sum())
        return masked(job, x, kept)

    trains_as_plain(adapter, forward, lambda job: [job(batch(0), mask(one)) for one in PADDING])


def test_a_batch_of_nans_can_be_skipped(adapter):
    def whole(job, x):
        job.optimizer.zero_grad()
        loss = job.spare(x).square().mean()
        if loss.isfinite():
            loss.backward()
            job.optimizer.step()
        return loss.detach()

    trains_as_plain(
        adapter, None, lambda job: [job(batch(0) * one) for one in (1, torch.nan, 1)], whole
    )


def test_a_batch_is_not_stored_one_number_at_a_time(adapter):
    def forward(job, x, labels):
        scores = job.model(x)
        return sum(scores[row, labels[row].item()] for row in range(6)).square()

    is_refused(adapter, forward, "never settles", torch.tensor([3, 1, 4, 1, 5, 7]).to(DEVICE))


def test_a_later_read_is_not_reached_on_the_wrong_path(adapter):
    def forward(job, x, places):
        if (places < 6).all() and x[places].sum() > 0:
            return job.model(x).square().mean()
        return job.spare(x).square().mean()

    def script(job):
        cases = [(1, 0), (1, 1000), (-1, 0), (1, 0), (-1, 1000), (-1, 0)]
        return [job(batch(0).abs() * sign, mask(True) + shift) for sign, shift in cases]

    assert len(set(trains_as_plain(adapter, forward, script))) == 3


def test_a_step_can_be_skipped_by_its_loss_after_buffers_have_changed(adapter):
    def whole(job, x):
        job.optimizer.zero_grad()
        loss = (job.model(x) - x).square().mean()
        if loss < 100:
            loss.backward()
            job.optimizer.step()
        return loss.detach()

    def script(job):
        return [job(batch(index) * scale) for index, scale in enumerate([1, 1, 99, 1, 99, 99, 1])]

    assert len(set(trains_as_plain(adapter, None, script, whole))) == 2


def test_gradients_that_accumulate_outlast_a_launch_that_stops(adapter):
    def whole(job, x, kept):
        loss = (job.model if kept.all() else job.spare)(x).square().mean()
        loss.backward()
        return loss.detach()

    def script(job):
        seen = []
        for index, is_padded in enumerate(PADDING):
            seen.append(job(batch(index), mask(is_padded)))
            weights = job.model[0].weight, job.spare.weight
            seen += [None if one.grad is None else one.grad.clone() for one in weights]
            if index % 2:
                job.optimizer.step()
                job.optimizer.zero_grad()
        return seen

    trains_as_plain(adapter, None, script, whole)


def test_a_path_can_depend_on_the_gradients_that_the_step_finds(adapter):
    def whole(job):
        norm = job.spare.weight.grad.norm()
        if norm < 100:
            job.optimizer.step()
        return norm

    def script(job):
        norms = []
        for scale in (1e4, 1, 1e4):
            job.optimizer.zero_grad()
            (job.spare(batch(0)).square().mean() * scale).backward()
            norms.append(job())
        return norms

    assert len(set(trains_as_plain(adapter, None, script, whole))) == 2


def test_the_step_is_not_told_of_the_capture(adapter):
    def forward(job, x):
        if torch.cuda.is_current_stream_capturing():
            return job.spare(x).square().mean()
        torch.cuda.synchronize()
        return job.model(x).square().mean()

    trains_as_plain(adapter, forward, steps(2))


def test_a_read_after_the_update_is_refused(adapter):
    def whole(job, x):
        job.optimizer.zero_grad()
        loss = job.model(x).square().mean()
        loss.backward()
        job.optimizer.step()
        return loss.detach() if loss > 0 else -loss.detach()

    cause = r"path_cases.py:\d+: `return loss.detach\(\) if .* after the step has changed model"
    is_refused(adapter, None, cause, whole=whole)


def test_a_number_from_the_batch_is_refused(adapter):
    def forward(job, x):
        return job.model(x).square().mean() * x.sum().item()

    is_refused(adapter, forward, r"x.sum\(\).item\(\)` can't be captured: .* never settles")


def test_a_refusal_names_the_librarys_line_and_the_users(adapter):
    def forward(job, x):
        loss = job.model(x).square().mean()
        return loss * float(f"{loss:.9f}")

    is_refused(
        adapter, forward, r"torch/_tensor.py:\d+: `.*`, called from \S*path_cases.py:\d+: `ret"
    )


COINS = {
    "a tensor": lambda job: torch.rand([]) < 0.4,
    "a tensor's item": lambda job: torch.rand(1).item() < 0.4,
    "a generator of PyTorch's": lambda job: torch.rand((), generator=job.own) * 2 > 1,
    "Python's": lambda job: random.random() < 0.4,
    "Python's, scaled": lambda job: 4 > random.uniform(0, 10),  # noqa: SIM300
    "Python's, by a helper": lambda job: (lambda: random.random())() < 0.4,
    "a tensor's item, scaled": lambda job: (torch.rand(1) * 10).item() < 4,
    "Python's choice": lambda job: random.choice([True, False]),
    "a whole part": lambda job: int(random.random() * 2),
    "NumPy's": lambda job: numpy.random.uniform(0, 1) < 0.4,
    "a generator of NumPy's": lambda job: job.coin.random() >= 0.4,
    "an integer of NumPy's": lambda job: job.coin.integers(2),
}


@pytest.mark.parametrize("coin", COINS)
def test_a_coin_is_tossed_again_at_each_call(adapter, coin):
    toss = COINS[coin]

    def forward(job, x):
        return job.model(job.spare(x) if toss(job) else x).square().mean()

    assert len(set(trains_as_plain(adapter, forward, steps(12), hit_seed=3))) == 2


def test_coins_and_reads_choose_together(adapter):
    def forward(job, x, kept):
        is_whole = bool(kept.all())
        x = job.spare(x) if random.random() < (0.3 if is_whole else 0.7) else x
        return job.model(x).square().mean() * (1 if is_whole else 2)

    def script(job):
        return [job(batch(index), mask(one)) for index, one in enumerate(PADDING * 3)]

    assert len(set(trains_as_plain(adapter, forward, script))) == 4


def rewinds(job):
    with torch.random.fork_rng(devices=[]):
        return torch.rand(1).item()


def keeps_its_draw(job):
    job.last = random.random()
    return 1


def keeps_its_tensor(job):
    job.last = torch.rand(())
    return 1


@pytest.mark.parametrize(
    "factor",
    [
        lambda job: random.random(),
        lambda job: min(job.coin.random(), 0.999999),
        lambda job: [0.5, random.random()][1],
        lambda job: len(f"{random.random()}"),
        lambda job: torch.rand(()),
        lambda job: torch.rand(1).item(),
        lambda job: torch.rand(1).tolist()[0],
        lambda job: float(torch.rand(1).numpy()[0]),
        lambda job: torch.rand(1).data.item(),
        lambda job: float(job.coin.random(2)[0]),
        lambda job: random.getstate()[1][-1],
        lambda job: sum(random.random() for _ in range(2)),
        lambda job: sorted([1, 2], key=lambda _: random.random())[0],
        lambda job: len("%s" % (random.random(),)),  # noqa: UP031
        lambda job: torch.full((2,), torch.rand(()), device=DEVICE).sum(),
        lambda job: len((torch.rand(1) < 2).nonzero()),
        lambda job: round(random.random(), 1) <= 0.8,
        lambda job: bool(torch.ops.aten.rand([]) < 0.5),
        rewinds,
        keeps_its_draw,
        keeps_its_tensor,
    ],
)
def test_a_draw_that_would_be_frozen_is_refused(adapter, factor):
    def forward(job, x):
        return job.model(x).square().mean() * factor(job)

    is_refused(adapter, forward, r"path_cases.py:\d+: .*(draws from|generator of random numbers)")


def test_a_draw_that_is_vouched_for_is_left_out(adapter):
    model, coin = nn.Linear(8, 1).to(DEVICE).requires_grad_(False), random.Random(0)

    def function(x):
        return model(x) if f"{coin.random()}" else x

    gc.collect()
    step = adapter.torch.step(function, name="vouched", state={"m": model}, vouch=["random.Random"])
    torch.testing.assert_close(step(batch(0)), model(batch(0)))


def test_a_step_gives_its_arena_back(adapter):
    job = Job(adapter, masked, "record", "given_back")
    job(batch(0), mask(True))
    arena = weakref.ref(job.step._state)
    del job
    gc.collect()
    assert arena() is None


def test_a_constant_is_uploaded(adapter):
    def forward(job, x):
        weights = torch.tensor([1.0, 2, 3, 4, 5, 6, 7, 8], device=DEVICE)
        return (job.model(x)[[0, 2, 3]].square() * weights).mean()

    trains_as_plain(adapter, forward, steps(3))


@pytest.mark.parametrize("non_blocking", [False, True])
def test_a_buffer_on_the_host_is_uploaded_at_each_call(adapter, non_blocking):
    def forward(job, x):
        first = job.staging.to(DEVICE, non_blocking=non_blocking)
        return (job.model(x).square() * first * (job.staging + 1).to(DEVICE)).mean()

    def script(job):
        losses = []
        for index in range(8):
            job.staging.fill_(1 / (1 + index))
            losses.append(job(batch(index)).cpu())
        return losses

    assert len(set(trains_as_plain(adapter, forward, script))) == 1


@pytest.mark.parametrize(
    "read", [lambda t: t[0].item(), lambda t: t.tolist()[0], lambda t: t[0], lambda t: t.data[0]]
)
def test_a_buffer_that_the_host_also_reads_counts_by_its_value(adapter, read):
    def forward(job, x):
        return read(job.staging) * (job.model(x).square() * job.staging.to(DEVICE)).mean()

    def script(job):
        losses = []
        for value in (1, 0.5, 1):
            job.staging.fill_(value)
            losses.append(job(batch(0)).cpu())
        return losses

    assert len(set(trains_as_plain(adapter, forward, script))) == 2


ARRAY, CORPUS = numpy.arange(8, dtype=numpy.float32), [n / 7 for n in range(100)]


@pytest.mark.parametrize(
    "take",
    [
        lambda: torch.from_numpy(ARRAY * 2),
        lambda: torch.from_numpy(ARRAY)[torch.randint(8, (1,))],
        lambda: torch.tensor(CORPUS[50:58]),
    ],
)
def test_what_may_be_data_is_not_stored(adapter, take):
    def forward(job, x):
        return (job.model(x) * take().to(DEVICE)).mean()

    is_refused(adapter, forward, r"path_cases.py:\d+: .* what may be data")


@pytest.mark.skipif(torch.__version__ < "2.10", reason="there it is refused")
def test_a_table_from_an_array_is_stored_if_the_step_keeps_it(adapter):
    table = numpy.arange(8, dtype=numpy.float32)

    def forward(job, x):
        if not hasattr(job, "table"):
            job.table = torch.from_numpy(table).to(DEVICE) * torch.ones(8, device=DEVICE)
        return (job.model(x) * job.table).square().mean()

    trains_as_plain(adapter, forward, steps(3))


def test_a_draw_on_the_host_is_uploaded_at_each_call(adapter):
    def forward(job, x):
        return (job.model(x) * torch.rand(1).to(DEVICE) - x).square().mean()

    assert len(set(trains_as_plain(adapter, forward, steps(4), hit_seed=1))) == 1


def test_a_batch_can_be_uploaded_by_the_step(adapter):
    def forward(job, x, kept):
        x = x.to(DEVICE, non_blocking=True) * torch.ones(8, device=DEVICE)
        return job.model(x).square().mean() * (1 if kept.all() else 2)

    def script(job):
        batches = ((batch(index).cpu(), mask(one).cpu()) for index, one in enumerate(PADDING))
        return [job(*map(on_host, one)) for one in batches]

    assert len(set(trains_as_plain(adapter, forward, script))) == 2


def test_an_argument_on_the_host_that_a_kernel_takes_by_value_is_refused(adapter):
    def forward(job, x, scale):
        return job.model(x).square().mean() * scale

    is_refused(adapter, forward, "arg1 is on cpu.*move it", on_host(torch.tensor(2.0)))


@pytest.mark.filterwarnings("ignore:megaaot")
def test_a_cache_that_plain_calls_grow_is_no_fault(adapter, monkeypatch):
    monkeypatch.setattr("megaaot.torch._engine.budget.FREE_VARIANTS", 1)

    def forward(job, x):
        if len(x) > job.size:
            job.size, job.table = len(x), torch.arange(len(x), device=DEVICE).float().cos()
        return (job.spare(x) * job.table[: len(x), None]).square().mean()

    plain, job = (Job(adapter, forward, one, "grown") for one in ("plain", "record"))
    for rows in (2, 3, 2, 4, 2, 5, 2):
        torch.testing.assert_close(job(batch(0, rows)), plain(batch(0, rows)))
    assert [key is None for key in job.keys] == [False, True, False, True, False, True, False]


def by_rows(job, x):
    return job.model(x).square().mean()


def rows_that_ran_plainly(adapter, way, name, counts):
    plain, job = (Job(adapter, by_rows, one, name) for one in ("plain", way))
    losses = []
    for one in (plain, job):
        torch.manual_seed(0)
        losses.append([one(batch(index, rows)) for index, rows in enumerate(counts)])
    torch.testing.assert_close(*losses, rtol=1e-4, atol=1e-6)
    job.step.close()
    return [rows for rows, key in zip(counts, job.keys, strict=True) if key is None]


def test_a_rare_shape_runs_plainly_until_it_keeps_coming_back(adapter, monkeypatch, tmp_path):
    with pytest.warns(UserWarning, match="more than 6 shapes") as said:
        counts = [*range(2, 10), *[9, 2] * 25, 8]
        assert rows_that_ran_plainly(adapter, "record", "rare", counts) == [8, *[9] * 24, 8]
    assert len([one for one in said if "shapes" in str(one.message)]) == 1
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # What is stored is used however rare it is, and `megaaot record` stores all.
        assert rows_that_ran_plainly(adapter, "record", "rare", [*range(2, 10)]) == [8]
    (tmp_path / "keys").touch()
    monkeypatch.setenv("MEGAAOT_KEY_LOG", str(tmp_path / "keys"))
    assert rows_that_ran_plainly(adapter, "record", "rare", [*range(2, 11)]) == []
