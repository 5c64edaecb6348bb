"""One run of a Trainer, from `on_train_begin` to the end of `train`."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch

import megaaot.torch
from megaaot._frameworks import collector, foresight, unpublished
from megaaot._frameworks.batches import BatchStep
from megaaot._frameworks.options import Options
from megaaot._frameworks.patching import replacing
from megaaot._frameworks.ranks import Ranks
from megaaot._frameworks.recordings import Recordings
from megaaot._frameworks.trainer.evaluation import Evaluation


def _state_of(trainer: Any, model: torch.nn.Module) -> dict[str, Any]:
    """The model, and any other on its GPU that a subclass keeps, such as a teacher."""
    device = next(model.parameters()).device
    others = {
        name: one
        for name, one in vars(trainer).items()
        if isinstance(one, torch.nn.Module) and name != "model_wrapped"
        if {parameter.device for parameter in one.parameters()} == {device}
    }
    return others | {"model": model}


class Run:
    """`compiler` has the arguments of torch.compile, if the model is to be compiled."""

    def __init__(
        self, trainer: Any, loader: Any, options: Options, compiler: dict[str, Any] | None
    ) -> None:
        self._trainer, self._loader, self._wrapper = trainer, loader, trainer.optimizer
        self._ranks = Ranks(trainer.model_wrapped)
        model, optimizer = self._ranks.model, self._wrapper
        while isinstance(optimizer, type(self._wrapper)):
            optimizer = optimizer.optimizer
        self._model = model if compiler is None else megaaot.torch.compile(model, **compiler)
        state, scaler = _state_of(trainer, model), trainer.accelerator.scaler
        self._recordings = Recordings(trainer, model, state, optimizer, scaler, options)
        self._own_step, self._own_clip = trainer.training_step, trainer.accelerator.clip_grad_norm_
        self._train = BatchStep(self._recordings, "train", self._forward_and_backward)
        self._clip = self._recordings.make(self._clip_gradients, "clip")
        self._is_prepared = False
        self._source = foresight.Source(foresight.getter(loader), model, options.lengths)
        self._evaluation = Evaluation(trainer, self._recordings, options)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        evaluation, wrapper = self._evaluation, self._wrapper
        # A scheduler warns unless the optimizer's `step` has its mark, and has been called.
        step = functools.wraps(wrapper.step)(lambda: self._update())
        unpublished.mark_as_stepped(wrapper)
        with (
            contextlib.closing(self._recordings),
            replacing(
                self._trainer,
                training_step=self._training_step,
                prediction_step=evaluation.prediction_step,
                get_eval_dataloader=evaluation.get_eval_dataloader,
            ),
            replacing(
                self._trainer.accelerator,
                clip_grad_norm_=self._clip_grad_norm,
                unscale_gradients=lambda optimizer=None: self._recordings.unscale(),
            ),
            replacing(wrapper, step=step),
        ):
            yield

    def begin_epoch(self) -> None:
        self._recordings.allow_changes()

    @contextlib.contextmanager
    def _as_recorded(self) -> Iterator[None]:
        """Shows the trainer's code the objects of the steps' state, in place of their wrappers."""
        trainer, recordings = self._trainer, self._recordings
        with (
            replacing(trainer, optimizer=recordings.optimizer, model_wrapped=self._model),
            replacing(trainer.accelerator, scaler=recordings.scaler),
            # A launch allocates next to nothing, so there is no cache to empty.
            replacing(trainer.args, torch_empty_cache_steps=None),
        ):
            yield

    def _on_device(self, batch: Any) -> Any:
        """Not by the trainer's `_prepare_inputs`, which its step calls, and may do more."""
        from accelerate.utils import send_to_device  # type: ignore[import-untyped]

        return send_to_device(batch, self._recordings.device)

    def _forward_and_backward(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        return self._own_step(self._model, batch, *args, **kwargs)

    def _clip_gradients(self, limit: float, kind: float) -> torch.Tensor:
        return torch.nn.utils.clip_grad_norm_(self._ranks.model.parameters(), limit, kind)

    def _counts_to_accumulate(self) -> set[int]:
        """A loss may be divided by the number of micro-batches, which is less at an epoch's end."""
        whole = self._trainer.args.gradient_accumulation_steps
        try:
            return {whole, (self._source.length or len(self._loader)) % whole or whole}
        except TypeError:
            return {whole}

    def _prepare_passes(self, first: Any, *args: Any, **kwargs: Any) -> None:
        trainer, source = self._trainer, self._source

        def prepare(batch: Any = first) -> None:
            self._train.prepare(source, self._on_device(batch), *args, **kwargs)

        counters = ("global_step", "epoch")
        self._train.refuse_counting(prepare, {f"state.{n}": (trainer.state, n) for n in counters})
        if self._recordings.needs_preparing:
            batches = [first, *source.every_kind(), *source.like(first)]
            for batch, count in itertools.product(batches, self._counts_to_accumulate()):
                with replacing(trainer, current_gradient_accumulation_steps=count):
                    prepare(batch)

    @collector.loading()
    def _prepare(self, *args: Any, **kwargs: Any) -> None:
        """Loads or records before any weight changes, so that a refusal or a miss comes at once."""
        limit = self._trainer.args.max_grad_norm
        with self._as_recorded():
            self._prepare_passes(*args, **kwargs)
        self._clip.prepare(float(limit if limit > 0 else math.inf), 2.0)
        self._recordings.prepare_update()
        self._evaluation.prepare()
        self._is_prepared = True

    def _training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        # The trainer's own step does both. Left to it, they would give the step after an evaluation
        # a key of its own.
        if not model.training or not self._model.training:
            model.train()
        self._wrapper.train()
        inputs = self._on_device(inputs)
        self._recordings.send_scale()
        if not self._is_prepared:
            self._prepare(inputs, *args, **kwargs)
        self._ranks.share_buffers()
        with self._as_recorded():
            loss = self._train(self._source.padding, inputs, *args, **kwargs)
        self._ranks.average()
        return loss

    def _clip_grad_norm(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Any:
        given = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        is_whole = list(map(id, given)) == list(map(id, self._ranks.model.parameters()))
        if not is_whole or not self._recordings.has_gradients():
            return self._own_clip(given, max_norm, norm_type)
        self._recordings.unscale()
        return self._clip(float(max_norm), float(norm_type))

    def _update(self) -> None:
        if self._trainer.accelerator.sync_gradients:
            is_taken = self._recordings.update()
            # A fused optimizer skips a step on the GPU, so accelerate never hears of that.
            is_fused = unpublished.unscales_itself(self._recordings.optimizer)
            self._wrapper._is_overflow = not is_taken and not is_fused
