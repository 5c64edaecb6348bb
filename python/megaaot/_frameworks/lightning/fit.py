"""One call of `fit`. Lightning's loops run as ever, and their work is taken from `steps`."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from megaaot import UsageError
from megaaot._frameworks import unpublished
from megaaot._frameworks.lightning.rehearsal import rehearse
from megaaot._frameworks.lightning.steps import INNER_HOOKS, Steps
from megaaot._frameworks.options import Options
from megaaot._frameworks.patching import replacing
from megaaot._frameworks.ranks import Ranks


def _nothing(*_: Any, **__: Any) -> None:
    pass


class Fit:
    """Set `batch_index` before each training batch."""

    def __init__(self, trainer: Any, options: Options) -> None:
        strategy = trainer.strategy
        self._trainer, self._plugin = trainer, trainer.precision_plugin
        self._ranks, self._steps = Ranks(strategy.model), Steps(trainer, options)
        self._recordings = self._steps.recordings
        self._own_training, self._own_validation = strategy.training_step, strategy.validation_step
        self._own_clippers = {name: getattr(self._plugin, name) for name in self._steps.clippers}
        self._muted = contextlib.ExitStack()
        self.batch_index, self._is_prepared = 0, False

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        steps = {"training_step": self._training_step, "validation_step": self._validation_step}
        clippers = {name: functools.partial(self._clip, name) for name in self._own_clippers}
        with (
            contextlib.closing(self._recordings),
            replacing(self._trainer.strategy, **steps),
            replacing(self._plugin, optimizer_step=self._optimizer_step, **clippers),
            self._muted,
        ):
            yield

    def begin_epoch(self) -> None:
        self._recordings.allow_changes()

    def _mute(self) -> None:
        """Has the rest of Lightning's closure leave out what the launch has done. It still counts
        its progress, and calls `on_after_backward`."""
        idle = dict.fromkeys(INNER_HOOKS, _nothing)
        for listener in self._steps.listeners:
            self._muted.enter_context(replacing(listener, **idle))
        own = {"optimizer_zero_grad": _nothing, "backward": self._backward}
        self._muted.enter_context(replacing(self._trainer.lightning_module, **idle, **own))

    def unmute(self) -> None:
        self._muted.close()

    def _backward(self, *_: Any, **__: Any) -> None:
        self.unmute()
        self._ranks.average()

    def _training_step(self, batch: Any, *index: int) -> Any:
        """Makes the backward pass too."""
        steps = self._steps
        # Weight averaging ends with an epoch that only updates the batch norms.
        if self._trainer.fit_loop._skip_backward:
            self._recordings.release_scratch()
            return self._own_training(batch, *index)
        self._recordings.send_scale()
        if not self._is_prepared:
            rehearse(steps, batch, self.batch_index, bool(index))
            self._is_prepared = True
        self._ranks.share_buffers()
        padding = steps.source(self._trainer.train_dataloader).padding
        with steps.training():
            arguments = steps.training_arguments(self.batch_index, bool(index))
            result, notes = steps.train(padding, batch, **arguments)
        with self._plugin.train_step_context():
            output = steps.later.catch_up(result, notes, self.batch_index)
        self._mute()
        return output

    def _validation_step(self, batch: Any, *numbers: int) -> Any:
        steps, loaders = self._steps, self._steps.validation_loaders()
        number = numbers[-1] if numbers and len(loaders) > 1 else 0
        if not steps.is_recorded(loader := loaders[number], number):
            self._recordings.release_scratch()
            return self._own_validation(batch, *numbers)
        self._ranks.share_buffers()
        padding = steps.source(loader).padding
        with steps.validating():
            arguments = steps.validation_arguments(numbers, len(loaders))
            result, notes = steps.validate(padding, batch, *arguments)
        with self._plugin.val_step_context():
            return steps.later.catch_up(result, notes, numbers[0] if numbers else 0)

    def _clip(self, name: str, optimizer: Any, clip_val: float) -> None:
        is_own = optimizer.param_groups is self._recordings.optimizer.param_groups
        if is_own and self._recordings.has_gradients():
            self._steps.clippers[name](clip_val)
        else:
            self._own_clippers[name](optimizer, clip_val)

    def _optimizer_step(self, optimizer: Any, model: Any, closure: Any, **arguments: Any) -> Any:
        if arguments or optimizer is not self._recordings.optimizer:
            raise UsageError(
                "megaaot records optimizer.step(closure=...) of the optimizer that the run began "
                "with, and no other call; pass nothing else, or leave its callback out"
            )
        if self._recordings.scaler is None and unpublished.has_hooks_before_step(optimizer):
            raise UsageError(
                "Lightning runs an optimizer's step pre-hooks before the forward pass, and a "
                "recording would run them after it; use on_train_batch_start or "
                "on_before_optimizer_step"
            )
        loss = closure()
        self.unmute()
        # With a scaler, Lightning takes no step for a batch that was skipped.
        is_skipped = loss is None and self._recordings.scaler is not None
        if not is_skipped and not unpublished.unscales_itself(optimizer):
            self._recordings.unscale()
        self._plugin._after_closure(model, optimizer)
        if not is_skipped:
            self._recordings.update(loss)
        return loss
