"""Gives a batch that was read ahead the form in which a step would get it.

The user's hooks for a batch's transfer often draw random numbers, perhaps from a generator that
can't be put back. So they are run `apart`, on the host, and only their results go to the GPU.
"""

from collections.abc import Iterator
from typing import Any

import torch

from megaaot._frameworks import foresight
from megaaot._frameworks.lightning.steps import is_lightnings
from megaaot._frameworks.patching import replacing

_MOVER = "transfer_batch_to_device"
_HOOKS = ("on_before_batch_transfer", _MOVER, "on_after_batch_transfer")
_HOST = torch.device("cpu")


def _through_hooks(trainer: Any, batch: Any, loader_index: int, device: torch.device) -> Any:
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch, loader_index)
    return trainer.strategy.batch_to_device(batch, device, loader_index)


def _has_own_hooks(trainer: Any) -> bool:
    holders = (one for one in (trainer.lightning_module, trainer.datamodule) if one is not None)
    return not all(is_lightnings(holder, hook) for holder in holders for hook in _HOOKS)


def _to_device(module: Any, batch: Any, loader_index: int, seen: Any) -> Any:
    """With Lightning's own mover. A tensor stays on the host if its namesake in `seen` did."""
    mover = next(vars(one)[_MOVER] for one in reversed(type(module).__mro__) if _MOVER in vars(one))
    batch = mover(module, batch, module.device, loader_index)
    staying = {name for name, one in foresight.tensors_in(seen) if one.device != module.device}
    for name, tensor in foresight.tensors_in(batch):
        if name in staying:
            tensor.data = tensor.cpu()
    return batch


def moved(
    trainer: Any, source: foresight.Source, is_whole: bool, loader_index: int, seen: Any
) -> list[Any]:
    """The loader's usual batch, or one of every kind. There are none if the hooks can't run apart,
    and the loader then counts as a stream. `seen` is a batch that a step has been given."""
    module, batches = trainer.lightning_module, source.every_kind() if is_whole else source.usual
    if not batches or not _has_own_hooks(trainer):
        return [_through_hooks(trainer, one, loader_index, module.device) for one in batches]
    # A hook may use these, as one that normalizes does, and the copy can't reach the GPU.
    buffers = [(one, one.detach().cpu()) for one in module.buffers()]

    def on_host() -> Iterator[Any]:
        held = []  # Freeing their memory would call CUDA.
        for buffer, copy in buffers:
            held.append(buffer.data)
            buffer.data = copy
        with replacing(module, _device=_HOST):
            for batch in batches:
                yield _through_hooks(trainer, batch, loader_index, _HOST)

    what = "the hooks for a loader's transfer can't be run on the host"
    found = source.read_or_give_up(on_host, what, "do their work in the dataset or in the step")
    if not found and is_whole:
        return source.every_kind()  # which refuses a short last batch
    return [_to_device(module, one, loader_index, seen) for one in found]
