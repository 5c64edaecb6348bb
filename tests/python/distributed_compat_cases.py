"""As compat_cases.py, for the modules that reach process groups, DTensors, FSDP and DDP.

One process plays rank 1 of 4, with a backend that exchanges nothing.
"""

import concurrent.futures
import contextlib
import faulthandler
import importlib
import inspect
import io
import os
import pickle
import subprocess
import sys
import traceback
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import distributed as dist
from torch import nn
from torch._dispatch.python import enable_python_dispatcher
from torch.distributed import _functional_collectives as functional
from torch.distributed.algorithms import Join
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, placement_types
from torch.distributed.tensor.experimental import implicit_replication, register_sharding
from torch.distributed.tensor.parallel import loss_parallel
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.distributed.fake_pg import FakeStore

saved_by_name = torch.save  # as `from torch import save` binds it
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no GPU")


@pytest.fixture
def ranks(adapter):
    return importlib.import_module("megaaot.torch._compat.ranks")


@pytest.fixture
def collectives(adapter):
    return importlib.import_module("megaaot.torch._compat.collectives")


@pytest.fixture
def fsdp(adapter):
    return importlib.import_module("megaaot.torch._compat.fsdp")


@pytest.fixture
def job(ranks, monkeypatch):
    monkeypatch.setattr("torch.distributed.tensor._random._rng_tracker", None)
    dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=4)
    yield
    ranks.clear_dtensor_caches()
    dist.destroy_process_group()


@pytest.fixture
def grid(job):
    """This rank is in row 0 and column 1."""
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("rows", "columns"))


@pytest.fixture
def line(job):
    return init_device_mesh("cpu", (4,))


# Process groups


def test_there_is_no_group_without_a_job(ranks):
    assert ranks.world() is None and ranks.groups() == [] and not ranks.clear_dtensor_caches()


def test_a_ranks_groups_are_listed(ranks, job):
    own, _ = dist.new_group([0, 1]), dist.new_group([2, 3])
    assert ranks.world() is dist.group.WORLD and ranks.groups() == [dist.group.WORLD, own]


def test_the_jobs_store_is_found(ranks, one_rank):
    ranks.store().set("key", "value")
    assert dist.group.WORLD.get_group_store().get("key") == b"value"


def test_distributed_modules_are_where_they_were(ranks):
    kinds = dist.ProcessGroup, dist.ReduceOp, dist.DeviceMesh, DTensor, Shard, MixedPrecisionPolicy
    assert all(kind.__module__.startswith(ranks.MODULES) for kind in kinds)
    names = [module.__name__ for module in ranks.patchable_modules()]
    assert len(names) == 12 and dist.all_reduce.__module__ in names


# Collectives


@contextlib.contextmanager
def noting_collectives(collectives, **options):
    seen, done = [], collectives.Work(tuple)
    with collectives.intercepting(lambda one: seen.append(one) or done, **options):
        yield seen


def numbered(value):
    """Each tensor in these lists becomes the number that it is filled with."""
    return list(map(numbered, value)) if isinstance(value, list) else int(value.flatten()[0])


def filled(number, size=2):
    return torch.full([size], float(number))


def four():
    return [filled(number) for number in FOUR]


def coalesced(call):
    with dist._coalescing_manager():
        call(0)
        call(2)


FOUR, OP = [3, 4, 5, 6], dist.ReduceOp
# Each call, with its name, its outputs, its inputs, and any other field that isn't as usual.
COLLECTIVES = [
    (lambda: dist.all_reduce(filled(1)), "all_reduce", [1], [], {}),
    (lambda: dist.all_reduce(filled(1), async_op=True), "all_reduce", [1], [], {"is_async": True}),
    *(
        (lambda op=op: dist.all_reduce(filled(1), op), "all_reduce", [1], [], {"reduction": name})
        for op, name in [
            *((OP.AVG, "average"), (OP.PRODUCT, "product"), (OP.MIN, "min"), (OP.MAX, "max")),
            *((OP.BAND, None), (OP.BOR, None), (OP.BXOR, None)),
        ]
    ),
    (lambda: coalesced(lambda n: dist.all_reduce(filled(n))), "all_reduce", [0, 2], [], {}),
    (lambda: dist.broadcast(filled(1), 2), "broadcast", [1], [], {"peer": 2}),
    (lambda: dist.reduce(filled(1), 3, OP.MAX), "reduce", [1], [], {"peer": 3, "reduction": "max"}),
    (lambda: dist.all_gather_into_tensor(filled(1, 8), filled(2)), "all_gather", [1], [2], {}),
    (
        lambda: coalesced(lambda n: dist.all_gather_into_tensor(filled(n, 8), filled(n + 1))),
        *("all_gather", [0, 2], [1, 3], {"is_async": mock.ANY}),
    ),
    (lambda: dist.all_gather(four(), filled(2)), "all_gather_list", [FOUR], [2], {}),
    (lambda: dist.reduce_scatter_tensor(filled(1), filled(2, 8)), "reduce_scatter", [1], [2], {}),
    (
        lambda: coalesced(lambda n: dist.reduce_scatter_tensor(filled(n), filled(n + 1, 8))),
        *("reduce_scatter", [0, 2], [1, 3], {}),
    ),
    (lambda: dist.reduce_scatter(filled(1), four()), "reduce_scatter_list", [1], [FOUR], {}),
    (lambda: dist.all_to_all_single(filled(1, 4), filled(2, 4)), "all_to_all", [1], [2], {}),
    (
        lambda: dist.all_to_all_single(filled(1, 4), filled(2, 18), [1] * 4, FOUR),
        *("all_to_all", [1], [2], {"counts": (FOUR, [1] * 4)}),
    ),
    (lambda: dist.all_to_all(four(), [filled(1)] * 4), "all_to_all_list", FOUR, [1] * 4, {}),
    (lambda: dist.gather(filled(2), four(), 1), "gather", [FOUR], [2], {"peer": 1}),
    (lambda: dist.scatter(filled(1), four(), 1), "scatter", [1], [FOUR], {"peer": 1}),
    (lambda: dist.scatter(filled(1), None, 2), "scatter", [1], [], {"peer": 2}),
    (lambda: dist.isend(filled(1), 2), "send", [1], [], {"peer": 2, "is_async": True}),
    (lambda: dist.irecv(filled(1), 3), "receive", [1], [], {"peer": 3, "is_async": True}),
    (
        lambda: functional.all_reduce(filled(1), "max", dist.group.WORLD).wait(),
        *("all_reduce", [1], [], {"reduction": "max", "is_async": True}),
    ),
]


def check_collective(collectives, call, name, outputs, inputs, others):
    with noting_collectives(collectives) as seen:
        call()
    usual = collectives.Collective(
        name, dist.group.WORLD, outputs, inputs, False, 0, "sum", None, ([], [])
    )
    found = [
        one._replace(outputs=numbered(one.outputs), inputs=numbered(one.inputs)) for one in seen
    ]
    assert found == [usual._replace(**others)]


@pytest.mark.parametrize("case", COLLECTIVES, ids=lambda case: case[1])
def test_a_collective_is_decoded(collectives, job, case):
    check_collective(collectives, *case)


@pytest.mark.skipif(not hasattr(dist, "gather_single"), reason="PyTorch has no gather_single")
def test_a_gather_into_one_tensor_is_a_gather(collectives, job):
    calls = [lambda r=r: dist.gather_single(filled(2), torch.cat(four()), r) for r in (1, 2)]
    check_collective(collectives, calls[0], "gather", [FOUR], [2], {"peer": 1})
    check_collective(collectives, calls[1], "gather", [], [2], {"peer": 2})


def test_no_kernel_has_an_argument_that_is_unknown(collectives):
    """A new one may change a collective's meaning, so it has to be looked at."""
    decoded = "process_group reduce_op async_op root_rank dst src"
    decoded += " input_split_sizes output_split_sizes"
    idle = "timeout tag root_tensor sparse_indices device_ids wait_all_ranks config"
    names = {name for name in collectives._kernels() if name.startswith("c10d::")}
    every = {one for one in torch._C._dispatch_get_all_op_names() if one.startswith("c10d::")}
    assert every - names <= {"c10d::check_for_nan"}
    for name in names:
        schema = getattr(torch.ops.c10d, name.removeprefix("c10d::")).default._schema
        first, second, *rest = (one.name for one in schema.arguments)
        assert first.startswith(("tensor", "output")), schema
        assert second.startswith(("input", "process_group")), schema
        assert {*rest} <= {*decoded.split(), *idle.split()}, schema


def test_a_peer_is_known_by_its_place_in_the_group(collectives, job):
    group = dist.new_group([1, 3])
    with noting_collectives(collectives) as seen:
        dist.broadcast(filled(1), 3, group)
    assert [(one.group, one.peer) for one in seen] == [(group, 1)]


def test_a_premultiplied_sums_factor_is_read(collectives, job):
    factor = torch.tensor([3.0])
    with noting_collectives(collectives) as seen:
        dist.all_reduce(filled(1), dist._make_nccl_premul_sum(0.25))
        dist.reduce_scatter_tensor(filled(1), filled(2, 8), dist._make_nccl_premul_sum(factor))
        dist.all_reduce(filled(1))
    assert [one.reduction for one in seen] == ["premultiplied_sum"] * 2 + ["sum"]
    assert [one.factor for one in seen] == [0.25, factor, None]


def test_a_reduction_is_never_taken_from_an_earlier_call(collectives, job):
    with noting_collectives(collectives) as seen:
        dist.all_reduce(filled(1), OP.MAX)
        dist.group.WORLD.allreduce([filled(1)], OP.MIN)
        functional.reduce_scatter_tensor(filled(1, 8), "avg", 0, dist.group.WORLD).wait()
    unnoted = None if torch.__version__ < "2.10" else "min"
    assert [one.reduction for one in seen] == ["max", unnoted, "average"]


@needs_cuda
def test_a_collective_on_the_gpu_is_intercepted(collectives, job):
    check_collective(
        collectives, lambda: dist.all_reduce(filled(1).cuda()), "all_reduce", [1], [], {}
    )


def test_a_collective_that_no_handler_takes_is_made(collectives, one_rank):
    target, passed = filled(0), []
    with noting_collectives(collectives) as seen, collectives.intercepting(passed.append):
        dist.all_gather_into_tensor(target, filled(1))
    assert len(seen) == len(passed) == 1 and numbered(target) == 0
    with collectives.intercepting(passed.append):
        dist.all_gather_into_tensor(target, filled(2))
    assert len(passed) == 2 and numbered(target) == 2
    dist.all_gather_into_tensor(target, filled(3))
    assert len(passed) == 2 and numbered(target) == 3


def test_a_collective_that_is_passed_on_lets_gloos_threads_free_tensors(collectives, one_rank):
    """If the GIL were held, this would deadlock within a few hundred calls."""
    names = []
    faulthandler.dump_traceback_later(300, exit=True, file=sys.__stderr__)
    try:
        with collectives.intercepting(lambda one: names.append(one.name)):
            for number in range(5000):
                dist.all_reduce(filled(1), async_op=number % 2 == 0)
    finally:
        faulthandler.cancel_dump_traceback_later()
    assert names == ["all_reduce"] * 5000


def test_a_collective_is_passed_on_under_pythons_dispatcher(collectives, one_rank):
    target, passed = filled(0), []
    with collectives.intercepting(passed.append), enable_python_dispatcher():
        dist.all_gather_into_tensor(target, filled(2))
    assert len(passed) == 1 and numbered(target) == 2


def test_a_collective_on_no_device_is_not_intercepted(collectives, job):
    """Older releases have no kernel for it."""
    with noting_collectives(collectives) as seen, contextlib.suppress(NotImplementedError):
        dist.all_reduce(torch.ones(2, device="meta"))
    assert not seen


@pytest.mark.parametrize("every_thread", [False, True])
def test_another_threads_collectives_are_its_own(collectives, job, every_thread):
    with (
        noting_collectives(collectives, every_thread=every_thread) as seen,
        concurrent.futures.ThreadPoolExecutor() as pool,
    ):
        pool.submit(dist.all_reduce, filled(1)).result()
    assert len(seen) == every_thread


def test_a_wait_reaches_the_handlers_work(collectives, job):
    finish = mock.Mock()
    work = collectives.Work(finish, lambda: "result")
    with collectives.intercepting(lambda _: work):
        pending = dist.all_reduce(filled(1), async_op=True)
        awaited = functional.all_reduce(filled(1), "sum", dist.group.WORLD)
        assert finish.call_count == 0
        assert pending.wait() and finish.call_count == 1
        assert numbered(awaited + 1) == 2 and finish.call_count == 2
        assert pending.get_future().value() == "result" and finish.call_count == 3


def test_coalescing_can_be_replaced(collectives, one_rank):
    finish = mock.Mock()
    work = collectives.Work(finish)
    with (
        collectives.replacing_coalescing(lambda: work),
        dist._coalescing_manager(device=torch.device("cpu"), async_ops=True) as batch,
    ):
        pass
    assert finish.call_count == 0
    batch.wait()
    assert finish.call_count == 1


@pytest.mark.skipif(not hasattr(functional, "batch_p2p_ops_inplace"), reason="no such operator")
def test_coalescing_in_native_code_is_refused(adapter, collectives, job):
    def send():
        functional.batch_p2p_ops_inplace(["isend"], [2], [0], [filled(1)], "")[0].wait()

    with noting_collectives(collectives) as seen:
        with (
            collectives.replacing_coalescing(mock.Mock()),
            pytest.raises(adapter.UsageError, match="batch of sends and receives"),
        ):
            send()
        send()
    assert [one.name for one in seen] == ["send"]


@needs_cuda
def test_sync_batch_norm_asks_about_a_capture(collectives, patches, job):
    given, asked = torch.ones(4, 2, device="cuda"), []

    def answer():
        asked.append(collectives.asks_for_sync_batch_norm(sys._getframe(1)))
        return True

    done = collectives.Work(tuple)
    with patches.telling_of_capture(answer), collectives.intercepting(lambda _: done):
        torch.cuda.is_current_stream_capturing()
        nn.SyncBatchNorm(2).cuda()(given)
    assert asked[0] is None and any(one is given for one in asked)


def test_sync_batch_norms_frame_has_its_input(collectives, job):
    """With an empty input it runs no kernel, and so it gets as far as its gather with no GPU."""
    given, frames = torch.ones(0, 2), []

    def stop(_):
        stack = traceback.walk_stack(sys._getframe())
        frames.extend(collectives.asks_for_sync_batch_norm(frame) for frame, _ in stack)
        raise ZeroDivisionError

    forward = torch.nn.modules._functions.SyncBatchNorm.apply
    with collectives.intercepting(stop), pytest.raises(ZeroDivisionError):
        forward(given, None, None, None, None, 1e-5, 0.1, dist.group.WORLD, 4)
    assert [one is given for one in frames if one is not None] == [True]


# Who asks for the rank


@contextlib.contextmanager
def noting_places(collectives, is_compiling=bool):
    seen = set()
    with collectives.watching_places(seen.add, is_compiling):
        yield seen


def test_a_read_of_the_rank_is_seen(collectives, grid):
    world, group, row = dist.group.WORLD, grid.get_group("rows"), grid["columns"]
    for read, value, asked in [
        (dist.get_rank, 1, world),
        (lambda: world.rank(), 1, world),
        (lambda: grid.get_rank(), 1, world),
        (lambda: dist.get_rank(group), 0, group),
        (lambda: group.rank(), 0, group),
        (lambda: grid.get_local_rank("rows"), 0, group),
        (lambda: group._get_backend(torch.device("cpu")).rank(), 0, world),
        (lambda: dist.get_process_group_ranks(group), [1, 3], world),
        (lambda: dist.get_global_rank(group, 1), 3, world),
        (lambda: row.mesh.tolist(), [0, 1], world),
        (lambda: grid.get_coordinate()[1], 1, (grid, 1)),
        (lambda: list(row.get_coordinate()), [1], (row, 0)),
    ]:
        with noting_places(collectives) as seen:
            assert read() == value
        assert read() == value and seen == {asked}


def test_what_is_alike_on_all_ranks_is_no_read(collectives, grid):
    group, row = grid.get_group("rows"), grid["columns"]
    with noting_places(collectives) as seen:
        assert dist.get_world_size(group) == row.size() == grid.ndim == 2
        assert grid.get_coordinate() is not None and grid.mesh.numel() == 4
        dist.all_reduce(filled(1), group=group)
        (DTensor.from_local(filled(1), row, [Partial()]) * 2).full_tensor()
    assert not seen


@pytest.mark.parametrize(("module", "is_seen"), [("logging", False), ("logging_utils", True)])
def test_a_log_may_ask_for_the_rank(collectives, job, module, is_seen):
    with noting_places(collectives) as seen:
        eval("dist.get_rank()", {"__name__": module, "dist": dist})
    assert bool(seen) == is_seen


def test_a_dtensors_own_part_reads_its_coordinate(ranks, collectives, grid):
    whole = DTensor.from_local(torch.arange(4), grid, [Replicate()] * 2)
    for _ in range(2):
        assert ranks.clear_dtensor_caches()
        with noting_places(collectives) as seen:
            part = whole.redistribute(grid, [Replicate(), Shard(0)])
        assert part.to_local().tolist() == [2, 3] and (grid, 1) in seen
    assert list(vars(grid)[ranks.COORDINATES]) == [0, 1]


def test_the_plan_of_a_redistribution_hides_no_read(ranks, collectives, grid):
    uneven = ranks.new_dtensor(torch.ones(1), grid, [Shard(0)] * 2, (5,), (1,))
    uneven.full_tensor()
    ranks.clear_dtensor_caches()
    with noting_places(collectives) as seen:
        uneven.full_tensor()
    assert (grid, 0) in seen


def test_dtensors_caches_hide_no_read(ranks, collectives, line):
    """The local shape of a result with 5 rows depends on the rank, and DTensor keeps it."""
    uneven = ranks.new_dtensor(torch.ones(2, 3), line, [Shard(0)], (5, 3), (3, 1))
    uneven.view(5, 3, 1)
    ranks.clear_dtensor_caches()
    with noting_places(collectives) as seen:
        uneven.view(5, 3, 1)
    assert (line, 0) in seen


def test_a_compilers_look_at_a_mesh_reads_every_coordinate(collectives, grid):
    with noting_places(collectives, lambda: True) as seen:
        grid.get_coordinate()
    assert seen == {(grid, 0), (grid, 1)}


def test_a_compiled_read_of_the_rank_is_seen(collectives, dynamo, grid):
    crossings = importlib.import_module("megaaot.torch._compat.crossings")
    group, row = grid.get_group("columns"), grid["columns"]
    for add_place in [
        lambda x: x + dist.get_rank(),
        lambda x: x + group.rank(),
        lambda x: x + row.get_local_rank(),
        lambda x: x + grid.get_coordinate()[1],
    ]:
        with noting_places(collectives, crossings.is_compiling) as seen:
            assert numbered(torch.compile(add_place, backend="eager")(filled(1))) == 2
        assert seen & {dist.group.WORLD, group, (grid, 1), (row, 0)}


# DTensors


def test_a_dtensor_is_taken_apart_and_made_again(ranks, line):
    local = torch.ones(2, 3)
    made = ranks.new_dtensor(local, line, [Shard(0)], (8, 3), (3, 1))
    assert ranks.is_dtensor_class(type(made)) and not ranks.is_dtensor_class(torch.Tensor)
    assert ranks.local_of(made) is getattr(made, ranks.LOCAL) is ranks.local_of(local) is local
    for other in (local + 1, local.half()):
        stock, twin = DTensor.from_local(other, line, [Shard(0)]), ranks.with_local(made, other)
        assert ranks.local_of(twin) is other and twin.dtype == other.dtype
        assert getattr(twin, ranks.SPEC) == getattr(stock, ranks.SPEC)
        assert hash(getattr(twin, ranks.SPEC)) == hash(getattr(stock, ranks.SPEC))
    assert made._spec == DTensor.from_local(local, line, [Shard(0)])._spec


def test_another_type_keeps_the_order_of_shards(ranks, grid):
    made = DTensor.from_local(filled(1), grid, [Shard(0)] * 2)
    if not hasattr(made._spec, "shard_order"):
        pytest.skip("this release has one order")
    assert ranks.is_in_usual_order(made)
    order = made._spec.shard_order = (made._spec.shard_order[0]._replace(mesh_dims=(1, 0)),)
    assert ranks.with_local(made, filled(1).half())._spec.shard_order == order
    assert not ranks.is_in_usual_order(made)


def test_a_result_that_is_coming_is_waited_for(ranks, collectives, job):
    finish = mock.Mock()
    work = collectives.Work(finish)
    with collectives.intercepting(lambda _: work):
        awaited = functional.all_reduce(filled(1), "sum", dist.group.WORLD)
    assert ranks.is_awaited_class(type(awaited)) and not finish.called
    assert type(ranks.local_of(awaited)) is torch.Tensor and finish.called


def test_a_result_that_was_left_can_be_forgotten(ranks, collectives, job):
    finish = mock.Mock()
    work = collectives.Work(finish)
    with collectives.intercepting(lambda _: work):
        awaited = functional.all_reduce(filled(1), "sum", dist.group.WORLD)
    ranks.forget_work(awaited.elem)
    assert finish.called


def test_placements_are_made_again(ranks, line):
    (norm,) = torch.linalg.vector_norm(
        DTensor.from_local(filled(1), line, [Shard(0)]), 3
    ).placements
    strided = placement_types._StridedShard(1, split_factor=2)
    for placement in (Replicate(), Shard(1), Partial("max"), strided, norm):
        made = ranks.new_placement(*ranks.placement_parts(placement))
        assert type(made) is type(placement) and made == placement
    table = DTensor.from_local(torch.ones(2, 3), line, [Shard(0)])
    words = DTensor.from_local(torch.tensor([1]), line, [Replicate()])
    (masked,) = nn.functional.embedding(words, table).placements
    assert masked.is_partial() and ranks.placement_parts(masked) is None


def test_dtensors_tables_have_what_is_registered(ranks, job):
    def operators():
        return {operator for table in ranks.dtensor_tables().values() for operator in table}

    handlers = ranks.dtensor_tables()["handlers"]
    with loss_parallel():
        assert torch.ops.aten.nll_loss_forward.default in handlers
    assert torch.ops.aten.nll_loss_forward.default not in handlers
    assert {torch.ops.aten.mm.default, torch.ops.aten.sin.default} <= operators()
    library = torch.library.Library("distributed_compat_cases", "FRAGMENT")
    library.define("own(Tensor x) -> Tensor")
    own = torch.ops.distributed_compat_cases.own.default
    with mock.patch.dict(ranks.dtensor_tables()["strategies"]):
        register_sharding(own)(list)
        assert own in operators()


def test_context_parallelisms_options_are_switches(ranks, job, monkeypatch):
    attention = importlib.import_module("torch.distributed.tensor.experimental._attention")
    before = ranks.dtensor_switches()
    monkeypatch.setattr(attention._cp_options, "enable_load_balance", False)
    assert ranks.dtensor_switches() != before


def test_implicit_replication_is_a_switch(ranks, job):
    before = ranks.dtensor_switches()
    with implicit_replication():
        assert ranks.dtensor_switches() != before
    assert ranks.dtensor_switches() == before


@pytest.fixture
def generator(job, monkeypatch):
    """Stands for a GPU's generator, as a seed and an offset. Nothing may use the GPU itself."""
    state = torch.zeros(2, dtype=torch.int64)
    for name, function in {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "get_rng_state": lambda *_: state.clone().view(torch.uint8),
        "set_rng_state": lambda new, *_: state.copy_(new.view(torch.int64)),
    }.items():
        monkeypatch.setattr(torch.cuda, name, function)
    # Before 2.10 a new tracker reads the state through the GPU.
    tracker = "torch.distributed.tensor._random.OffsetBasedRNGTracker"
    monkeypatch.setattr(f"{tracker}._get_device_state", lambda _: None)
    return state


def test_a_shards_draw_moves_the_generator_on_the_host(ranks, line, generator):
    gpu, on_draw = torch.device("cuda"), mock.Mock()
    spec = DTensor.from_local(filled(1, 8), line, [Shard(0)])._spec
    assert ranks.draw_tracker(torch.device("cpu")) is None
    tracker, usual = ranks.draw_tracker(gpu), ranks.dtensor_switches()
    random = torch.distributed.tensor._random
    with ranks.drawing_on_mesh(tracker, on_draw), random._rng_tracker._distribute_region(spec):
        assert generator[1] == 8
    assert generator[1] == 32 and on_draw.called and not ranks.has_drawn_on_mesh()
    ranks.begin_drawing_on_mesh(gpu)
    assert ranks.has_drawn_on_mesh() and ranks.dtensor_switches() == usual
    ranks.draw_tracker(gpu).distribute_region_enabled = False
    assert ranks.dtensor_switches() != usual


@needs_cuda
def test_a_dtensor_draws_as_usual_with_no_collective(ranks, collectives, job):
    mesh = dist.DeviceMesh.from_group(dist.group.WORLD, "cuda")
    ones, on_draw = DTensor.from_local(torch.ones(64, device="cuda"), mesh, [Shard(0)]), mock.Mock()

    def draw():
        torch.manual_seed(0)
        with noting_collectives(collectives) as seen:
            values = torch.rand_like(ones).to_local().tolist()
        return len(seen), values, torch.cuda.get_rng_state().tolist()

    with ranks.drawing_on_mesh(ranks.draw_tracker(ones.device), on_draw):
        count, *ours = draw()
    assert count == 0 and on_draw.called and not ranks.has_drawn_on_mesh()
    assert draw() == (1, *ours) and ranks.has_drawn_on_mesh()


# FSDP


@pytest.fixture
def gathering(collectives, job):
    """Fills each gather and each reduction from this rank's own values."""
    done = collectives.Work(tuple)

    def fill(one):
        for target, source in zip(one.outputs, one.inputs, strict=False):
            target.detach().copy_(source.flatten().repeat(4)[: target.numel()].view(target.shape))
        return done

    with collectives.intercepting(fill):
        yield


def sharded(mesh, **options):
    """Five rows don't divide among the ranks, so FSDP pads them."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 8), nn.Linear(8, 4))
    for module in (model[0], model[1], model):
        fully_shard(module, mesh=mesh, **options)
    return model


def train(model):
    """Returns this rank's part of each gradient."""
    model.zero_grad()
    model(torch.ones(2, 3)).float().square().sum().backward()
    return [one.grad.to_local().tolist() for one in model.parameters()]


def reached(fsdp, states):
    """Each of FSDP's own objects that has attributes, whether a key follows it or not."""
    found, waiting = {}, list(states)
    while waiting:
        value = waiting.pop()
        if type(value) is list:
            waiting += value
        elif fsdp.is_own(value) and hasattr(value, "__dict__") and id(value) not in found:
            found[id(value)] = value
            waiting += vars(value).values()
    return list(found.values())


def contents(fsdp, states, names_of):
    """What those objects hold in the chosen attributes, by identity."""

    def identify(value):
        if isinstance(value, dict | list | set):
            return list(map(id, value))
        return value if type(value) in (bool, int, float, str, type(None)) else id(value)

    return {
        (type(one).__name__, id(one), name): identify(vars(one)[name])
        for one in reached(fsdp, states)
        for name in names_of(one)
    }


@pytest.fixture(params=["plain", "hybrid", "resharded_to_two"])
def any_sharded(request, grid, line, gathering):
    if request.param == "resharded_to_two":
        # Only a weight that divides evenly can be resharded.
        model = nn.Sequential(nn.Linear(3, 8), nn.Linear(8, 4))
        fully_shard(model[0], mesh=line, reshard_after_forward=2)
        return fully_shard(model, mesh=line)
    if request.param == "hybrid":
        return sharded(grid, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    return sharded(line)


def test_fsdps_states_are_found(fsdp, line):
    model = sharded(line)
    states = fsdp.states_of([model, model[0], nn.Linear(1, 1)])
    assert states == [fully_shard.state(one) for one in (model, model[0], model[1])]
    assert all(map(fsdp.is_state, states)) and not fsdp.is_state(model) and not fsdp.is_own(model)
    kinds = {type(one).__name__ for one in reached(fsdp, states)}
    assert {"FSDPState", "FSDPParamGroup", "FSDPParam"} <= kinds


def test_fsdps_objects_are_machinery_and_a_sharded_module_is_not(compat, fsdp, line):
    def is_machinery(value):
        file = Path(inspect.getfile(type(value))).relative_to(Path(torch.__file__).parent)
        return str(file).startswith(compat.MACHINERY_FILES)

    model = sharded(line)
    assert all(map(is_machinery, reached(fsdp, fsdp.states_of([model]))))
    assert not is_machinery(model)


def test_fsdp_gathers_from_the_padded_tensors(compat, fsdp, ranks, line, gathering):
    model = sharded(line)
    pairs = fsdp.settle(fsdp.states_of([model]))
    assert {id(one) for one, _ in pairs} == set(map(id, model.parameters()))
    for parameter, padded in pairs:
        local = ranks.local_of(parameter)
        assert local.data_ptr() == padded.data_ptr()
        assert compat.base_of(local) is compat.base_of(padded) is None
        padded.detach().fill_(1)
    assert model(torch.ones(1, 3)).tolist() == [[8 * (5 * (3 + 1) + 1) + 1] * 4]
    assert not isinstance(model[2].weight, DTensor)
    fsdp.reshard(fsdp.states_of([model]))
    assert isinstance(model[2].weight, DTensor)


def test_a_pass_changes_none_of_fsdps_settings(fsdp, any_sharded):
    """So whatever one pass leaves for the next has a name that the patterns match."""
    fsdp.settle(states := fsdp.states_of([any_sharded]))
    before = contents(fsdp, states, fsdp.settings_of)
    train(any_sharded)
    assert contents(fsdp, states, fsdp.settings_of) == before
    any_sharded(torch.ones(2, 3))
    fsdp.reshard(states)
    assert contents(fsdp, states, fsdp.settings_of) == before


def test_two_like_models_have_the_same_numbers_for_settings(fsdp, line):
    def numbers(model):
        fsdp.settle(states := fsdp.states_of([model]))
        values = (vars(o)[name] for o in reached(fsdp, states) for name in fsdp.settings_of(o))
        return [one for one in values if type(one) is int]

    assert numbers(sharded(line)) == numbers(sharded(line))


FSDP_CHANGES = {
    "last_backward": lambda model: model.set_is_last_backward(False),
    "sync": lambda model: model.set_requires_gradient_sync(False),
    "all_reduce": lambda model: model.set_requires_all_reduce(False),
    "after_forward": lambda model: model[0].set_reshard_after_forward(False),
    "after_backward": lambda model: model.set_reshard_after_backward(False),
    "forward_prefetch": lambda model: model.set_modules_to_forward_prefetch([model[1]]),
    "backward_prefetch": lambda model: model.set_modules_to_backward_prefetch([model[0]]),
    "hook": lambda model: model.set_all_reduce_hook(print),
    "factor": lambda model: model.set_gradient_divide_factor(8),
    "sum": lambda model: model.set_force_sum_reduction_for_comms(True),
    "unshard": lambda model: model.set_unshard_in_backward(False),
}


@pytest.mark.parametrize("change", FSDP_CHANGES)
def test_a_change_to_fsdp_is_a_setting(fsdp, line, change):
    model = sharded(line)
    model.set_gradient_divide_factor(2)
    fsdp.settle(states := fsdp.states_of([model]))
    before = contents(fsdp, states, fsdp.settings_of)
    with fsdp.first_call(states) as changed:
        FSDP_CHANGES[change](model)
        assert contents(fsdp, states, fsdp.settings_of) != before
    assert changed and contents(fsdp, states, fsdp.settings_of) == before


def test_a_first_call_finds_nothing_of_an_earlier_one(fsdp, any_sharded):
    def tensors():
        values = [value for one in reached(fsdp, states) for value in vars(one).values()]
        leaves = torch.utils._pytree.tree_leaves(values)
        return {id(one) for one in leaves if isinstance(one, torch.Tensor | torch.cpu.Event)}

    fsdp.settle(states := fsdp.states_of([any_sharded]))
    at_first, gradients = tensors(), train(any_sharded)
    any_sharded(torch.ones(2, 3))
    fsdp.reshard(states)
    before = contents(fsdp, states, vars)
    assert tensors() > at_first
    with fsdp.first_call(states) as changed:
        assert tensors() == at_first and train(any_sharded) == gradients
        any_sharded(torch.ones(2, 3))
    assert not changed and contents(fsdp, states, vars) == before
    assert train(any_sharded) == gradients


def test_a_first_call_that_fails_leaves_nothing(fsdp, line, gathering):
    model = sharded(line)
    fsdp.settle(states := fsdp.states_of([model]))
    gradients, before = train(model), contents(fsdp, states, vars)
    with (
        model[1].register_forward_pre_hook(mock.Mock(side_effect=ZeroDivisionError)),
        pytest.raises(ZeroDivisionError),
        fsdp.first_call(states),
    ):
        train(model)
    assert contents(fsdp, states, vars) == before and train(model) == gradients


def test_a_first_call_shares_a_groups_set_with_its_hooks(fsdp, line, gathering):
    """The set has those of the group's layers that have yet to run."""
    model = nn.Sequential(nn.Linear(2, 4), nn.Linear(4, 4), nn.Linear(4, 4))
    fully_shard([model[0], model[1]], mesh=line)
    fsdp.settle(states := fsdp.states_of([fully_shard(model, mesh=line)]))
    with fsdp.first_call(states):
        model[0](filled(1))
        assert states[1]._modules_to_run_forward == {model[1]}
    assert not states[1]._modules_to_run_forward


@pytest.mark.parametrize("change", ["sync", "all_reduce"])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_gradients_that_fsdp_keeps_are_seen(fsdp, grid, gathering, change, dtype):
    model = sharded(grid, mp_policy=MixedPrecisionPolicy(dtype, torch.float32))
    states = fsdp.states_of([model])
    FSDP_CHANGES[change](model)
    assert not fsdp.has_unreduced(states)
    model(torch.ones(2, 3)).sum().backward()
    assert fsdp.has_unreduced(states)
    model.set_requires_gradient_sync(True)
    train(model)
    assert not fsdp.has_unreduced(states)


def test_fsdp_needs_the_rank_only_to_reshard_to_a_smaller_group(
    request, fsdp, collectives, any_sharded
):
    fsdp.settle(states := fsdp.states_of([any_sharded]))
    places = [place for state in states for place in fsdp.place_after_forward(state)]
    assert places == ([1] if "resharded" in request.node.name else [])
    with noting_places(collectives) as seen:
        train(any_sharded)
    assert not seen


def test_fsdps_own_allocator_is_named(fsdp, line):
    states = fsdp.states_of([model := sharded(line)])
    assert fsdp.own_allocator(states) is None
    model.set_allocate_memory_from_process_group_for_comm(True)
    assert fsdp.own_allocator(states) == "ProcessGroupAllocAllGather"


def test_fsdps_streams_are_listed(fsdp, grid, gathering):
    fsdp.settle(states := fsdp.states_of([model := sharded(grid)]))
    with mock.patch("torch.cpu.stream", wraps=torch.cpu.stream) as entered:
        train(model)
    used = {call.args[0] for call in entered.call_args_list} - {torch.cpu.current_stream()}
    assert len(used) == 4 and used == {*fsdp.streams_of(states)}


def test_fsdps_copies_can_be_made_one_by_one(fsdp, any_sharded, monkeypatch):
    kernels = []
    native = (torch.ops.fsdp, "chunk_cat_mixed_dtype")
    for holder, name in [(torch, "split_with_sizes_copy"), (torch, "_chunk_cat"), native]:
        if hasattr(holder, name):
            kernels.append(mock.Mock(wraps=getattr(holder, name)))
            monkeypatch.setattr(holder, name, kernels[-1])
    with fsdp.replacing_copies():
        gradients = train(any_sharded)
    assert not any(one.called for one in kernels) and train(any_sharded) == gradients
    used = {one for one in kernels if one.called}
    run = mock.Mock(side_effect=lambda stock, *args, **kwargs: stock(*args, **kwargs))
    with fsdp.replacing_copies(run):
        assert train(any_sharded) == gradients
    assert len(used) == 2 and {call.args[0] for call in run.call_args_list} == used


def test_fsdp_walks_arguments_in_the_known_files(fsdp, line, gathering):
    files = set()

    class Listed(dict):
        def items(self):
            for frame, _ in traceback.walk_stack(sys._getframe(1)):
                if not fsdp.is_its_code(frame) and fsdp.is_its_code(frame.f_back):
                    files.add(frame.f_code.co_filename)
                    break
            return super().items()

    class Layer(nn.Linear):
        def forward(self, given):
            return super().forward(given["x"])

    policy = MixedPrecisionPolicy(torch.bfloat16)
    fully_shard(Layer(2, 4), mesh=line, mp_policy=policy)(Listed(x=filled(1)))
    assert files and all(name.endswith(fsdp.TREE_FILES) for name in files)
    assert not fsdp.is_its_code(sys._getframe()) and not fsdp.is_its_code(None)


# DDP


def replicated(**options):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    model[0].bias.requires_grad = False
    return DistributedDataParallel(model, **options)


def test_ddp_has_its_settings(ranks, one_rank):
    ddp = replicated(bucket_cap_mb=2, find_unused_parameters=True)
    settings = [vars(ddp)[name] for name in ranks.DDP_SETTINGS]
    assert settings == [dist.group.WORLD, 2 << 20, True, False, set(), []]
    assert [vars(ddp)[name] for name in ranks.DDP_DEVICES] == [None, None, torch.device("cpu")]
    trainable = [one for one in ddp.parameters() if one.requires_grad]
    assert list(map(id, ranks.ddp_parameters(ddp))) == list(map(id, trainable))


def test_what_replaces_ddps_averaging_is_named(ranks, one_rank):
    in_backward = importlib.import_module("torch.distributed.optim")._apply_optimizer_in_backward
    changes = {
        "communication hook": lambda ddp: ddp.register_comm_hook(
            None, default_hooks.allreduce_hook
        ),
        "a communication": lambda ddp: ddp._register_builtin_comm_hook(
            dist.BuiltinCommHookType.ALLREDUCE
        ),
        "its buffers": lambda ddp: ddp._register_buffer_comm_hook(None, print),
        "Join": lambda ddp: Join([ddp]),
        "optimizer": lambda ddp: in_backward(torch.optim.SGD, [ddp.module[0].weight], {"lr": 1}),
    }
    if hasattr(DistributedDataParallel, manual := "require_manual_backward_finalization"):
        changes[manual] = lambda ddp: setattr(ddp, manual, True)
    for name, change in changes.items():
        ddp = replicated()
        assert ranks.ddp_obstacle(ddp) is None
        change(ddp)
        assert name in ranks.ddp_obstacle(ddp)
    with torch._dynamo.config.patch(optimize_ddp="python_reducer"):
        assert "python_reducer" in ranks.ddp_obstacle(replicated())
    model = nn.Linear(2, 2)
    delayed = DistributedDataParallel(
        model,
        delay_all_reduce_named_params=[("bias", model.bias)],
        param_to_hook_all_reduce=model.bias,
    )
    assert "delay_all_reduce" in ranks.ddp_obstacle(delayed)


@pytest.mark.parametrize("option", ["find_unused_parameters", "static_graph", "init_sync"])
def test_ddp_can_run_without_its_reducer(ranks, collectives, one_rank, option):
    ddp, on_forward = replicated(**{option: True}), mock.Mock()
    ranks.settle_ddp(ddp)
    before = dict(vars(ddp))
    with noting_collectives(collectives) as seen, ranks.without_reducer(ddp, on_forward):
        ddp(torch.rand(4, 2)).sum().backward()
        assert on_forward.call_count == 1 and {one.name for one in seen} == {"broadcast"}
        assert sum(one.outputs[0].numel() for one in seen) == 2 + 2 + 1
        with ddp.no_sync():
            ddp(torch.rand(4, 2)).sum().backward()
        assert on_forward.call_count == 1
        ddp(torch.rand(4, 2)).sum().backward()
    assert vars(ddp).keys() == before.keys()
    assert [name for name, value in before.items() if vars(ddp)[name] is not value] == []
    passed = []
    with collectives.intercepting(passed.append):
        ddp(torch.rand(4, 2)).sum().backward()
    assert "all_reduce" in {one.name for one in passed}


def test_ddps_broadcast_of_its_buckets_can_be_made_early(ranks, collectives, one_rank):
    ddp, seen = DistributedDataParallel(nn.Linear(2, 2)), []
    ddp(filled(1)).sum().backward()
    with collectives.intercepting(seen.append):
        ranks.rebuild_ddp_buckets(ddp)
        assert {one.name for one in seen} == {"broadcast"}
        seen.clear()
        ddp(filled(1))
    assert not seen


# One rank with no peers. These patches last, so the cases are one function, in a new process.


def play_a_rank_alone(folder):
    from megaaot.torch._compat import alone

    groups, broadcasts, may_save = [], [], mock.Mock(return_value=False)
    alone.fake_groups(1, 4, groups.append)
    dist.init_process_group("gloo")
    own, other = dist.new_group([1, 3]), dist.new_group([0, 2])
    dist.all_reduce(filled(1), group=own)
    dist.barrier()
    assert (dist.get_rank(), dist.get_world_size(), own.rank(), own.size()) == (1, 4, 0, 2)
    assert dist.get_backend() == dist.get_backend(own) == "gloo" and groups == [[], [1, 3], [0, 2]]

    def broadcast(objects, sender):
        broadcasts.append(sender)
        objects[:] = ["sent"]

    alone.replace_object_broadcast(broadcast)
    lists = [[None] for _ in range(4)]
    dist.broadcast_object_list(lists[0])
    dist.broadcast_object_list(lists[1], 2)
    dist.broadcast_object_list(lists[2], group=own, group_src=1)
    dist.broadcast_object_list(lists[3], group=other, group_src=0)
    assert broadcasts == [0, 2, 3, -1] and lists == [["sent"]] * 3 + [[None]]

    checkpoint = importlib.import_module("torch.distributed.checkpoint")
    checkpoint.save({"x": torch.arange(8.0)}, checkpoint_id=folder / "earlier", no_dist=True)
    savers = [lambda *args: torch.save(*args), lambda *args: saved_by_name(*args)]
    if importlib.util.find_spec("safetensors"):
        savers.append(importlib.import_module("safetensors.torch").save_file)
    alone.guard_checkpoints(may_save)
    assert all(importlib.util.find_spec(name.removesuffix(".")) for name in alone.COMPILERS)
    part = DTensor.from_local(filled(0), init_device_mesh("cpu", (4,)), [Shard(0)])
    checkpoint.load({"x": part}, checkpoint_id=folder / "earlier")
    assert part.to_local().tolist() == [2, 3]
    assert pickle.loads(pickle.dumps(part.to_local())).tolist() == [2, 3] and not may_save.called
    checkpoint.save({"x": part}, checkpoint_id=folder / "later")
    assert may_save.called and os.listdir(folder) == ["earlier"]
    torch.save({"x": filled(1)}, memory := io.BytesIO())
    with pytest.raises(AttributeError, match="no_checkpoint_is_saved"):
        torch.load(io.BytesIO(memory.getvalue()), weights_only=False)
    for may_save.return_value in (False, True):
        for save in savers:
            save({"x": filled(1)}, folder / "file")
            assert ((folder / "file").read_bytes() == memory.getvalue()) != may_save.return_value


def test_a_rank_can_be_played_alone(adapter, tmp_path):
    path = os.pathsep.join([str(Path(adapter.__file__).parents[1]), *sys.path])
    script = f"import {__name__} as cases; cases.play_a_rank_alone(cases.Path({str(tmp_path)!r}))"
    env = os.environ | {"PYTHONPATH": path, "MEGAAOT_ON_MISS": "error"}
    subprocess.run([sys.executable, "-B", "-c", script], env=env, check=True, timeout=300)
