"""Evaluates during a Trainer's run, from recordings of the model's call alone.

So a subclass's own metrics and the ranks' gathering run as they always do, on results that have the
batch's own length.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NoReturn

from megaaot._frameworks import foresight
from megaaot._frameworks.batches import EVALUATE, BatchStep
from megaaot._frameworks.options import Options
from megaaot._frameworks.patching import evaluating, replacing
from megaaot._frameworks.recordings import Recordings


class _PreparedError(Exception):
    """Ends a rehearsal of `prediction_step` at the model's call."""


class Evaluation:
    """Data that it couldn't foresee is evaluated plainly: a stream, or a callback's own."""

    def __init__(self, trainer: Any, recordings: Recordings, options: Options) -> None:
        self._trainer, self._model, self._recordings = trainer, trainer.model, recordings
        self._own_step, self._own_loader = trainer.prediction_step, trainer.get_eval_dataloader
        self._step = BatchStep(recordings, EVALUATE, self._model, self._forward)
        self._sources: dict[str | None, foresight.Source] = {}  # by the dataset's name
        self._last: tuple[Any, foresight.Source | None] = None, None  # a loader, and its source
        args, datasets = trainer.args, trainer.eval_dataset
        evaluates = args.eval_strategy != "no" or args.eval_on_start
        if evaluates and options.evaluation and not getattr(args, "predict_with_generate", False):
            for name in datasets if isinstance(datasets, dict) else [None]:
                if foresight.can_be_sampled(loader := self._own_loader(name)):
                    self._sources[name] = foresight.Source(loader, self._model, options.lengths)

    def _forward(self, batch: dict[str, Any], *args: Any) -> Any:
        return self._model.forward(*args, **batch)

    def _redirecting(self, call: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
        """Has the model's `forward` go to `call`, during which it is the model's own again."""
        attributes = vars(self._model)
        own = {name: one for name, one in attributes.items() if name == "forward"}

        def forward(*args: Any, **kwargs: Any) -> Any:
            del attributes["forward"]
            attributes.update(own)
            try:
                return call(kwargs, *args)
            finally:
                attributes["forward"] = forward

        return replacing(self._model, forward=forward)

    def prepare(self) -> None:
        def prepare(source: foresight.Source, *args: Any) -> NoReturn:
            self._step.prepare(source.padding, *args)
            raise _PreparedError

        # Each rank rehearses by itself.
        alone = replacing(self._trainer.accelerator, gather=lambda tensor: tensor)
        with evaluating(self._model), alone:
            for source in self._sources.values():
                for batch in (
                    source.every_kind() if self._recordings.needs_preparing else source.usual
                ):
                    with (
                        self._redirecting(functools.partial(prepare, source)),
                        contextlib.suppress(_PreparedError),
                    ):
                        self._own_step(self._model, batch, True)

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
