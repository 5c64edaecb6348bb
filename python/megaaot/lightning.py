"""Trains with Lightning from recordings.

    trainer = lightning.Trainer(callbacks=[megaaot.lightning.Callback()])

Import this before any GPU work. docs/guide/lightning.md is the manual.
"""

import contextlib
import functools
import inspect
import sys
from collections.abc import Iterable
from typing import Any

import megaaot.torch
from megaaot import UsageError
from megaaot._frameworks import unpublished
from megaaot._frameworks.lightning.fit import Fit
from megaaot._frameworks.lightning.steps import PACKAGES, is_lightnings
from megaaot._frameworks.options import Options

__all__ = ["Callback"]


def _check(trainer: Any, module: Any) -> None:
    strategy, plugin = trainer.strategy, trainer.precision_plugin
    kinds = {kind.__name__ for kind in type(strategy).__mro__}
    stepper = type(plugin).optimizer_step.__qualname__.partition(".")[0]
    unserved = [
        (
            kinds.isdisjoint(["SingleDeviceStrategy", "DDPStrategy"]),
            type(strategy).__name__,
            "use one GPU or DDP",
        ),
        (
            stepper not in ("Precision", "MixedPrecision") or not is_lightnings(plugin, "backward"),
            type(plugin).__name__,
            "use one of Lightning's plain or mixed precisions",
        ),
        (
            not is_lightnings(strategy, "training_step"),
            "a strategy that has its own training_step",
            "use one of Lightning's",
        ),
        (
            not module.automatic_optimization,
            "manual optimization",
            "leave this callback out, and call a megaaot.torch.step from training_step",
        ),
        (
            "dataloader_iter" in inspect.signature(module.training_step).parameters,
            "a training_step that takes dataloader_iter",
            "have it take the batch",
        ),
        (
            strategy.model is not module and unpublished.has_forward_hooks(module),
            "DDP and forward hooks on the LightningModule itself",
            "put them on a module inside it",
        ),
        (trainer._detect_anomaly, "detect_anomaly", "turn it off"),
        (not trainer.optimizers, "no optimizer", "return one from configure_optimizers"),
    ]
    for is_used, what, cure in unserved:
        if is_used:
            raise UsageError(f"megaaot can't record a Lightning run with {what}; {cure}")


# To a type checker it may be anything, and so either of Lightning's own.
_Base: Any = object


@functools.cache
def _with_bases(kind: Any, bases: tuple[type, ...]) -> type:
    return type(kind.__name__, (kind, *bases), {"__module__": kind.__module__})


class Callback(_Base):  # type: ignore[misc]
    """Has `trainer.fit` run its passes, its clipping and its optimizer from recordings.

    lengths: those that a tokenizer's batch is padded to. By default 64, 128, 192, 256, 384, 512 and
        so on, or the data's own if it has only one. With [], batches are left as they are.
    evaluation: with False, validation runs as plain PyTorch.
    options: `name`, `config`, `on_miss`, `slot` and `vouch`, as for `megaaot.torch.step`, and
        `state` for what the step uses besides the module and its optimizer.
    """

    def __new__(cls, **_: Any) -> Any:
        """Lightning comes as two packages, and each takes only subclasses of its own Callback."""
        bases = tuple(sys.modules[name].Callback for name in PACKAGES if name in sys.modules)
        if not bases:
            raise UsageError("import lightning or pytorch_lightning before making this callback")
        kind: Any = cls
        return object.__new__(_with_bases(kind, bases))

    def __init__(
        self, *, lengths: Iterable[int] | None = None, evaluation: bool = True, **options: Any
    ) -> None:
        self._options = Options(lengths, evaluation, options)
        self._fit: Fit | None = None
        self._patches = contextlib.ExitStack()

    def __reduce__(self) -> Any:
        """For a rank that is spawned."""
        return type(self).__bases__[0], (), {"_options": self._options}

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        self._end()
        if not megaaot.torch.is_disabled():
            _check(trainer, module)
            self._fit = Fit(trainer, self._options)
            self._patches.enter_context(self._fit.installed())

    def on_train_epoch_start(self, *_: Any) -> None:
        if self._fit:
            self._fit.begin_epoch()

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, batch_idx: int) -> None:
        if self._fit:
            self._fit.batch_index = batch_idx

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        if self._fit:
            self._fit.unmute()

    def _end(self, *_: Any, **__: Any) -> None:
        self._fit = None
        self._patches.close()

    on_train_end = on_exception = teardown = _end
