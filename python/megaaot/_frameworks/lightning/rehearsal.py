"""Loads or records a fit's steps before any weight changes, so that a refusal or a miss comes at
once. Under `megaaot record`, and in a job that may not record, it does so for every kind of batch.
"""

import functools
import itertools
from typing import Any

import torch

from megaaot import UsageError
from megaaot._frameworks import collector, foresight
from megaaot._frameworks.batches import Counters
from megaaot._frameworks.lightning.steps import CLIPPERS, Steps
from megaaot._frameworks.lightning.transfer import moved
from megaaot._frameworks.patching import evaluating, replacing


def _counters(steps: Steps) -> Counters:
    """A job that may record may read the epoch, since that costs it one recording for each."""
    loop = steps.trainer.fit_loop
    updates = loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total
    counters: Counters = {"self.global_step": (updates, "completed")}
    if steps.recordings.needs_preparing:
        counters["self.current_epoch"] = loop.epoch_progress.current, "completed"
    return counters


def _counts_to_accumulate(trainer: Any) -> set[int]:
    """A GradientAccumulationScheduler has more in store."""
    schedules = (getattr(one, "scheduling", None) for one in trainer.callbacks)
    later = (count for one in schedules if isinstance(one, dict) for count in one.values())
    return {trainer.accumulate_grad_batches, *later}


def _refuse_short_batches(steps: Steps) -> None:
    loaders = steps.trainer.fit_loop._combined_loader.flattened
    sampled = filter(foresight.can_be_sampled, loaders if len(loaders) > 1 else ())
    if any(len(foresight.rows_of(one)) > 1 for one in sampled):
        raise UsageError(
            "the short last batches of several training loaders can't be foreseen, so they can't "
            "all be recorded; give each loader drop_last=True"
        )


def _rehearse_training(steps: Steps, first: Any, first_index: int, takes_index: bool) -> None:
    trainer, source = steps.trainer, steps.source(steps.trainer.train_dataloader)

    def prepare(batch: Any = first, index: int = first_index) -> None:
        with steps.training():
            steps.train.prepare(source, batch, **steps.training_arguments(index, takes_index))

    steps.train.refuse_counting(prepare, _counters(steps))
    if steps.recordings.needs_preparing:
        batches = [first, *moved(trainer, source, True, 0, first), *source.like(first)]
        _refuse_short_batches(steps)
        progress = trainer.fit_loop.epoch_loop.batch_progress
        for count, is_last in itertools.product(_counts_to_accumulate(trainer), (False, True)):
            with (
                replacing(trainer, accumulate_grad_batches=count),
                replacing(progress, is_last_batch=is_last),
            ):
                # A step may treat the first batch, and each accumulation's, in its own way.
                for batch, index in itertools.product(batches, sorted({0, 1, count, count + 1})):
                    prepare(batch, index)
    if limit := trainer.gradient_clip_val:
        algorithm = "value" if trainer.gradient_clip_algorithm == "value" else "norm"
        steps.clippers[CLIPPERS[algorithm]].prepare(limit)
    steps.recordings.prepare_update(torch.zeros((), device=steps.recordings.device))


def _rehearse_loader(
    steps: Steps, sources: list[foresight.Source], number: int, first: Any
) -> None:
    loop, source = steps.trainer.fit_loop.epoch_loop.val_loop, sources[number]
    is_whole = steps.recordings.needs_preparing

    def prepare(batch: Any, index: int = 0) -> None:
        named = loop._build_kwargs(batch, index, number if len(sources) > 1 else None)
        _, *numbers = loop._build_step_args_from_hook_kwargs(named, "validation_step")
        with steps.validating():
            steps.validate.prepare(
                source, batch, *steps.validation_arguments(numbers, len(sources))
            )

    if batches := moved(steps.trainer, source, is_whole, number, first):
        steps.validate.refuse_counting(functools.partial(prepare, batches[0]), _counters(steps))
    for batch, index in itertools.product(batches, (0, 1) if is_whole else ()):
        prepare(batch, index)


def _validation_sources(steps: Steps) -> list[foresight.Source]:
    """Loaders that Lightning hasn't asked for yet are made only in forked processes. If that fails,
    validation runs plainly, since a job that may not record would miss when it came."""
    trainer = steps.trainer
    if trainer.val_dataloaders is not None:
        return [steps.source(loader) for loader in steps.validation_loaders()]

    def make_loaders() -> list[Any]:
        alone = {"barrier": lambda *_: None, "reduce": lambda tensor, **_: tensor}
        with replacing(trainer.strategy, **alone):
            trainer.fit_loop.epoch_loop.val_loop.setup_data()
        return steps.validation_loaders()

    def make_loader(number: int) -> Any:
        return make_loaders()[number]

    count = foresight.count_loaders(make_loaders)
    steps.records_validation = count > 0
    return [steps.new_source(functools.partial(make_loader, number)) for number in range(count)]


def _rehearse_validation(steps: Steps, first: Any) -> None:
    trainer = steps.trainer
    stage = type(trainer.state.stage).VALIDATING
    with replacing(trainer.state, stage=stage), evaluating(trainer.lightning_module):
        sources = _validation_sources(steps)
        for number in (number for number, source in enumerate(sources) if source.usual):
            _rehearse_loader(steps, sources, number, first)
        steps.unforeseen = {number for number, source in enumerate(sources) if not source.usual}


@collector.loading()
def rehearse(steps: Steps, batch: Any, index: int, takes_index: bool) -> None:
    """It is given the fit's first batch."""
    _rehearse_training(steps, batch, index, takes_index)
    if steps.trainer.enable_validation and steps.records_validation:
        try:
            _rehearse_validation(steps, batch)
        except AttributeError as error:
            # A hook at the start of validation may make it, and a job that may record can wait.
            if isinstance(error, UsageError):
                raise
            if steps.recordings.needs_preparing:
                raise UsageError(
                    f"validation_step can't be recorded before its hooks have run ({error}); make "
                    "that attribute in __init__, keep the sanity check, or pass evaluation=False"
                ) from error
