"""The private names of process groups, DTensors and DDP. Importing this imports none of those."""

import contextlib
import copy
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from megaaot.torch._compat.patches import replacing
from megaaot.torch._compat.release import find

_C10D = "torch.distributed.distributed_c10d"
_TENSOR = "torch.distributed.tensor"
_RANDOM = f"{_TENSOR}._random"

# How the names begin of the modules whose classes and functions serve several ranks.
MODULES = ("torch.distributed.", "torch._C._distributed")


def _loaded(module: str, name: str) -> Any:
    """None until that module has been imported."""
    return getattr(sys.modules.get(module), "__dict__", {}).get(name)


# Process groups


def world() -> Any:
    """The default process group, or None."""
    return dist.group.WORLD if dist.is_available() else None


def store() -> Any:
    """The key-value store through which the job's ranks met."""
    return find(f"{_C10D}:_get_default_store")()


def forget_work(tensor: torch.Tensor) -> None:
    """Waits for a functional collective that a call has left, or PyTorch would warn at exit."""
    torch.ops._c10d_functional.wait_tensor(tensor)


def groups() -> list[Any]:
    """Every process group that this rank is in."""
    return list(find(f"{_C10D}:_world.pg_map")) if world() else []


def patchable_modules() -> list[Any]:
    """The loaded modules that make FSDP's and DTensor's collectives, which libraries patch."""
    parts = ("api", "dispatch", "redistribute", "collective_utils", "random")
    names = [_C10D, "torch.distributed._functional_collectives", f"{_TENSOR}.placement_types"]
    names += [f"{_TENSOR}._{part}" for part in parts]
    fsdp_parts = ("state", "param", "param_group", "collectives")
    names += [f"torch.distributed.fsdp._fully_shard._fsdp_{part}" for part in fsdp_parts]
    return [sys.modules[name] for name in names if name in sys.modules]


# DTensors

LOCAL, SPEC = "_local_tensor", "_spec"  # a DTensor's attributes
COORDINATES = "_coordinate_on_dim"  # a mesh's


def is_dtensor_class(kind: type) -> bool:
    return kind is _loaded(f"{_TENSOR}._api", "DTensor")


def is_awaited_class(kind: type) -> bool:
    """Whether it is the class of a functional collective's result, which may still be coming."""
    return kind is _loaded("torch.distributed._functional_collectives", "AsyncCollectiveTensor")


def local_of(tensor: Any) -> torch.Tensor:
    """This rank's part of a DTensor, once it has come. Any other tensor is its own."""
    local = tensor._local_tensor if is_dtensor_class(type(tensor)) else tensor
    return local.trigger_wait() if is_awaited_class(type(local)) else local  # type: ignore[no-any-return]


def with_local(dtensor: Any, local: torch.Tensor) -> torch.Tensor:
    """A DTensor that is placed as this one is, on that very tensor."""
    spec = dtensor._spec
    if local.dtype != dtensor.dtype:
        # A copy also keeps the order in which the mesh's dimensions shard it.
        spec = copy.copy(spec)
        spec.tensor_meta = spec.tensor_meta._replace(dtype=local.dtype)
    return type(dtensor)(local, spec, requires_grad=False)  # type: ignore[no-any-return]


def new_dtensor(
    local: torch.Tensor, mesh: Any, placements: Any, shape: Any, strides: Any
) -> torch.Tensor:
    """As DTensor.from_local, but on that very tensor, and with no history."""
    specs = find(f"{_TENSOR}._dtensor_spec")
    form = specs.TensorMeta(torch.Size(shape), tuple(strides), local.dtype)
    spec = specs.DTensorSpec(mesh, tuple(placements), tensor_meta=form)
    return find(f"{_TENSOR}:DTensor")(local, spec, requires_grad=False)  # type: ignore[no-any-return]


# By class, the module and the constructor's arguments of each placement that can be made again.
_PLACEMENTS = {
    "Replicate": ("placement_types", ()),
    "Shard": ("placement_types", ("dim",)),
    "_StridedShard": ("placement_types", ("dim", "split_factor")),
    "Partial": ("placement_types", ("reduce_op",)),
    "_NormPartial": ("_ops._math_ops", ("norm_type",)),
}


def placement_parts(placement: Any) -> list[Any] | None:
    """Its class's name and its arguments. None if it keeps more, as an embedding's mask does."""
    name = type(placement).__name__
    if name not in _PLACEMENTS or not type(placement).__module__.startswith(_TENSOR):
        return None
    return [name, {key: getattr(placement, key) for key in _PLACEMENTS[name][1]}]


def is_in_usual_order(dtensor: Any) -> bool:
    """Whether its placements alone say how it lies on its mesh."""
    spec = dtensor._spec
    usual = type(spec)(spec.mesh, spec.placements, tensor_meta=spec.tensor_meta)
    names = ("shard_order", "use_strided_shard_as_shard_order")
    return all(getattr(spec, name, None) == getattr(usual, name, None) for name in names)


def new_placement(name: str, arguments: dict[str, Any]) -> Any:
    return find(f"{_TENSOR}.{_PLACEMENTS[name][0]}:{name}")(**arguments)


def dtensor_tables() -> dict[str, dict[Any, Any]]:
    """By operator, what DTensor runs in its place, as under loss_parallel, and how it shards it."""
    dispatcher = getattr(_loaded(f"{_TENSOR}._api", "DTensor"), "_op_dispatcher", None)
    if dispatcher is None:
        return {}
    propagator = dispatcher.sharding_propagator
    return {
        "handlers": dispatcher._custom_op_handlers,
        "strategies": propagator.op_strategy_funcs,
        "rules": propagator.op_to_rules,
        "single_dim_strategies": getattr(propagator, "op_single_dim_strategy_funcs", {}),
    }


_ATTENTIONS = ("_attention", "_context_parallel._attention")  # in older and newer releases


def dtensor_switches() -> tuple[object, ...]:
    """Whether plain tensors count as replicated, how DTensors draw random numbers, and the options
    of context parallelism unless they are the defaults."""
    kind, tracker = _loaded(f"{_TENSOR}._api", "DTensor"), _loaded(_RANDOM, "_rng_tracker")
    is_usual = tracker is None or (
        type(tracker).__module__ == _RANDOM and tracker.distribute_region_enabled
    )
    draws = "usual" if is_usual else (type(tracker).__name__, tracker.distribute_region_enabled)
    found = (_loaded(f"{_TENSOR}.experimental.{one}", "_cp_options") for one in _ATTENTIONS)
    changed = {repr(vars(one)) for one in found if one and vars(one) != vars(type(one)())}
    return bool(kind and kind._op_dispatcher._allow_implicit_replication), draws, *changed


def clear_dtensor_caches() -> bool:
    """Drops what DTensor has worked out on this thread, some of it from the rank's coordinates.
    Returns whether DTensor is in use at all."""
    kind = _loaded(f"{_TENSOR}._api", "DTensor")
    if kind is None or world() is None:
        return False
    holders = [one for name, one in list(sys.modules.items()) if name.startswith(_TENSOR)]
    for holder in (*holders, kind._op_dispatcher.sharding_propagator):
        for name, one in list(vars(holder).items()):
            if type(one) is dict and name.endswith("_cache"):
                one.clear()
            # In 2.9 a cache for each thread has no cache_clear of its own.
            cache = one.cache if type(one).__name__ == "LocalLRUCache" else one
            if hasattr(type(cache), "cache_clear"):
                cache.cache_clear()
    getattr(torch._C, "_clear_DTensor_sharding_propagator_cache", bool)()
    return True


def has_drawn_on_mesh() -> bool:
    """At a DTensor's first draw, PyTorch gives every rank the generator's state of rank 0."""
    return _loaded(_RANDOM, "_rng_tracker") is not None


def _new_tracker(device: torch.device) -> Any:
    """Its own constructor would copy the generator's state to a GPU that it picks by the rank."""
    kind = find(f"{_RANDOM}:OffsetBasedRNGTracker")
    tracker = kind.__new__(kind)
    find(f"{_RANDOM}:_RNGStateTracker").__init__(tracker, device)
    return tracker


def begin_drawing_on_mesh(device: torch.device) -> None:
    """Stands for that first draw, on ranks whose generators are alike already."""
    vars(find(_RANDOM))["_rng_tracker"] = _new_tracker(device)


def draw_tracker(device: torch.device) -> Any:
    """What gives each shard its own random numbers, or else a new one, or None if DTensors can have
    none."""
    if _RANDOM not in sys.modules or not world() or device.type != "cuda":
        return None
    return _loaded(_RANDOM, "_rng_tracker") or _new_tracker(device)


@contextlib.contextmanager
def drawing_on_mesh(tracker: Any, on_draw: Callable[[], None]) -> Iterator[None]:
    """Lets DTensors draw in a capture, and with no peers. PyTorch would send the generator's state
    through the GPU at each draw."""

    def shard_of(*args: Any) -> Any:
        on_draw()
        return type(tracker)._calc_shard_linear_idx(tracker, *args)

    with contextlib.ExitStack() as undo:
        if tracker is not None:
            own = {
                "_get_device_state": torch.cuda.get_rng_state,
                "_calc_shard_linear_idx": shard_of,
            }
            for name, replacement in own.items():
                undo.enter_context(replacing(vars(tracker), name, replacement))
            undo.enter_context(replacing(vars(find(_RANDOM)), "_rng_tracker", tracker))
        yield


# DDP

# What its reducer and Dynamo read, with no instruction that is traced.
DDP_SETTINGS = ("process_group", "bucket_bytes_cap", "find_unused_parameters", "static_graph")
DDP_SETTINGS += ("parameters_to_ignore", "_comm_hooks")  # type: ignore[assignment]
DDP_DEVICES = ("device_ids", "output_device", "device")  # these differ from rank to rank
_MANUAL_END = "require_manual_backward_finalization"  # only the newest releases have it


def ddp_obstacle(ddp: Any) -> str | None:
    """What it has that replaces its own averaging, if anything."""
    if ddp._delay_all_reduce_params:
        return "delay_all_reduce_named_params"
    in_backward = any(hasattr(one, "_in_backward_optimizers") for one in ddp._module_parameters)
    found = {
        "mixed_precision": ddp.mixed_precision is not None,
        "an optimizer in its backward pass": in_backward,
        "a communication hook": ddp._comm_hooks or ddp._get_ddp_logging_data().get("comm_hook"),
        "a hook for its buffers": hasattr(ddp, "buffer_hook"),
        "Dynamo's python_reducer": ddp._use_python_reducer,
        "a Join around it": ddp._join_config.enable,
        _MANUAL_END: getattr(ddp, _MANUAL_END, False),
    }
    return next((name for name, is_there in found.items() if is_there), None)


def settle_ddp(ddp: Any) -> None:
    """Does what its first forward pass would, so that the first and the later have one key."""
    if not ddp._lazy_init_ran:
        ddp._lazy_init()


def ddp_parameters(ddp: Any) -> list[torch.Tensor]:
    """Those whose gradients it averages."""
    return [one for one in ddp._module_parameters if one.requires_grad]


def rebuild_ddp_buckets(ddp: Any) -> None:
    """After its first real backward pass, DDP owes the ranks a broadcast. This makes it now."""
    ddp.reducer._rebuild_buckets()


class _Idle:
    """Has every method of a reducer or a logger, and does nothing in any but those it is given."""

    def __getattr__(self, _: str) -> Any:
        return lambda *_: False


@contextlib.contextmanager
def without_reducer(ddp: Any, on_forward: Any) -> Iterator[None]:
    """Meanwhile DDP averages nothing, and calls `on_forward` after each forward pass whose
    gradients it would."""
    reducer = _Idle()
    vars(reducer)["prepare_for_backward"] = lambda _: on_forward()

    def sync_buffers() -> None:
        """DDP's own also keeps the list, which a launch would then have to assign."""
        named = ddp.module.named_buffers()
        ddp._default_broadcast_coalesced([b for n, b in named if n not in ddp.parameters_to_ignore])

    own = {"reducer": reducer, "logger": _Idle(), "static_graph": False}
    with contextlib.ExitStack() as undo:
        for name, value in (own | {"_sync_buffers": sync_buffers}).items():
            undo.enter_context(replacing(vars(ddp), name, value))
        yield
