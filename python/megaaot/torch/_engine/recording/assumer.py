"""Puts a call's crossings in its bundle: their tensors, the assumptions, and what undoes a launch
that stops at one."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from megaaot._native.library import library
from megaaot.torch import _compat
from megaaot.torch._engine.recording import waits
from megaaot.torch._engine.recording.batches import Variation
from megaaot.torch._engine.recording.crossings import Crossing, Crossings
from megaaot.torch._engine.recording.host_values import bytes_of
from megaaot.torch._engine.recording.recorder import Recorder
from megaaot.torch._state.recording import EarlyWrites
from megaaot.torch._tensors import Tensors


class Assumer:
    """Make it once the call has been studied. `declare` takes a name, a role and a layout."""

    def __init__(
        self,
        recorder: Recorder[Any],
        crossings: Crossings,
        declare: Callable[[str, str, torch.Tensor], torch.Tensor],
    ) -> None:
        self._recorder, self._crossings = recorder, crossings
        self._reads = [one for one in crossings.plan if one.kind == "answer"]
        self._early: list[torch.Tensor] = []  # the state that changes before the last read
        self._copies: list[tuple[int, int, int]] = []  # of that: from, to, and the size
        self.inputs: Tensors = {}  # of the uploads
        self.uploaded: Tensors = {}  # the values that the warm-up gave those
        note = recorder.note
        note.assumptions, note.host_work = crossings.assumptions, crossings.work
        note.drawn_from = crossings.generators
        for one in crossings.plan:
            if one.kind == "answer":
                made = declare(one.name, "output", one.like())
            elif one.kind == "upload":
                self.uploaded[one.name] = one.on_gpu(recorder.device)
                made = self.inputs[one.name] = declare(one.name, "input", one.like())
            elif one.kind == "constant":
                made = one.on_gpu(recorder.device)
                recorder.host.origins.vouch(made)
            else:
                continue
            crossings.tensors[one.name] = made

    def choose_variation(
        self, inputs: Iterable[str], attempt: Callable[[Variation], None]
    ) -> Variation:
        """Finds another batch on which the answers hold, since the path may fail on any other.
        `attempt` makes the call, which is stopped at its last read. If none will do, as when the
        answers depend on the weights, it gives the one on which most hold."""
        choices = [Variation(), Variation(repeats=False), *(Variation(only=n) for n in inputs)]
        counts: list[int] = []
        for choice in choices if self._reads else ():
            with self._crossings.counting_answers(self._reads[-1]) as held:
                attempt(choice)
            counts.append(len(held))
            if len(held) == len(self._reads):
                break
        return choices[counts.index(max(counts)) if counts else 0]

    @contextlib.contextmanager
    def finding_early_writes(self, start: Callable[[], EarlyWrites]) -> Iterator[None]:
        """Around the rehearsal. A launch that stops must put back what it has changed by then."""
        if not self._reads:
            yield
            return
        writes, last = start(), self._reads[-1]
        self._crossings.on_answer = lambda one: writes.look() if one is last else None
        yield
        self._crossings.on_answer = self._mark
        self._early, lasting = writes.conclude(last.written)
        if lasting:
            raise waits.refusal(
                last.place,
                f"it waits for the GPU after the step has changed {lasting[0]}, which a launch "
                "couldn't put back if the answer were another",
                "Read it earlier, or return the tensor and read it outside the step",
            )

    def _mark(self, read: Crossing) -> None:
        if _compat.is_capturing():
            asker = next(o.asker for o in self._crossings.assumptions if o.output == read.name)
            answer, stream = bytes_of(read.on_host()), torch.cuda.current_stream().cuda_stream
            texts = read.name.encode(), answer, len(answer), f"the read in {asker}".encode()
            library().megaaot_mark_assumption(self._recorder.recording, *texts, stream)

    def run_for_launches(self, run: Callable[[], object]) -> None:
        """Runs the call for its capture, after a pause for the host and copies to undo it from."""
        if self._recorder.note.begins_on_host():
            self._recorder.pause("the step's draws and choices on the host")
        copies = [(tensor, tensor.detach().clone()) for tensor in self._early]
        self._copies = [(own.data_ptr(), copy.data_ptr(), own.nbytes) for own, copy in copies]
        run()

    def add_undo(self) -> None:
        """Call it once the graph has been given to the library."""
        for copy in self._copies:
            library().megaaot_record_undo(self._recorder.recording, *copy)
