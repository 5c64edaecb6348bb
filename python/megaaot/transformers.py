"""Trains with Hugging Face's Trainer from recordings.

    trainer = Trainer(...)
    megaaot.transformers.enable(trainer)
    trainer.train()

Import this before any GPU work. docs/guide/transformers.md is the manual.
"""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

import megaaot.torch
from megaaot import UsageError
from megaaot._frameworks.options import Options
from megaaot._frameworks.patching import replacing
from megaaot._frameworks.trainer.run import Run

__all__ = ["enable"]

T = TypeVar("T")

_USE_DDP = "use one GPU or DDP"
# What can't be served, each with a test of the trainer and a cure.
_UNSERVED: list[tuple[str, Callable[[Any], object], str]] = [
    ("DeepSpeed", lambda t: t.is_deepspeed_enabled, _USE_DDP),
    ("FSDP", lambda t: t.is_fsdp_enabled, _USE_DDP),
    ("a model that is split over GPUs", lambda t: t.is_model_parallel, _USE_DDP),
    (
        "tensor, context or sequence parallelism",
        lambda t: t.get_tp_size() * t.get_cp_size() * t.get_sp_size() > 1,
        _USE_DDP,
    ),
    (
        "several GPUs in one process",
        lambda t: t.args.n_gpu > 1,
        "start it with torchrun, or choose one GPU with CUDA_VISIBLE_DEVICES",
    ),
    ("auto_find_batch_size", lambda t: t.args.auto_find_batch_size, "set the batch size yourself"),
    ("debug='underflow_overflow'", lambda t: "underflow_overflow" in t.args.debug, "turn it off"),
    (
        "an optimizer that steps during the backward pass",
        lambda t: t.args.optim.endswith(("lomo", "layerwise")),
        "choose another `optim`",
    ),
]
# The Trainer's own methods that the integration calls or replaces.
_USED = ("training_step", "prediction_step", "get_eval_dataloader")
_CONTEXT_SHARE = 0.05  # the most of a GPU's memory that is put down to its context


def _check(trainer: Any) -> None:
    for what, is_used, cure in _UNSERVED:
        if is_used(trainer):
            raise UsageError(f"megaaot can't record a Trainer with {what}; {cure}")


def _may_hold_garbage(model: torch.nn.Module) -> bool:
    """Whether more of the GPU is in use than this model and a context explain."""
    free, total = torch.cuda.mem_get_info()
    return total - free - sum(one.nbytes for one in model.parameters()) > _CONTEXT_SHARE * total


class _Train:
    """Takes the place of a trainer's `train`."""

    def __init__(self, trainer: Any, options: Options) -> None:
        self._trainer, self._options = trainer, options
        self._own: Any = trainer.train._own if isinstance(trainer.train, _Train) else trainer.train

    def _take_compiler(self, patches: contextlib.ExitStack) -> dict[str, Any] | None:
        """accelerate would call torch.compile at once, even if every step is a hit. So this turns
        that off, and returns its arguments."""
        plugin = self._trainer.accelerator.state.dynamo_plugin
        if plugin.backend == "NO" or plugin.use_regional_compilation:
            return None
        arguments: dict[str, Any] = plugin.to_kwargs()
        patches.enter_context(replacing(plugin, backend=type(plugin.backend).NO))
        return arguments

    def _spare_collection(self, patches: contextlib.ExitStack) -> None:
        """Trainer begins by collecting Python's garbage, to free what an earlier run left on the
        GPU. That takes as long as loading all the steps, so it is left out if nothing is there."""
        import accelerate.accelerator  # type: ignore[import-untyped]

        accelerator = self._trainer.accelerator
        own = accelerator.free_memory

        def free_memory(*objects: Any) -> Any:
            if objects or _may_hold_garbage(self._trainer.model):
                return own(*objects)
            with replacing(accelerate.accelerator, release_memory=list):
                return own()

        patches.enter_context(replacing(accelerator, free_memory=free_memory))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        import transformers

        trainer, options = self._trainer, self._options
        _check(trainer)
        with contextlib.ExitStack() as patches:
            compiler = self._take_compiler(patches)
            self._spare_collection(patches)

            class Begin(transformers.TrainerCallback):
                def on_train_begin(self, *_: Any, **given: Any) -> None:
                    self.run = Run(trainer, given["train_dataloader"], options, compiler)
                    patches.enter_context(self.run.installed())

                def on_epoch_begin(self, *_: Any, **__: Any) -> None:
                    self.run.begin_epoch()

            trainer.add_callback(Begin)
            patches.callback(trainer.remove_callback, Begin)
            return self._own(*args, **kwargs)


def enable(
    trainer: T, *, lengths: Iterable[int] | None = None, evaluation: bool = True, **options: Any
) -> T:
    """Has `trainer.train()` run its passes, its clipping and its optimizer from recordings.

    trainer: a transformers.Trainer or a subclass, which is changed in place and returned.
    lengths: those that a batch of text is padded to. By default 64, 128, 192, 256, 384, 512 and so
        on, or the data's own if it has only one. With [], batches are left as they are.
    evaluation: with False, evaluation during training runs as plain PyTorch.
    options: `name`, `config`, `on_miss`, `slot` and `vouch`, as for `megaaot.torch.step`, and
        `state` for what the step uses besides the model and the optimizer.
    """
    checked = Options(lengths, evaluation, options)
    for name in (one for one in _USED if not hasattr(trainer, one)):
        raise UsageError(
            f"this {type(trainer).__name__} has no {name}; enable takes a Trainer of transformers "
            "5.17 or later"
        )
    if not megaaot.torch.is_disabled():
        _check(trainer)
        vars(trainer)["train"] = _Train(trainer, checked)
    return trainer
