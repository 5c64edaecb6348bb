"""A step that takes a batch, which it pads if that is text."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from megaaot import MissError, UsageError
from megaaot._frameworks import options, sameness
from megaaot._frameworks.foresight import Source
from megaaot._frameworks.patching import replacing
from megaaot._frameworks.recordings import Recordings
from megaaot._frameworks.text import Padding

EVALUATE = "evaluate"

Counters = dict[str, tuple[object, str]]  # by how a step reads each: its holder and its attribute


class BatchStep:
    """`function` takes the batch and then any other arguments."""

    def __init__(
        self,
        recordings: Recordings,
        part: str,
        function: Callable[..., Any],
    ) -> None:
        self._recordings, self._part, self._function = recordings, part, function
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

        calls, recordings = (lambda: call(short), lambda: call(long)), self._recordings
        if what := sameness.difference(recordings.trained(), recordings.owner, calls, cuts):
            raise UsageError(
                f"padding a batch from {cuts[lengths[0]]} to {lengths[0]} tokens "
                f"changes this step's {what}, so megaaot won't pad it. Pad every batch to one "
                "length in the collator, or pass lengths=[] to leave the batches as they are, or "
                "have the model and its loss leave out what attention_mask does"
            )

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (UsageError, MissError) as error:
            message = options.in_users_words(str(error))
            if self._part == EVALUATE:
                message += ". To evaluate with no recording, pass evaluation=False"
            error.args = (message,)
            raise

    def __call__(self, padding: Padding, batch: Any, *args: Any, **kwargs: Any) -> Any:
        with self._explaining():
            self._padding, padded = padding, padding.apply(batch)
            result = self._step(*padded, *args, **kwargs)
        return padding.trimmed(result, batch, padded.batch) if padded.needs_proof else result

    def prepare(self, source: Source, batch: Any, *args: Any, **kwargs: Any) -> None:
        with self._explaining():
            source.refuse_changing_constants(batch)
            self._padding = source.padding
            self._step.prepare(*source.padding.apply(batch), *args, **kwargs)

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
