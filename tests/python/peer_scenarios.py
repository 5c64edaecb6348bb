"""Every rank of a job of two runs this file with pytest, so all take the cases in one order.

A case trains a small model as megaaot and plainly, and has something happen to one rank.
"""

import gc
import importlib
import os
import warnings

import megaaot
import megaaot.torch
import pytest
import torch
import torch.distributed as dist
from megaaot.torch._compat.ranks import clear_dtensor_caches
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
RANK = int(os.environ["RANK"])
IS_ODD = RANK == 1
RATE = 2**-5


@pytest.fixture(scope="session", autouse=True)
def job():
    dist.init_process_group("nccl" if HAS_GPU else "gloo")


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("MEGAAOT_CACHE", str(tmp_path / "cache"))


def layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8)).to(DEVICE)


def sharded():
    model = layers()
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=init_device_mesh(DEVICE, (2,)))
    return model


def split():
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    return parallelize_module(layers(), init_device_mesh(DEVICE, (2,)), plan)


def copied(**options):
    return DistributedDataParallel(layers(), **options)


def batch(number, rows=4):
    picker = torch.Generator().manual_seed(2 * number + RANK)
    return torch.randn(rows, 8, generator=picker).to(DEVICE)


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def squares(model, x):
    return model(x).square().mean()


class Trainer:
    """With `options` for megaaot, its step is recorded."""

    def __init__(self, make=sharded, loss_of=squares, optimizer=torch.optim.SGD, **options):
        # An earlier one's arena would keep its slot, and the slot is in the key.
        clear_dtensor_caches()
        gc.collect()
        self.model = model = make()
        optimizer = optimizer(model.parameters(), RATE)

        def train(x):
            loss = loss_of(model, x)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        self.step = megaaot.torch.step(train, **options) if options else train
        self.keys = []

    def run(self, batches):
        losses = []
        for x in batches:
            losses.append(whole(self.step(x)))
            self.keys.append(getattr(self.step, "key", None))
        return losses, [whole(one) for one in self.model.parameters()]

    def close(self):
        self.step.close()


def check(batches, on_miss="record", **parts):
    """Returns the key that each step ran."""
    ours = Trainer(name="scenario", on_miss=on_miss, **parts)
    torch.testing.assert_close(ours.run(batches), Trainer(**parts).run(batches))
    ours.close()
    return ours.keys


def of_each_rank(value):
    found = [None, None]
    dist.all_gather_object(found, value)
    return found


USUAL = [batch(number) for number in range(3)]
WITH_AN_ODD_SHAPE = [batch(0), batch(1, rows=6 if IS_ODD else 4), batch(2)]


# Which ranks share a recording


def test_even_shards_share_a_recording():
    first, second = of_each_rank(check(USUAL))
    assert first == second == first[:1] * 3 and first[0]


def test_ranks_that_use_their_number_share_none():
    def loss_of(model, x):
        return model(x)[:, dist.get_rank()].square().mean()

    first, second = of_each_rank(check(USUAL, loss_of=loss_of))
    assert first[0] and second[0] and first[0] != second[0]


def test_ranks_that_cut_out_their_own_part_share_none():
    def loss_of(model, x):
        out = DTensor.from_local(model(x), model[0].weight.device_mesh)
        return out.redistribute(placements=[Shard(0)]).to_local().square().mean()

    first, second = of_each_rank(check(USUAL, make=split, loss_of=loss_of))
    assert first[0] and second[0] and first[0] != second[0]


def reducing(x):
    dist.reduce(x := x.clone(), dst=0)
    return x


def with_a_bound_rank():
    rank = dist.group.WORLD.rank
    return lambda x: x + rank()


def with_a_local_rank():
    os.environ["LOCAL_RANK"] = str(RANK)
    return lambda x: x + dist.get_node_local_rank()


@pytest.mark.parametrize("make", [lambda: reducing, with_a_bound_rank, with_a_local_rank])
def test_a_rank_that_no_line_of_the_step_asks_for_is_in_the_key(make, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0")
    step = megaaot.torch.step(make(), name="unseen", state={"state": batch(0)})
    step(batch(0))
    first, second = of_each_rank(step.key)
    assert first and second and first != second
    step.close()


def test_a_step_under_an_import_is_watched_too(tmp_path, monkeypatch):
    (tmp_path / "training.py").write_text(
        "import peer_scenarios\npeer_scenarios.test_ranks_that_cut_out_their_own_part_share_none()"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert importlib.import_module("training")


# One rank differs


def test_one_hits_and_one_misses(monkeypatch, tmp_path):
    check(USUAL)
    if IS_ODD:
        monkeypatch.setenv("MEGAAOT_CACHE", str(tmp_path / "empty"))
    assert all(check(USUAL, on_miss="record" if IS_ODD else "error"))


@pytest.mark.parametrize("make", [sharded, copied])
def test_one_meets_another_shape(make):
    keys = check(WITH_AN_ODD_SHAPE, make=make)
    assert all(keys) and len(set(keys)) == (2 if IS_ODD else 1)


def test_one_takes_another_path_after_a_collective():
    def loss_of(model, x):
        out = model(x)
        return (out.abs() if (x > 100).any() else out.square()).mean()

    keys = check([batch(0), batch(1) + 200 * IS_ODD, batch(2), batch(3) + 200], loss_of=loss_of)
    assert all(keys) and (keys[1] != keys[0]) == IS_ODD and keys[3] != keys[2] == keys[0]


def test_a_path_may_depend_on_a_collective():
    """A rank that records has only its own part of the sum, and so guesses wrongly at first."""

    def loss_of(model, x):
        count = torch.ones((), device=DEVICE)
        dist.all_reduce(count)
        return squares(model, x) * (3 if count > 1.5 else 1)

    assert all(check(USUAL, loss_of=loss_of))


@pytest.mark.parametrize("make", [sharded, copied])
def test_if_one_runs_plainly_all_do(make):
    check(USUAL, make=make)
    with warnings.catch_warnings(action="ignore"):
        keys = check(WITH_AN_ODD_SHAPE * 2, make=make, on_miss="eager")
    assert [bool(key) for key in keys] == [True, False, True] * 2


def test_one_may_run_plainly_if_only_the_optimizer_has_collectives():
    def optimizer(parameters, rate):
        return ZeroRedundancyOptimizer(parameters, torch.optim.SGD, lr=rate)

    with warnings.catch_warnings(action="ignore"):
        check(USUAL, make=layers, optimizer=optimizer)
        keys = check(WITH_AN_ODD_SHAPE, make=layers, optimizer=optimizer, on_miss="eager")
    assert [bool(key) for key in keys] == [True, not IS_ODD, True]


def test_an_error_of_a_step_with_no_collective_stays_with_its_rank():
    ours = Trainer(make=copied, name="scenario")
    ours.run(USUAL[:1])
    inner = torch.no_grad()(ours.model.module.forward)
    state = {"model": ours.model.module}
    evaluate = megaaot.torch.step(inner, name="evaluate", state=state, on_miss="error")
    if IS_ODD:
        with pytest.raises(megaaot.MissError):
            evaluate(batch(0))
    torch.testing.assert_close(ours.run(USUAL[1:])[1], Trainer(make=copied).run(USUAL)[1])
    evaluate.close()
    ours.close()


def test_if_one_may_not_record_all_hear_of_it_and_nothing_is_lost():
    check(USUAL)
    ours = Trainer(name="scenario", on_miss="error")
    ours.run(USUAL[:1])
    with pytest.raises(megaaot.Error, match=r"x\.0"):
        ours.step(WITH_AN_ODD_SHAPE[1])
    torch.testing.assert_close(ours.run(USUAL[1:])[1], Trainer().run(USUAL)[1])
    ours.close()


def test_ranks_with_other_collectives_launch_nothing():
    def loss_of(model, x):
        dist.all_reduce(torch.zeros(3 + RANK, device=DEVICE))
        return squares(model, x)

    ours = Trainer(loss_of=loss_of, name="scenario")
    with pytest.raises(megaaot.Error, match=r"(?s)f32\[3\].*f32\[4\]|f32\[4\].*f32\[3\]"):
        ours.step(batch(0))
    torch.testing.assert_close(ours.run([]), Trainer().run([]))
    ours.close()


# What a step may hold


@pytest.mark.parametrize(
    "optimizer",
    [torch.optim.Adam, torch.optim.RMSprop, lambda *given: torch.optim.SGD(*given, momentum=0.9)],
    ids=["adam", "rmsprop", "momentum"],
)
def test_an_optimizer_on_shards(optimizer):
    assert all(check(USUAL, optimizer=optimizer))


def test_ddp_with_a_parameter_that_is_unused():
    def make():
        model = layers()
        model[1].unused = nn.Parameter(torch.ones(2, device=DEVICE))
        return DistributedDataParallel(model, find_unused_parameters=True)

    assert all(check(USUAL, make=make))


def test_a_prefetch_before_the_step_leaves_no_stale_weights():
    def run(trainer):
        trainer.run(USUAL[:1])
        trainer.model[0].unshard(async_op=True)
        trainer.run(USUAL[1:])
        with torch.no_grad():
            return trainer.model(batch(9))

    torch.testing.assert_close(run(ours := Trainer(name="scenario")), run(Trainer()))
    ours.close()


def test_a_step_may_name_a_layer_before_its_model():
    model = sharded()
    state = {"head": model[2], "model": model}
    step = megaaot.torch.step(torch.no_grad()(lambda x: model(x)), name="named", state=state)
    torch.testing.assert_close(step(batch(0)), model(batch(0)))
    step.close()


def test_steps_that_accumulate_update_and_evaluate():
    def run(wrap):
        model = sharded()
        optimizer = torch.optim.SGD(model.parameters(), RATE)
        state = {"model": model, "optimizer": optimizer}

        def update():
            optimizer.step()
            optimizer.zero_grad()

        steps = {
            "accumulate": lambda x: squares(model, x).backward(),
            "update": update,
            "evaluate": torch.no_grad()(lambda x: squares(model, x)),
        }
        accumulate, update, evaluate = (wrap(f, name=n, state=state) for n, f in steps.items())
        found = []
        for number in range(2):
            accumulate(batch(number))
            accumulate(batch(number + 5))
            found.append(whole(model[0].weight.grad).clone())
            update()
            found += [evaluate(batch(9)), squares(model, batch(8)).detach()]
        return found

    torch.testing.assert_close(run(megaaot.torch.step), run(lambda function, **_: function))


def in_place(collective, **options):
    def call(x):
        collective(x := x.clone(), **options)
        return x

    return call


def filling(collective, rows, **options):
    def call(x):
        collective(out := x.new_zeros(rows, 8), x, **options)
        return out

    return call


def beside(x):
    work = dist.all_reduce(total := x.clone(), async_op=True)
    other = x.sin()
    work.wait()
    return total + other


def neighbours(x):
    operations = [(dist.isend, x), (dist.irecv, got := torch.empty_like(x))]
    for work in dist.batch_isend_irecv([dist.P2POp(*one, 1 - RANK) for one in operations]):
        work.wait()
    return got


def gather_list(x):
    dist.all_gather(got := [torch.empty_like(x) for _ in range(2)], x)
    return torch.cat(got)


def gather_to_one(x):
    got = [torch.zeros_like(x) for _ in range(2)]
    dist.gather(x, got if IS_ODD else None, dst=1)
    return torch.cat(got)


def scatter_from_one(x):
    dist.scatter(got := torch.empty_like(x[:2]), list(x.chunk(2)) if IS_ODD else None, src=1)
    return got


def reduce_to_one(x):
    dist.reduce(total := x.clone(), dst=1)
    return total if IS_ODD else x + 0


def premultiplied(x):
    return in_place(dist.all_reduce, op=dist._make_nccl_premul_sum(0.25))(x)


COLLECTIVES = [
    in_place(dist.all_reduce, op=dist.ReduceOp.MAX),
    in_place(dist.broadcast, src=1),
    filling(dist.all_gather_into_tensor, 8),
    filling(dist.reduce_scatter_tensor, 2),
    filling(dist.all_to_all_single, 4),
    filling(
        dist.all_to_all_single,
        6 if IS_ODD else 2,
        output_split_sizes=[3, 3] if IS_ODD else [1, 1],
        input_split_sizes=[1, 3],
    ),
    beside,
    neighbours,
    gather_list,
    gather_to_one,
    scatter_from_one,
    reduce_to_one,
    *[in_place(dist.all_reduce, op=dist.ReduceOp.AVG), premultiplied] * HAS_GPU,
]


def test_each_of_torch_distributeds_collectives():
    def every(x):
        return [call(x * weight) for call in COLLECTIVES]

    weight = torch.full((), 2.0, device=DEVICE)
    step = megaaot.torch.step(every, state={"weight": weight})
    for x in USUAL:
        torch.testing.assert_close(step(x), every(x), rtol=0, atol=0)
        assert step.key
    step.close()


# What is refused


def sized_by_data(model, x):
    counts = torch.stack([(x[:, 0] > 0).sum(), (x[:, 0] <= 0).sum()])
    dist.all_to_all_single(coming := torch.empty_like(counts), counts)
    got = x.new_empty(sum(sizes := coming.tolist()), 8)
    dist.all_to_all_single(got, x, sizes, [int(one) for one in counts])


def without_reducing(model, x):
    model.set_requires_gradient_sync(False)
    squares(model, x).backward()
    model.set_requires_gradient_sync(True)
    return torch.ones((), device=DEVICE, requires_grad=True)


def pipeline(model, x):
    """Stands for a schedule, by the name of its module."""
    scope = {"__name__": "torch.distributed.pipelining.schedules", "dist": dist}
    eval("lambda x: dist.isend(x, 1 - dist.get_rank())", scope)(x)


def waiting_for(work):
    return lambda model, x: squares(model, x) + 0 * work.wait()


def with_a_hook():
    (model := copied()).register_comm_hook(None, fp16_compress_hook)
    return model


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ({"loss_of": lambda *_: dist.barrier()}, "barrier waits on the host"),
        ({"loss_of": sized_by_data}, "all_to_all has sizes that depend on the data"),
        ({"loss_of": without_reducing}, "gradients that it hasn't reduced after"),
        ({"loss_of": pipeline}, "runs a pipeline schedule"),
        ({"make": with_a_hook}, "DDP with a communication hook"),
    ],
    ids=["barrier", "sizes", "unreduced", "pipeline", "hook"],
)
def test_a_refusal_names_its_cause(parts, words):
    ours = Trainer(name="scenario", **parts)
    with pytest.raises(megaaot.UsageError, match=words):
        ours.step(batch(0))
    torch.testing.assert_close(ours.run([]), Trainer().run([]))
    ours.close()


def test_a_collective_from_before_the_step_is_refused():
    ours = Trainer(loss_of=waiting_for(dist.all_reduce(batch(0), async_op=True)), name="scenario")
    with pytest.raises(megaaot.UsageError, match="a Work of torch"):
        ours.step(batch(0))
    ours.close()


def partial_sums():
    """Each rank has the whole weight and some of the rows."""
    mesh = init_device_mesh(DEVICE, (2,))
    model = parallelize_module(nn.LayerNorm(8).to(DEVICE), mesh, SequenceParallel(sequence_dim=0))
    return (
        model,
        lambda x: model(x).to_local().sum().backward(),
        "DTensor that is unlike zeros_like",
    )


def unaveraged():
    model = copied(find_unused_parameters=True)

    def accumulate(x):
        with model.no_sync():
            squares(model, x).backward()

    return model, accumulate, "unaveraged"


@pytest.mark.parametrize("make", [partial_sums, unaveraged])
def test_gradients_that_a_later_call_would_misread_are_refused(make):
    model, accumulate, words = make()
    step = megaaot.torch.step(accumulate, name="accumulate", state={"model": model})
    with pytest.raises(megaaot.UsageError, match=words):
        step(batch(0))
    step.close()


# This must be the last, since the job doesn't outlive it.


def test_when_one_dies_the_other_fails_and_saves_nothing():
    ours = Trainer(name="scenario")
    ours.run(USUAL)
    # Rank 1 dies once rank 0 has nothing left on its GPU, so that the next step is what fails.
    store = dist.distributed_c10d._get_default_store()
    torch.cuda.synchronize()
    if IS_ODD:
        store.wait(["idle"])
        os._exit(0)
    store.set("idle", "")
    with pytest.raises(megaaot.MachineError, match="rank"):
        ours.step(batch(0))
    with pytest.raises(megaaot.MachineError, match="rank"):
        ours.model.state_dict()
