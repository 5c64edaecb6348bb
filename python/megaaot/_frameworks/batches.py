"""A step that takes a batch, which it pads if that is text."""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

from megaaot import MissError, UsageError
from megaaot._frameworks import sameness
from megaaot._frameworks.patching import replacing
from megaaot._frameworks.recordings import Recordings
from megaaot._frameworks.text import Padding

EVALUATE = "evaluate"
# How the key names the user's module or trainer. A name in quotes is for `vouch`, and must stay.
_WAY_TO_SELF = re.compile(r"(?<!')function\.of\._function\.of\.(_module|_own_step\.of)\.")

Counters = dict[str, tuple[object, str]]  # by how a step reads each: its holder and its attribute


class BatchStep:
    """`function` takes the batch and then any other arguments."""

    def __init__(
        self,
        recordings: Recordings,
        part: str,
        model: torch.nn.Module,
        function: Callable[..., Any],
    ) -> None:
        self._part, self._model, self._function = part, model, function
        self._step = recordings.make(self._run, part, self._check_padding)
        self._padding: Padding  # of the call in progress

    def _run(self, batch: Any, needs_proof: bool, *args: Any, **kwargs: Any) -> Any:
        return self._function(batch, *args, **kwargs)

    def _check_padding(self, batch: Any, needs_proof: bool, *args: Any, **kwargs: Any) -> None:
        if not needs_proof:
            return
        padding, lengths = self._padding, self._padding.lengths_of(batch)
        cuts = {length: (length + 1) // 2 for length in lengths}
        short = padding.resized(batch, len(batch["input_ids"]), map(cuts.__getitem__, lengths))
        long = padding.padded_as(short, batch)

        def call(given: Any) -> Any:
            whole = padding.padded_as(given, given)  # a copy, since the function may change it
            return padding.trimmed(self._function(whole, *args, **kwargs), short, given)

        what = sameness.difference(self._model, lambda: call(short), lambda: call(long), cuts)
        if what:
            raise UsageError(
                f"padding a batch from {cuts[lengths[0]]} to {lengths[0]} tokens "
                f"changes this step's {what}, so megaaot won't pad it. Have the model and its loss "
                "leave out what attention_mask does, or pad every batch to one length in the "
                "collator, or pass lengths=[] to leave the batches as they are"
            )

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (UsageError, MissError) as error:
            cure = ". To evaluate with no recording, pass evaluation=False" * (
                self._part == EVALUATE
            )
            error.args = (_WAY_TO_SELF.sub("self.", str(error)) + cure,)
            raise

    def __call__(self, padding: Padding, batch: Any, *args: Any, **kwargs: Any) -> Any:
        with self._explaining():
            self._padding, padded = padding, padding.apply(batch)
            result = self._step(*padded, *args, **kwargs)
        return padding.trimmed(result, batch, padded.batch) if padded.needs_proof else result

    def prepare(self, padding: Padding, batch: Any, *args: Any, **kwargs: Any) -> None:
        with self._explaining():
            self._padding = padding
            self._step.prepare(*padding.apply(batch), *args, **kwargs)

    def refuse_counting(self, prepare: Callable[[], None], counters: Counters) -> None:
        """Refuses a step that reads one of the framework's counters, by advancing each in turn.
        It would miss as soon as that moved."""
        # The second finds the gradients that the first would leave, as all later ones do.
        prepare()
        prepare()
        key = self._step.key
        for what, (holder, name) in counters.items():
            with replacing(holder, **{name: getattr(holder, name) + 1}):
                prepare()
            if self._step.key != key:
                with self._explaining():
                    raise UsageError(
                        f"the step reads {what}, so each value would need a recording of its own; "
                        "work out what it needs in a callback or a hook, and keep that in a tensor "
                        "on the GPU that you change in place"
                    )
