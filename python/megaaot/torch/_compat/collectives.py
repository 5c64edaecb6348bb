"""Steps in before c10d's kernels, and watches who asks for a rank's place in the job.

Every collective of FSDP2, DDP, DTensor and Inductor ends in one of those kernels, whether Python or
C calls it. A dispatch mode would miss some, and a graph must never be captured under one.
"""

import collections
import contextlib
import functools
import inspect
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from megaaot._errors import UsageError
from megaaot.torch import _compat
from megaaot.torch._compat import release
from megaaot.torch._compat.ranks import COORDINATES
from megaaot.torch._compat.release import find

_C10D = "torch.distributed.distributed_c10d"
_KEYS = ("CPU", "CUDA", "SparseCPU", "SparseCUDA")
_BEFORE_KERNELS = "BackendSelect"  # the dispatcher's last step before a device's kernel
_PREMULTIPLIED = 8  # as c10d numbers its reductions
_REDUCTIONS = {0: "sum", 1: "average", 2: "product", 3: "min", 4: "max", 8: "premultiplied_sum"}
_FUNCTIONAL_REDUCTIONS = {"sum": 0, "avg": 1, "product": 2, "min": 3, "max": 4}
# The kernels by plain names. Each has its outputs first, and then its inputs if those are others.
_NAMES = {
    **dict.fromkeys(["allreduce_", "allreduce_coalesced_"], "all_reduce"),
    **dict.fromkeys(["_allgather_base_", "allgather_into_tensor_coalesced_"], "all_gather"),
    **dict.fromkeys(["allgather_", "allgather_coalesced_"], "all_gather_list"),
    **dict.fromkeys(
        ["_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"], "reduce_scatter"
    ),
    "reduce_scatter_": "reduce_scatter_list",
    "alltoall_base_": "all_to_all",
    "alltoall_": "all_to_all_list",
    "recv_": "receive",
}

Kernel = Callable[..., Any]


class Collective(NamedTuple):
    """One call of a kernel. `outputs` and `inputs` are lists of tensors, or of lists of them."""

    name: str  # such as "all_reduce", "broadcast" or "barrier"
    group: Any
    outputs: list[Any]  # what it writes, or sends
    inputs: list[Any]  # empty if it works in place
    is_async: bool
    peer: int  # the root, or the other end, by its place in the group
    reduction: str | None  # as megaaot_aot.h names it, or None if it is bitwise or unknown
    factor: Any  # of a premultiplied sum: a number or a tensor, or None if it isn't known
    counts: tuple[list[int], list[int]]  # of an all-to-all's rows to each rank, and from each


class Work(dist.Work if dist.is_available() else object):  # type: ignore[misc]
    """Waiting for it calls `finish`. C holds it without its Python, so its maker must keep it."""

    def __init__(self, finish: Callable[[], object], result: Any = None) -> None:
        super().__init__()
        self._finish, self._result = finish, result

    def wait(self, timeout: Any = None) -> bool:
        self._finish()
        return True

    is_completed = wait

    def get_future(self) -> Any:
        self._finish()
        future: Any = torch.futures.Future()
        future.set_result(self._result and self._result())
        return future


Handler = Callable[[Collective], Work | None]  # None leaves it to the handler before, or to c10d

_thread = threading.local()
# Each with the thread that it serves, or None for all.
_handlers: list[tuple[Handler, int | None]] = []
# Another thread may still be entering a kernel as it is taken away, so each is kept a while. An
# item has the kernels that were taken away together, and the time of that.
_retired: collections.deque[tuple[float, list[Any]]] = collections.deque()
_RETIRED_SECONDS = 60


def _is_for(owner: int | None) -> bool:
    """A data loader's or a checkpoint's thread isn't the step's. Autograd's are not from Python."""
    thread = threading.current_thread()
    return owner in (None, thread.ident) or "Dummy" in type(thread).__name__


def _reduction(boxed: Any) -> tuple[int | None, Any]:
    """Its number and its factor. A kernel can't read the factor, nor in 2.9 the number, so those
    are noted on the way to it."""
    noted, factor = vars(_thread).pop("reduction", (None, None))
    number = boxed.op() if hasattr(boxed, "op") else noted
    return number, factor if number == _PREMULTIPLIED else None


def _decode(name: str, given: dict[str, Any]) -> Collective:
    (_, outputs), (second, inputs), *_ = given.items()
    lists = [one if isinstance(one, list) else [one] for one in (outputs, inputs)]
    number, factor = _reduction(given["reduce_op"]) if "reduce_op" in given else (0, None)
    group = dist.ProcessGroup.unbox(given["process_group"])
    if name == "gather_into_tensor_" and outputs.is_contiguous():
        # It is a gather into the rows of one tensor, which is empty except on the root.
        name = "gather_"
        lists[0] = [list(outputs.view(group.size(), *inputs.shape))] if outputs.numel() else []
    return Collective(
        name=_NAMES.get(name, name.strip("_")),
        group=group,
        outputs=lists[0],
        inputs=lists[1] if second.startswith("input") else [],
        is_async=given.get("async_op", True),
        peer=next((given[key] for key in ("root_rank", "dst", "src") if key in given), 0),
        reduction=None if number is None else _REDUCTIONS.get(number),
        factor=factor,
        counts=(given.get("input_split_sizes", []), given.get("output_split_sizes", [])),
    )


def _remaining(keys: Any) -> Any:
    """The keys that lead on to c10d's own kernel. It must be reached by a redispatch, which lets go
    of the GIL. The kernel takes a lock under which gloo's threads wait for the GIL, to free a
    tensor."""
    kinds = torch._C.DispatchKey
    later = torch._C._dispatch_keyset_full_after(getattr(kinds, _BEFORE_KERNELS))
    # PyTorch counts Python's dispatcher among the later keys, though it has been passed.
    return (keys & later).remove(kinds.PythonDispatcher)


def _kernel(operator: Any, devices: list[str], keys: Any, *args: Any) -> Any:
    """Offers a collective to the handlers, if it is for one of the dispatch keys in `devices`."""
    schema, keys = operator._schema, _remaining(keys)
    if keys.highestPriorityTypeId().name in devices:
        given = dict(zip((one.name for one in schema.arguments), args, strict=False))
        collective = _decode(schema.name.removeprefix("c10d::"), given)
        for handler, owner in reversed(_handlers):
            if _is_for(owner) and (work := handler(collective)) is not None:
                return (None, work.boxed(), (args[0], work.boxed()))[len(schema.returns)]
    return operator.redispatch(keys, *args)


def _noting_kernel(operator: Any, position: int, keys: Any, *args: Any) -> Any:
    """Goes around a functional collective, whose argument at `position` names its reduction."""
    _thread.reduction = _FUNCTIONAL_REDUCTIONS.get(args[position]), None
    try:
        return operator.redispatch(_remaining(keys), *args)
    finally:
        vars(_thread).pop("reduction", None)


def _operators_with(space: str, argument: str) -> Iterator[tuple[str, Any, int]]:
    """Yields the name, the operator and the argument's position, for each that takes it."""
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith(f"{space}::"):
            word, _, overload = name.partition("::")[2].partition(".")
            operator = getattr(getattr(getattr(torch.ops, space), word), overload or "default")
            names = [one.name for one in operator._schema.arguments]
            if argument in names:
                yield name, operator, names.index(argument)


@functools.cache
def _kernels() -> dict[str, Kernel]:
    found: dict[str, Kernel] = {}
    for name, operator, _ in _operators_with("c10d", "process_group"):
        has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, name)
        if devices := list(filter(has_kernel, _KEYS)):
            found[name] = functools.partial(_kernel, operator, devices)
    if release.number() < (2, 10):
        for name, operator, position in _operators_with("_c10d_functional", "reduce_op"):
            found[name] = functools.partial(_noting_kernel, operator, position)
    return found


@contextlib.contextmanager
def _assigning(kind: type, name: str, value: Any) -> Iterator[None]:
    before = vars(kind).get(name)
    setattr(kind, name, value)
    try:
        yield
    finally:
        delattr(kind, name) if before is None else setattr(kind, name, before)


def _noting_reduction(own: Any) -> property:
    """Notes a reduction as a collective's options get it."""

    def assign(options: Any, reduction: Any) -> None:
        own.__set__(options, reduction)
        is_whole = type(reduction) is dist.ReduceOp
        factor = reduction.__getstate__()[1] if is_whole else None
        _thread.reduction = int(reduction.op if is_whole else reduction), factor

    return property(own.__get__, assign)


def _retire(kernels: list[Any]) -> None:
    now = time.monotonic()
    _retired.append((now, kernels))
    while _retired[0][0] < now - _RETIRED_SECONDS:
        _retired.popleft()


@contextlib.contextmanager
def _overriding() -> Iterator[None]:
    _compat.leave_alone([one.__code__ for one in (_kernel, _noting_kernel, _remaining)])
    overrides = {one: torch.library.Library(one, "IMPL") for one in ("c10d", "_c10d_functional")}
    register = inspect.unwrap(torch.library.Library.impl)
    with contextlib.ExitStack() as undo:
        undo.callback(vars(_thread).pop, "reduction", None)
        for library in overrides.values():
            undo.callback(library._destroy)
        for name, kernel in _kernels().items():
            library = overrides[name.partition("::")[0]]
            register(library, name, kernel, _BEFORE_KERNELS, with_keyset=True)
        undo.callback(_retire, [torch.library.get_kernel(n, _BEFORE_KERNELS) for n in _kernels()])
        for word in ("Allreduce", "AllreduceCoalesced", "Reduce", "ReduceScatter"):
            options = find(f"{_C10D}:{word}Options")
            own = vars(options)["reduceOp"]
            undo.enter_context(_assigning(options, "reduceOp", _noting_reduction(own)))
        yield


@contextlib.contextmanager
def intercepting(handler: Handler, every_thread: bool = False) -> Iterator[None]:
    """Meanwhile each collective goes to the handler first, also from a backward pass."""
    with contextlib.nullcontext() if _handlers else _overriding():
        _handlers.append((handler, None if every_thread else threading.get_ident()))
        try:
            yield
        finally:
            _handlers.pop()


def _refuse_batch(*_: Any) -> None:
    raise UsageError(
        "the step has a compiled or functional batch of sends and receives, which can't be "
        "recorded; call torch.distributed.batch_isend_irecv outside torch.compile"
    )


@contextlib.contextmanager
def _refusing_native_batches() -> Iterator[None]:
    """The newest releases have an operator that coalesces in C++, where it can't be replaced. The
    step would wait for the backend's empty batch, and not for the messages."""
    with contextlib.ExitStack() as undo:
        if hasattr(torch.ops._c10d_functional, "batch_p2p_ops"):
            _compat.leave_alone([_refuse_batch.__code__])
            overrides = torch.library.Library("_c10d_functional", "IMPL")
            undo.callback(overrides._destroy)
            register = inspect.unwrap(torch.library.Library.impl)
            for key in ("CPU", "CUDA"):
                register(overrides, "batch_p2p_ops", _refuse_batch, key)
        yield


@contextlib.contextmanager
def replacing_coalescing(end: Callable[[], Work]) -> Iterator[None]:
    """Coalescing's start and end don't pass through a kernel. `end` stands for all between them."""
    with (
        _assigning(dist.ProcessGroup, "_start_coalescing", lambda *_: None),
        _assigning(dist.ProcessGroup, "_end_coalescing", lambda *_: end()),
        _refusing_native_batches(),
    ):
        yield


def asks_for_sync_batch_norm(frame: FrameType) -> torch.Tensor | None:
    """If the frame is SyncBatchNorm's forward pass, its input."""
    is_own = frame.f_globals.get("__name__") == "torch.nn.modules._functions"
    return frame.f_locals.get("input") if is_own else None


# Who asks for the rank

# These use it for a log or a cache's name. FSDP's gather uses it to choose the piece that is in
# place, and the loader moves that piece on any other rank.
_IDLE_ASKERS = ("torch._logging.", "torch._dynamo.pgo.", "megaaot.torch.", "logging.")
_IN_PLACE_GATHER = "torch.distributed.fsdp._fully_shard._fsdp_collectives.foreach_all_gather"

Place = Callable[[Any], None]  # is told of a group, or of (a mesh, one of its dimensions)


class _Coordinates(Sequence[int]):
    """A mesh's coordinates. Most who ask for them only see that there are some."""

    def __init__(self, mesh: Any, values: Any, note: Place) -> None:
        self._mesh, self._values, self._note = mesh, values, note

    def __len__(self) -> int:
        return len(self._values)

    def __getitem__(self, index: Any) -> Any:
        chosen = range(len(self))[index]
        for dimension in chosen if isinstance(chosen, range) else [chosen]:
            self._note((self._mesh, dimension))
        return self._values[index]

    def __eq__(self, other: object) -> bool:
        return bool(self[:] == other)

    def __hash__(self) -> int:
        return hash(tuple(self[:]))

    def __repr__(self) -> str:
        return repr(self[:])


def _note_asker(group: Any, note: Place) -> None:
    """Under get_rank(group) it is only the place in that group which comes out."""
    frame: FrameType | None = sys._getframe(2)
    while frame and frame.f_globals.get("__name__") in (_C10D, "torch.distributed.c10d_logger"):
        if frame.f_code.co_name == "get_rank":
            group = frame.f_locals["group"] or group
        frame = frame.f_back
    if frame:
        asker = f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}"
        if asker != _IN_PLACE_GATHER and not asker.startswith(_IDLE_ASKERS):
            note(group)


def _watching_mesh_ranks(mesh_class: type, note: Place) -> contextlib.AbstractContextManager[None]:
    """`mesh["tp"].mesh` has the ranks of this rank's own row. From 2.10 a read of it asks for the
    rank. In 2.9 it is a plain attribute, which PyTorch itself reads for the mesh's shape."""

    def read(mesh: Any) -> Any:
        if "mesh" not in vars(mesh):
            raise AttributeError("mesh")
        is_pytorchs = str(sys._getframe(1).f_globals.get("__name__")).startswith("torch.")
        if not is_pytorchs and vars(mesh)["mesh"].numel() < dist.get_world_size():
            _note_asker(dist.group.WORLD, note)
        return vars(mesh)["mesh"]

    if "mesh" in vars(mesh_class):
        return contextlib.nullcontext()
    _compat.leave_alone([read.__code__])
    watched = property(read, lambda mesh, ranks: vars(mesh).update(mesh=ranks))
    return _assigning(mesh_class, "mesh", watched)


@contextlib.contextmanager
def watching_places(note: Place, is_compiling: Callable[[], bool]) -> Iterator[None]:
    """Meanwhile `note` hears of each read of this rank's place. A compiler may skip its reads by
    way of a cache, so there a mere look at a mesh counts for all its dimensions."""
    name, mesh_class = COORDINATES, find("torch.distributed.device_mesh:DeviceMesh")
    registry = find(f"{_C10D}:_World")
    own_rank, own_members = dist.ProcessGroup.rank, vars(registry)["pg_group_ranks"].fget
    backend_class = find("torch._C._distributed_c10d:Backend")
    own_backend_rank = backend_class.rank

    def rank(group: Any) -> Any:
        _note_asker(group, note)
        return own_rank(group)

    def backend_rank(backend: Any) -> Any:
        _note_asker(dist.group.WORLD, note)
        return own_backend_rank(backend)

    def members(world: Any) -> Any:
        _note_asker(dist.group.WORLD, note)
        return own_members(world)

    def coordinates(mesh: Any) -> Any:
        if name not in vars(mesh):
            raise AttributeError(name)
        values = vars(mesh)[name]
        watched = values and _Coordinates(mesh, values, note)
        return watched[:] if watched and is_compiling() else watched

    def assign(mesh: Any, values: Any) -> None:
        vars(mesh)[name] = values[:] if type(values) is _Coordinates else values

    _compat.leave_alone([one.__code__ for one in (rank, backend_rank, members, coordinates)])
    with (
        _assigning(dist.ProcessGroup, "rank", rank),
        _assigning(backend_class, "rank", backend_rank),
        _assigning(registry, "pg_group_ranks", property(members)),
        _assigning(mesh_class, name, property(coordinates, assign)),
        _watching_mesh_ranks(mesh_class, note),
    ):
        yield
