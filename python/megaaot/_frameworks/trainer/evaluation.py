"""Evaluates during a Trainer's run, from recordings of the model's call alone.

So a subclass's own metrics and the ranks' gathering run as they always do, on results that have the
batch's own length. To foresee that call, the hooks that lead to it are run in a forked process:
they may count, or draw from a generator that can't be put back.
"""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import torch

from megaaot import MissError
from megaaot._frameworks import foresight
from megaaot._frameworks.batches import EVALUATE, BatchStep
from megaaot._frameworks.on_host import HostForGpu, place
from megaaot._frameworks.options import Options
from megaaot._frameworks.patching import evaluating, replacing
from megaaot._frameworks.recordings import Recordings


class _ModelCalledError(Exception):
    """Ends a rehearsal of `prediction_step` at the model's call."""


class _Modes(NamedTuple):
    """The gradient and autocast settings under which a hook calls the model."""

    has_gradients: bool
    has_autocast: bool
    autocast_type: torch.dtype

    @classmethod
    def now(cls, device: str) -> "_Modes":
        autocast = torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)
        return cls(torch.is_grad_enabled(), *autocast)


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
                get_loader = functools.partial(self._own_loader, name)
                source = foresight.Source(get_loader, self._model, options.lengths)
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

    def _foresee_calls(self, batches: list[Any]) -> Iterator[tuple[Any, _Modes]]:
        """Only in a forked process. Runs `prediction_step` on each batch as far as the model's
        call. It yields that call's arguments, and its modes."""

        def stop(*args: Any) -> NoReturn:
            calls.append((args, _Modes.now(self._recordings.device.type)))
            raise _ModelCalledError

        trainer = self._trainer
        is_loss_only = trainer.compute_metrics is None or trainer.args.prediction_loss_only
        for batch in batches:
            calls: list[tuple[Any, _Modes]] = []
            with (
                HostForGpu(),
                # An autocast asks this, which would need CUDA.
                replacing(torch.cuda, is_bf16_supported=lambda *_, **__: True),
                # Each rank rehearses by itself.
                replacing(trainer.accelerator, gather=lambda tensor: tensor),
                self._redirecting(stop),
                contextlib.suppress(_ModelCalledError),
            ):
                self._own_step(self._model, batch, is_loss_only)
            yield from calls

    def _prepare(self, source: foresight.Source) -> None:
        batches = source.every_kind() if self._recordings.needs_preparing else source.usual
        device = self._recordings.device
        for args, modes in source.read_or_give_up(
            lambda: self._foresee_calls(batches),
            "prediction_step can't be run on the host as far as the model's call",
            "have it use nothing that is on the GPU before that",
        ):
            place(args, [], device)
            with (
                torch.set_grad_enabled(modes.has_gradients),
                torch.autocast(device.type, modes.autocast_type, modes.has_autocast),
            ):
                self._step.prepare(source, *args)

    def prepare(self) -> None:
        with evaluating(self._model):
            for source in self._sources.values():
                self._prepare(source)

    def _evaluate(self, source: foresight.Source, *args: Any) -> Any:
        """A hook may call the model otherwise than it did in the rehearsal, as with its adapters
        turned off. That is no reason to end a job that may not record."""
        has_gradients = torch.is_grad_enabled()
        try:
            # The check of the padding can't run in inference mode, which changes no result.
            with torch.inference_mode(False), torch.set_grad_enabled(has_gradients):
                return self._step(source.padding, *args)
        except MissError as error:
            warnings.warn(f"megaaot: this evaluation runs plainly: {error}", stacklevel=2)
        self._recordings.release_scratch()
        return self._forward(*args)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        name = None if eval_dataset is self._trainer.eval_dataset else eval_dataset
        source = self._sources.get(name) if isinstance(name, str | None) else None
        self._last = self._own_loader(eval_dataset), source
        return self._last[0]

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        loader, source = self._last
        if not (
            source and source.usual and loader is self._trainer.callback_handler.eval_dataloader
        ):
            self._recordings.release_scratch()
            return self._own_step(*args, **kwargs)
        with self._redirecting(functools.partial(self._evaluate, source)):
            return self._own_step(*args, **kwargs)
