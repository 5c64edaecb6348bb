"""Gives a batch that was read ahead the form in which a step would get it.

The user's hooks for a batch's transfer often draw random numbers, perhaps from a generator that
can't be put back. So they are run `apart`, on the host, and only their results go to the GPU.
"""

from collections.abc import Iterator
from typing import Any

import torch

from megaaot._frameworks import foresight
from megaaot._frameworks.lightning.steps import is_lightnings
from megaaot._frameworks.on_host import HOST, place, tensors_of
from megaaot._frameworks.patching import replacing

_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


def _through_hooks(trainer: Any, batch: Any, loader_index: int, device: torch.device) -> Any:
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch, loader_index)
    return trainer.strategy.batch_to_device(batch, device, loader_index)


def _has_own_hooks(trainer: Any) -> bool:
    holders = (one for one in (trainer.lightning_module, trainer.datamodule) if one is not None)
    return not all(is_lightnings(holder, hook) for holder in holders for hook in _HOOKS)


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
        with replacing(module, _device=HOST):
            for batch in batches:
                yield _through_hooks(trainer, batch, loader_index, HOST)

    what = "the hooks for a loader's transfer can't be run on the host"
    found = source.read_or_give_up(on_host, what, "do their work in the dataset or in the step")
    if not found and is_whole:
        return source.every_kind()  # which refuses a short last batch
    known = tensors_of(seen)
    for batch in found:
        place(batch, known, module.device)
    return found
