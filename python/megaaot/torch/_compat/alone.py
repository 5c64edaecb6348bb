"""What has to be replaced in PyTorch for one process to play a rank with no peers. It all lasts."""

import functools
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from megaaot.torch._compat.release import find

_C10D = "torch.distributed.distributed_c10d"
_CHECKPOINT = "torch.distributed.checkpoint"
# A pickle of a name that doesn't exist, which the error of torch.load then shows.
_NO_CHECKPOINT = b"\x80\x02cmegaaot\nno_checkpoint_is_saved_under_record_ranks\n."
# How the names begin of the modules that keep compiled code on disk.
COMPILERS = (
    "torch._inductor.",
    "torch._dynamo.",
    "torch._functorch.",
    "torch.utils.cpp_extension.",
)

Function = Callable[..., Any]


def _rebind(stock: Function, replacement: Function) -> None:
    """Replaces it in every loaded module, since a script may have imported it by name already."""
    for module in list(sys.modules.values()):
        scope = getattr(module, "__dict__", {})
        for name in [name for name, value in list(scope.items()) if value is stock]:
            setattr(module, name, replacement)


def _wrap(path: str, wrapper: Function) -> None:
    """Has "module:name" call `wrapper(stock, arguments)`."""
    stock = find(path)
    signature = inspect.signature(stock)

    @functools.wraps(stock)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(stock, signature.bind(*args, **kwargs).arguments)

    _rebind(stock, wrapped)


def fake_groups(rank: int, size: int, on_group: Callable[[list[int]], None]) -> None:
    """Process groups then wait for no one, and keep the backend's name that they were asked for.
    `on_group` is told the ranks of each."""
    find("torch.testing._internal.distributed.fake_pg")  # which registers the backend
    scope, new_store = vars(find(_C10D)), find("torch.distributed:HashStore")

    def new_group(stock: Function, given: dict[str, Any]) -> Any:
        on_group(list(given["global_ranks_in_group"]))
        fake = {"backend": dist.Backend("fake"), "backend_options": None, "device_id": None}
        group, store = stock(**given | fake)
        if store is not None:
            scope["_world"].pg_map[group] = given["backend"], store
        return group, store

    _wrap(f"{_C10D}:_new_process_group_helper", new_group)
    scope["rendezvous"] = lambda *_, **__: iter([(new_store(), rank, size)])
    scope["_store_based_barrier"] = lambda *_, **__: None


def replace_object_broadcast(broadcast: Callable[[list[Any], int], None]) -> None:
    """`broadcast` is given the list, and the sender's rank in the job. A rank outside the group
    gives a copy and -1, so that it counts the same calls and keeps its own objects."""

    def wrapper(_: Function, given: dict[str, Any]) -> None:
        group: Any = given.get("group") or dist.group.WORLD
        place = given.get("group_src")
        if group == dist.GroupMember.NON_GROUP_MEMBER:
            return broadcast(list(given["object_list"]), -1)
        sender = (given.get("src") or 0) if place is None else dist.get_global_rank(group, place)
        return broadcast(given["object_list"], sender)

    _wrap(f"{_C10D}:broadcast_object_list", wrapper)


def _guard_safetensors(may_save: Callable[[], bool]) -> None:
    """Each of its modules, such as that for NumPy, imports these two from the package."""
    package = find("safetensors")
    to_bytes, to_file = package.serialize, package.serialize_file

    def serialize(*args: Any, **kwargs: Any) -> Any:
        return to_bytes(*args, **kwargs) if may_save() else _NO_CHECKPOINT

    def serialize_file(tensors: Any, filename: Any, *args: Any, **kwargs: Any) -> Any:
        if may_save():
            return to_file(tensors, filename, *args, **kwargs)
        return Path(filename).write_bytes(_NO_CHECKPOINT)

    _rebind(to_bytes, serialize)
    _rebind(to_file, serialize_file)


def guard_checkpoints(may_save: Callable[[], bool]) -> None:
    """Unless `may_save` says so, torch.save and safetensors then write a few bytes that can't be
    loaded, so that a script can still rename the file. A distributed checkpoint is never saved, and
    is loaded by this rank alone."""

    def save(stock: Function, given: dict[str, Any]) -> Any:
        # Pickling a tensor saves its storage, as a collective of objects and a data loader do.
        if torch.is_storage(given["obj"]) or may_save():
            return stock(**given)
        target = given["f"]
        is_path = isinstance(target, str | os.PathLike)
        return (Path(target).write_bytes if is_path else target.write)(_NO_CHECKPOINT)

    _wrap("torch.serialization:save", save)
    if importlib.util.find_spec("safetensors"):
        _guard_safetensors(may_save)

    def load(stock: Function, given: dict[str, Any]) -> Any:
        return stock(**given | {"no_dist": True})

    def save_nothing(*_: Any, **__: Any) -> Any:
        may_save()
        done: Future[None] = Future()
        done.set_result(None)
        return done

    _wrap(f"{_CHECKPOINT}.state_dict_loader:_load_state_dict", load)
    _wrap(f"{_CHECKPOINT}.state_dict_saver:_save_state_dict", lambda *_: save_nothing().result())
    executor = f"{_CHECKPOINT}._async_process_executor:_ProcessBasedAsyncCheckpointExecutor"
    find(executor).execute_save = save_nothing
