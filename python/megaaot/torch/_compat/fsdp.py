"""The insides of FSDP2: what it keeps of a model, and the copies that it makes.

Its classes gain attributes in most releases, so they are taken by a pattern and not from a list. An
unknown attribute counts as a setting, which can cost a miss and never a wrong result.
"""

import contextlib
import functools
import re
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from megaaot.torch import _compat
from megaaot.torch._compat.patches import replacing
from megaaot.torch._compat.ranks import LOCAL

_PACKAGE = "torch.distributed.fsdp._fully_shard"
_STATES = f"{_PACKAGE}._fsdp_state"
# PyTorch's files in which it walks through a layer's arguments and results.
TREE_FILES = ("/torch/utils/_pytree.py", "/torch/distributed/utils.py")

# What one pass leaves for the next.
_PASSING = re.compile(
    r"_events?$|^(all_gather|reduce_scatter|_all_reduce)_states?$|_result$|post_forward_(order|indices)"
    r"|^all_gather_outputs$|^_unsharded_(param|inner_tensors)$|^_sharded_post_forward_param"
)
# And what changes no result: places, names, caches, and links that a key would follow in circles.
_IDLE = re.compile(
    r"_stream$|_handle$|_fqn$|_mesh_rank$|^_?comm_ctx$|^all_states$|^_all_gather_output$"
    r"|^_extensions_data$|^unsharded_accumulated_grad$|^_partial_reduce_output|_uid$"
    r"|^_sharding_spec_by_dtype$|^_extension_.*layouts|^_all_gather_metadata$"
)
_CONTAINERS = (list, dict, set)


def states_of(modules: Iterable[torch.nn.Module]) -> list[Any]:
    """FSDP's states among these modules and their descendants, outermost first."""
    if _STATES not in sys.modules:
        return []
    state_of = sys.modules[_STATES]._get_module_fsdp_state
    # A step may name a layer before the model that holds it, and the first state becomes the root.
    trees = sorted(([*module.modules()] for module in modules), key=len, reverse=True)
    return list(dict.fromkeys(filter(None, (state_of(inner) for tree in trees for inner in tree))))


def _groups(states: Iterable[Any]) -> Iterator[Any]:
    for state in states:
        own = vars(state)
        yield from filter(None, own.get("_fsdp_param_groups") or [own.get("_fsdp_param_group")])


def _parameters(states: Iterable[Any]) -> Iterator[Any]:
    return (one for group in _groups(states) for one in group.fsdp_params)


def reshard(states: Iterable[Any]) -> None:
    """A forward pass with no backward leaves the outermost module's weights gathered, and a
    prefetch leaves a gather that the next forward pass would take up."""
    for group in _groups(states):
        if group._all_gather_result is not None:
            group.wait_for_unshard()
        group.reshard()


def settle(states: list[Any]) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Does what a first forward pass would. Returns each sharded parameter, with the padded tensor
    on the same memory from which FSDP gathers it."""
    for state in states:
        state._lazy_init()
    reshard(states)
    for one in _parameters(states):
        # A view would keep its old memory through its base, when the state moves.
        for holder, name in ((one, "_sharded_param_data"), (one.sharded_param, LOCAL)):
            if _compat.base_of(getattr(holder, name)) is not None:
                setattr(holder, name, getattr(holder, name).detach())
    return [(one.sharded_param, one._sharded_param_data) for one in _parameters(states)]


def is_own(value: object) -> bool:
    """Whether it is one of the objects in which FSDP keeps a model."""
    is_its_class = type(value).__module__.startswith(f"{_PACKAGE}._fsdp_")
    return is_its_class and not isinstance(value, torch.nn.Module)


def is_its_code(frame: Any) -> bool:
    return frame is not None and str(frame.f_globals.get("__name__")).startswith(_PACKAGE)


def is_state(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get(_STATES), "FSDPState", ()))


@functools.cache
def _is_setting(name: str) -> bool:
    return not (_PASSING.search(name) or _IDLE.search(name))


def settings_of(own: object) -> list[str]:
    """The attributes of one of those objects that decide what a pass does."""
    return list(filter(_is_setting, vars(own)))


def place_after_forward(state: Any) -> list[int]:
    """If it reshards to a smaller group after the forward pass, this rank's place in that."""
    infos = ((one.post_forward_mesh_info, one.mesh_info) for one in _groups([state]))
    return [after.shard_mesh_rank for after, usual in infos if after and after != usual]


def has_unreduced(states: Iterable[Any]) -> bool:
    """Whether it holds gradients that set_requires_gradient_sync(False) has kept from the ranks."""
    for group in _groups(states):
        if group._partial_reduce_output is not None:
            return True
        for one in group.fsdp_params:
            whole = vars(one).get("_unsharded_param")
            if one.unsharded_accumulated_grad is not None or (
                whole is not None and whole.grad is not None
            ):
                return True
    return False


def own_allocator(states: Iterable[Any]) -> str | None:
    """The class of a collective that takes its memory from NCCL, or symmetric memory."""
    calls = (c for one in _groups(states) for c in (one._all_gather_comm, one._reduce_scatter_comm))
    names = (type(call).__name__ for call in calls)
    return next((name for name in names if name.startswith(("SymmMem", "ProcessGroupAlloc"))), None)


def _objects(states: list[Any]) -> list[Any]:
    contexts = [one for state in states for one in (state._state_ctx, state._comm_ctx)]
    found = [*states, *contexts, *_groups(states), *_parameters(states)]
    return list({id(one): one for one in found}.values())


def streams_of(states: list[Any]) -> list[Any]:
    found = (v for one in _objects(states) for k, v in vars(one).items() if k.endswith("_stream"))
    return list(filter(None, found))


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.extend if type(container) is list else container.update)(contents)


def _is_same(new: Any, old: Any) -> bool:
    is_tensor = isinstance(new, torch.Tensor) or isinstance(old, torch.Tensor)
    return new is old or (not is_tensor and bool(new == old))


@contextlib.contextmanager
def first_call(states: list[Any]) -> Iterator[list[str]]:
    """Has a call find no tensor or event of an earlier one, and leave none, even if it raises.
    Afterwards, what it yields has the names of the settings that the call had left changed."""
    before = [(vars(one), dict(vars(one))) for one in _objects(states)]
    # These are refilled afterwards and not swapped for copies, since FSDP's hooks hold some too.
    values = (value for _, old in before for value in old.values())
    containers = [(one, one.copy()) for one in values if type(one) in _CONTAINERS]
    changed: list[str] = []
    for own, old in before:
        for name in filter(_PASSING.search, old):
            own[name] = type(old[name])() if type(old[name]) in _CONTAINERS else None
        own.pop("_unsharded_param", None)
    try:
        yield changed
        reshard(states)
        for own, old in before:
            settings = filter(_is_setting, old)
            changed += [name for name in settings if not _is_same(own.get(name), old[name])]
    finally:
        for one in _parameters(states):
            one._setattr_on_modules(one.sharded_param)
        for container, contents in (*before, *containers):
            _refill(container, contents)


def _split(stock: Any, whole: Any, sizes: Any, dim: int = 0, *, out: Any = None) -> Any:
    if out is None:
        return stock(whole, sizes, dim)
    for target, piece in zip(out, whole.split(sizes, dim), strict=True):
        target.copy_(piece)
    return None


def _chunk(stock: Any, tensors: Any, dim: int, num_chunks: int, *, out: Any = None) -> Any:
    """Row i of `out` gets chunk i of each tensor in turn, padded with zeros."""
    if out is None or dim != 0 or out.dim() != 2:
        return stock(tensors, dim, num_chunks, **({} if out is None else {"out": out}))
    widths = [-(-len(one) // num_chunks) * one.shape[1:].numel() for one in tensors]
    for one, place in zip(tensors, out.split(widths, 1), strict=True):
        flat, width = one.reshape(-1), place.shape[1]
        rows, rest = divmod(len(flat), width or 1)
        place[:rows].copy_(flat[: rows * width].view(rows, width))
        if rows < num_chunks:
            place[rows:].zero_()
            place[rows, :rest].copy_(flat[rows * width :])
    return out


def _overlay(stock: Any, **own: Any) -> types.ModuleType:
    """A module that has these attributes, and takes any other from `stock`."""
    made = types.ModuleType("torch")
    vars(made).update(own, __getattr__=functools.partial(getattr, stock))
    return made


def replacing_copies(run_stock: Any = None) -> contextlib.AbstractContextManager[None]:
    """FSDP's two kernels for many tensors upload tables of pointers, which a graph can't. Meanwhile
    each tensor is copied by itself, or else `run_stock` is given the kernel and its arguments."""

    def copies(holder: Any, **own: Any) -> dict[str, Any]:
        names = (name for name in own if hasattr(holder, name))
        return {n: functools.partial(run_stock or own[n], getattr(holder, n)) for n in names}

    # Only FSDP's module gets another `torch`, as Dynamo keeps tables of the real one's functions.
    other = _overlay(torch, **copies(torch, split_with_sizes_copy=_split, _chunk_cat=_chunk))
    # The newest releases copy the gradients with an operator that is written in C++.
    if native := copies(torch.ops.fsdp, chunk_cat_mixed_dtype=_chunk):
        vars(other)["ops"] = _overlay(torch.ops, fsdp=_overlay(torch.ops.fsdp, **native))
    return replacing(vars(sys.modules[f"{_PACKAGE}._fsdp_collectives"]), "torch", other)
