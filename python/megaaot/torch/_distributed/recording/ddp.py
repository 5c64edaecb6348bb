"""Records a model under stock DDP. Its forward pass is its own, and `buckets` stands in for its
reducer, whose memory and whose state from call to call a graph can't use."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from megaaot._errors import UsageError
from megaaot.torch._compat import ranks
from megaaot.torch._compat.collectives import Collective, Work
from megaaot.torch._distributed.backward import Follower
from megaaot.torch._distributed.recording import buckets
from megaaot.torch._distributed.recording.collectives import Collectives
from megaaot.torch._state import gradients


class DdpRecorder:
    """For one DDP module. `parameters` are all those of the state."""

    def __init__(self, ddp: Any, parameters: gradients.Parameters, marks: Collectives) -> None:
        if obstacle := ranks.ddp_obstacle(ddp):
            raise UsageError(f"DDP with {obstacle} can't be recorded; use DDP without that")
        own = set(map(id, ranks.ddp_parameters(ddp)))
        self._ddp, self._marks = ddp, marks
        self._parameters = {name: one for name, one in parameters.items() if id(one) in own}
        if len(self._parameters) != len(own):
            raise UsageError(
                "DDP averages a parameter that its module no longer has; change the model first, "
                "and wrap it afterwards"
            )
        self._may_skip = ddp.find_unused_parameters or ddp.static_graph
        self._is_due = False  # whether a forward pass awaits an averaged backward one
        self._works: list[Work] = []

    def _on_forward(self) -> None:
        self._is_due = True
        # One that this pass leaves unused is averaged if it has a gradient from an earlier call. So
        # the graph depends on which have, and a look at them says so.
        if self._may_skip:
            gradients.held(self._parameters)

    def _take_due(self) -> bool:
        is_due, self._is_due = self._is_due, False
        return is_due

    def call(self) -> contextlib.AbstractContextManager[None]:
        """Goes around each call of the step."""
        self._is_due = False
        return ranks.without_reducer(self._ddp, self._on_forward)

    def _started(self, follower: Follower) -> contextlib.AbstractContextManager[None]:
        follower.waiting = set(self._parameters if self._may_skip else ())
        return follower.following()

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """Goes around the warm-up's last call, to learn its backward passes."""
        self._seen = Follower(self._parameters, self._take_due)
        with self._started(self._seen):
            yield
        # A later call that runs plainly wouldn't know which parameters this one has used.
        if self._may_skip and self._seen.unaveraged & gradients.held(self._parameters):
            raise UsageError(
                "the step leaves gradients unaveraged under DDP's find_unused_parameters or "
                "static_graph; put all the micro-batches in one step"
            )
        for one in filter(None, () if self._may_skip else self._seen.passes):
            for name in sorted(self._parameters.keys() - {*one.order}):
                raise UsageError(
                    f"{name} gets no gradient, so DDP would fail at the next step; freeze it, or "
                    "give DDP find_unused_parameters=True"
                )

    def reducing(self) -> contextlib.AbstractContextManager[None]:
        """Goes around a later call, to put its gradients in buckets."""
        return self._started(buckets.Reducer(self._seen, self))

    def ready(self, operation: str, memory: torch.Tensor, contents: str) -> None:
        data = torch.view_as_real(memory) if memory.is_complex() else memory
        group = self._ddp.process_group
        average = Collective("all_reduce", group, [data], [], True, 0, operation, None, ([], []))
        self._works.append(self._marks.start(average, contents))

    def join(self) -> None:
        while self._works:
            self._works.pop().wait()
