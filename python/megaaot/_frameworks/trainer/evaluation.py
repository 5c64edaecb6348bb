"""Evaluates during a Trainer's run, from recordings of the model's call alone.

So a subclass's own metrics and the ranks' gathering run as they always do, on results that have the
batch's own length.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from megaaot._frameworks import foresight
from megaaot._frameworks.batches import EVALUATE, BatchStep
from megaaot._frameworks.options import Options
from megaaot._frameworks.patching import evaluating, replacing
from megaaot._frameworks.recordings import Recordings
from megaaot._frameworks.untouched import leaving_untouched


class _PreparedError(Exception):
    """Ends a rehearsal of `prediction_step` at the model's call."""


class Evaluation:
    """Data that it couldn't foresee is evaluated plainly: a stream, or a callback's own."""

    def __init__(self, trainer: Any, recordings: Recordings, options: Options) -> None:
        self._trainer, self._model, self._recordings = trainer, trainer.model, recordings
        self._own_step, self._own_loader = trainer.prediction_step, trainer.get_eval_dataloader
        self._step = BatchStep(recordings, EVALUATE, self._forward)
        self._sources: dict[str | None, foresight.Source] = {}  # by the dataset's name
        self._last: tuple[Any, foresight.Source | None] = None, None  # a loader, and its source
        _, *parameters = inspect.signature(type(self._model).forward).parameters.values()
        self._names = [one.name for one in parameters if one.kind == one.POSITIONAL_OR_KEYWORD]
        args, datasets = trainer.args, trainer.eval_dataset
        evaluates = args.eval_strategy != "no" or args.eval_on_start
        if evaluates and options.evaluation and not getattr(args, "predict_with_generate", False):
            for name in datasets if isinstance(datasets, dict) else [None]:
                with leaving_untouched(recordings.device, trainer):
                    loader = self._own_loader(name)
                source = foresight.Source(loader, self._model, options.lengths)
                if source.usual:
                    self._sources[name] = source

    def _forward(self, batch: dict[str, Any], *args: Any) -> Any:
        return self._model.forward(*args, **batch)

    @contextlib.contextmanager
    def _redirecting(self, call: Callable[..., Any]) -> Iterator[None]:
        """Has the model's first call go to `call`, with its arguments by name as the batch. Only
        that one is rehearsed, so later ones, as in `generate`, run plainly."""

        def forward(*args: Any, **kwargs: Any) -> Any:
            undo.close()
            named = dict(zip(self._names, args, strict=False))
            return call(named | kwargs) if len(named) == len(args) else call(kwargs, *args)

        with contextlib.ExitStack() as undo:
            undo.enter_context(replacing(self._model, forward=forward))
            yield

    def _rehearse(self, source: foresight.Source, batch: Any) -> None:
        """Runs `prediction_step` as far as the model's call, and undoes what it did on the way."""

        def prepare(*args: Any) -> NoReturn:
            self._step.prepare(source, *args)
            raise _PreparedError

        trainer = self._trainer
        is_loss_only = trainer.compute_metrics is None or trainer.args.prediction_loss_only
        with (
            leaving_untouched(self._recordings.device, trainer),
            # Each rank rehearses by itself.
            replacing(trainer.accelerator, gather=lambda tensor: tensor),
            self._redirecting(prepare),
            contextlib.suppress(_PreparedError),
        ):
            self._own_step(self._model, batch, is_loss_only)

    def prepare(self) -> None:
        is_whole = self._recordings.needs_preparing
        with evaluating(self._model):
            for source in self._sources.values():
                for batch in source.every_kind() if is_whole else source.usual:
                    self._rehearse(source, batch)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        name = None if eval_dataset is self._trainer.eval_dataset else eval_dataset
        source = self._sources.get(name) if isinstance(name, str | None) else None
        self._last = self._own_loader(eval_dataset), source
        return self._last[0]

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        loader, source = self._last
        if source is None or loader is not self._trainer.callback_handler.eval_dataloader:
            self._recordings.release_scratch()
            return self._own_step(*args, **kwargs)
        with self._redirecting(functools.partial(self._step, source.padding)):
            return self._own_step(*args, **kwargs)
