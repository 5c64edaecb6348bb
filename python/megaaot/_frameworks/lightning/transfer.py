"""Gives a batch that was read ahead the form in which a step would get it.

The user's hooks for a batch's transfer often draw random numbers, perhaps from a generator that
can't be put back. So they are run `apart`, on the host, and only their results go to the GPU.
"""

import contextlib
import io
import pickle
from collections.abc import Iterator
from typing import Any

import torch

from megaaot._frameworks import foresight
from megaaot._frameworks.lightning.steps import is_lightnings
from megaaot._frameworks.patching import replacing

_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_HOST = torch.device("cpu")


def _through_hooks(trainer: Any, batch: Any, loader_index: int, device: torch.device) -> Any:
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch, loader_index)
    return trainer.strategy.batch_to_device(batch, device, loader_index)


def _has_own_hooks(trainer: Any) -> bool:
    holders = (one for one in (trainer.lightning_module, trainer.datamodule) if one is not None)
    return not all(is_lightnings(holder, hook) for holder in holders for hook in _HOOKS)


def _tensors_of(batch: Any) -> list[torch.Tensor]:
    """Lists a batch's tensors. It pickles the batch, so that it finds those in any class."""
    found = []

    class Finder(pickle.Pickler):
        def persistent_id(self, one: Any) -> int | None:
            if not isinstance(one, torch.Tensor):
                return None
            found.append(one)
            return len(found)

    with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError):
        Finder(io.BytesIO()).dump(batch)
    return found


def _place(batch: Any, known: list[torch.Tensor], device: torch.device) -> None:
    """Moves each of the batch's tensors to the device of its counterpart in `known`, since a hook
    may leave some on the host. If the two lists differ in their types, all go to `device`."""
    tensors = _tensors_of(batch)
    is_alike = [one.dtype for one in tensors] == [one.dtype for one in known]
    for index, tensor in enumerate(tensors):
        tensor.data = tensor.to(known[index].device if is_alike else device)


def moved(
    trainer: Any, source: foresight.Source, is_whole: bool, loader_index: int, seen: Any
) -> list[Any]:
    """The loader's usual batch, or one of every kind. There are none if the hooks can't run apart,
    and the loader then counts as a stream. `seen` is a batch that a step has been given."""
    module, batches = trainer.lightning_module, source.every_kind() if is_whole else source.usual
    if not batches or not _has_own_hooks(trainer):
        return [_through_hooks(trainer, one, loader_index, module.device) for one in batches]
    # A hook may use these, as one that normalizes does, and the copy can't reach the GPU. Their
    # memory there is held on to, since freeing it would call CUDA.
    buffers = [(one, one.detach().cpu(), one.data) for one in module.buffers()]

    def on_host() -> Iterator[Any]:
        for buffer, copy, _ in buffers:
            buffer.data = copy
        with replacing(module, _device=_HOST):
            for batch in batches:
                yield _through_hooks(trainer, batch, loader_index, _HOST)

    what = "the hooks for a loader's transfer can't be run on the host"
    found = source.read_or_give_up(on_host, what, "do their work in the dataset or in the step")
    if not found and is_whole:
        return source.every_kind()  # which refuses a short last batch
    known = _tensors_of(seen)
    for batch in found:
        _place(batch, known, module.device)
    return found
