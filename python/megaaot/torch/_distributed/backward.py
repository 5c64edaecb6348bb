"""Follows a step's backward passes, to see which gradients each one has to average."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from megaaot.torch._compat import patches
from megaaot.torch._state import gradients


class Pass(NamedTuple):
    """What one backward pass averages: what earlier ones under no_sync left, and then its own."""

    carried: list[str]
    order: list[str]


class Follower:
    """Notes the order in which gradients become ready. `passes` has None for one under no_sync."""

    def __init__(self, parameters: gradients.Parameters, is_syncing: Callable[[], bool]) -> None:
        self.parameters, self.is_syncing = parameters, is_syncing
        self.passes: list[Pass | None] = []
        self._order: list[str] = []
        self.waiting: set[str] = set()  # made under no_sync, and not averaged since
        self.unaveraged: set[str] = set()  # those of them that these passes have made
        self._depth = 0

    def begin(self, roots: Any) -> None:
        self._order = []

    def ready(self, name: str) -> None:
        self._order.append(name)

    def end(self) -> None:
        if not self._order or not self.is_syncing():
            self.waiting.update(self._order)
            self.unaveraged.update(self._order)
            self.passes.append(None)
            return
        waiting = (self.waiting & gradients.held(self.parameters)).difference(self._order)
        self.passes.append(Pass(sorted(waiting), self._order))
        self.waiting.clear()
        self.unaveraged.clear()

    def has_synced_last(self) -> bool:
        return bool(self.passes and self.passes[-1])

    def _run_backward(self, run: Callable[..., Any], roots: Any, *args: Any, **kwargs: Any) -> Any:
        self._depth += 1
        try:
            if self._depth == 1:
                self.begin(roots)
            result = run(roots, *args, **kwargs)
            if self._depth == 1:
                self.end()
            return result
        finally:
            self._depth -= 1

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """Follows the passes that run meanwhile. It wraps autograd's entry, since a callback of the
        engine would end a pass too early where one is nested in another."""
        with contextlib.ExitStack() as undo:
            for name, parameter in self.parameters.items():
                hook = functools.partial(lambda name, _: self.ready(name), name)
                undo.callback(parameter.register_post_accumulate_grad_hook(hook).remove)
            undo.enter_context(patches.wrapping_backward(self._run_backward))
            yield
