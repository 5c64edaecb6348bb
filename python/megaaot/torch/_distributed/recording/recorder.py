"""The ranks' part in recording a data-parallel step."""

import contextlib
import ctypes
from typing import Any

import torch

from megaaot._errors import UsageError
from megaaot.torch._digest import digest
from megaaot.torch._distributed.backward import Follower
from megaaot.torch._distributed.data_parallel import DataParallel, RankNote
from megaaot.torch._distributed.recording import buckets
from megaaot.torch._distributed.recording.collectives import refusing_collectives
from megaaot.torch._state.gradients import Names, Parameters
from megaaot.torch._state.recording import Probe


class _WarmUpFollower(Follower):
    """Also finds out whether one compiled function gives nearly all the gradients at once."""

    is_hidden = False

    def begin(self, roots: Any) -> None:
        super().begin(roots)
        waiting = [root.grad_fn for root in roots if isinstance(root, torch.Tensor)]
        seen = set()
        while waiting:
            node = waiting.pop()
            if node is None or node in seen:
                continue
            seen.add(node)
            inputs = [one for one, _ in node.next_functions]
            waiting += inputs
            if node.name() == "CompiledFunctionBackward":
                count = sum(hasattr(one, "variable") for one in inputs)
                self.is_hidden |= count > 0.9 * len(self.parameters)


class RankRecorder:
    def __init__(
        self, parallel: DataParallel, parameters: Parameters, recording: ctypes.c_void_p
    ) -> None:
        self._parallel, self._parameters = parallel, parameters
        self._marks = buckets.Marks(recording)

    def call(self, _: bool) -> contextlib.AbstractContextManager[None]:
        """Goes around each call of the step."""
        return refusing_collectives(
            "a step with data_parallel=True can't call torch.distributed itself; make it without "
            "that, and put the model under DDP"
        )

    def following(self) -> contextlib.AbstractContextManager[None]:
        """Goes around the warm-up's last call, to learn its backward passes."""
        self._seen = _WarmUpFollower(self._parameters, lambda: self._parallel.is_syncing)
        return self._seen.following()

    def reducing(self) -> contextlib.AbstractContextManager[None]:
        """Goes around a later call, to put its gradients in buckets."""
        return buckets.Reducer(self._seen, self._marks).following()

    def broadcast_buffers(self) -> None:
        buckets.broadcast(self._parallel.buffers(), self._marks)

    def describe(self, probe: Probe, unapplied: Names) -> RankNote:
        """`unapplied` are the gradients that the step leaves and gives to no optimizer."""
        if probe.assigned:
            raise UsageError(
                f"the step assigns {min(probe.assigned)}.grad, and ranks average only what "
                "backward() makes; call that instead"
            )
        passes = [one.carried + one.order for one in self._seen.passes if one]
        packed = [buckets.pack(self._parameters, order) for order in passes]
        has_forward = bool(probe.produced or not probe.read)
        return RankNote(
            buckets=digest(repr(packed)),
            averaged=frozenset(name for order in passes for name in order),
            unaveraged=frozenset(self._seen.waiting),
            accumulates=bool(probe.produced & unapplied),
            is_hidden=self._seen.is_hidden and any(len(one) > 1 for one in packed),
            has_forward=has_forward,
            has_buffers=has_forward and bool(self._parallel.buffers()),
            has_synced=self._seen.has_synced_last(),
        )
