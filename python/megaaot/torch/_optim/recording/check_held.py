"""Checks a held optimizer's update, as a graph holds it, against the optimizer that the user made.

Nothing says that such an update treats all elements alike, so both run on the whole state, from the
same noise, and corners of the results are compared. The library puts the state back afterwards.
"""

import contextlib
import types
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from megaaot.torch._compat import optim, patches
from megaaot.torch._optim import entries
from megaaot.torch._optim.dry_run import Filled
from megaaot.torch._optim.held import Held
from megaaot.torch._optim.recording import check, operators, verify
from megaaot.torch._optim.recording.followed import Followed
from megaaot.torch._optim.recording.settings import Tape

_STEPS = 2
_WEIGHT, _GRADIENT = 0.02, 0.01  # the sizes of the noise


def _plain_copy(held: Held, followed: Followed) -> Any:
    """It has the optimizer's tensors on the GPU, and scalars of its own."""
    scalars = {id(one) for one in followed.scalars.values() if torch.is_tensor(one)}
    twin = entries.twin_of(held.optimizer, lambda one: one.clone() if id(one) in scalars else one)
    for entry, value in followed.unstarted.items():
        own = value.clone() if id(value) in scalars else value
        entries.make_holder(twin, held.parameters, entry)[entry.key] = own
    for index, group in enumerate(twin.param_groups):
        rate = entries.Entry(entries.GROUP, index, "lr")
        if rate in followed.scalars:
            trial = verify.trial_value(rate, entries.value_of(group["lr"]))
            group["lr"] = group["lr"].fill_(trial) if torch.is_tensor(group["lr"]) else trial
    return twin


class _Runs:
    def __init__(
        self, held: Held, graded: Collection[int], generator: torch.Generator, names: check.Names
    ) -> None:
        self._trained, self._generator = [held.parameters[n] for n in sorted(graded)], generator
        self._tensors = {names[id(parameter)]: parameter for parameter in self._trained}
        # What a first step makes starts as that would. The rest starts as it is.
        self._starts: list[tuple[Tensor, Any]] = []
        for entry, value in held.entries().items():
            start = held.starts.get(entry)
            for name, tensor in held.tensors_in(entry, value, names):
                self._tensors[name] = tensor
                first = start.value if isinstance(start, Filled) else tensor.to("cpu", copy=True)
                self._starts.append((tensor, first))

    def values(self) -> dict[str, Tensor]:
        floats = {name: t for name, t in self._tensors.items() if t.is_floating_point()}
        return {name: check.corner_of(tensor) for name, tensor in floats.items()}

    def run(self, step: Callable[[], object]) -> list[dict[str, Tensor]]:
        """Returns the values at the start, and after each step."""
        self._generator.manual_seed(0)
        with torch.no_grad():
            for tensor, start in self._starts:
                (tensor.copy_ if torch.is_tensor(start) else tensor.fill_)(start)
            for parameter in self._trained:
                parameter.normal_(std=_WEIGHT)
        seen = [self.values()]
        try:
            for _ in range(_STEPS):
                for parameter in self._trained:
                    parameter.grad = None
                    like = torch.empty_like(parameter, dtype=getattr(parameter, "grad_dtype", None))
                    parameter.grad = like.normal_(std=_GRADIENT)
                step()
                seen.append(self.values())
        finally:
            for parameter in self._trained:
                parameter.grad = None
        return seen


def check_held(
    held: Held,
    followed: Followed,
    graded: Collection[int],
    compiled: list[types.FunctionType],
    generator: torch.Generator,
    names: check.Names,
) -> None:
    """Raises CannotCaptureError if they differ. `graded` are the parameters with gradients."""
    runs, optimizer = _Runs(held, graded, generator, names), held.optimizer
    tape, coarse = Tape(held.parameters[0].device, None, operators.dispatch), []

    def our_step() -> None:
        with followed.stepping(tape, compiled) as mode:
            type(optimizer).step(optimizer)
        coarse.append(mode.is_coarse)

    with contextlib.ExitStack() as undo:
        undo.enter_context(optim.without_global_hooks())
        with optim.allowing_more_compiles(2):
            theirs = runs.run(_plain_copy(held, followed).step)
        for name, table in optim.empty_hook_tables().items():
            undo.enter_context(patches.replacing(vars(optimizer), name, table))
        undo.enter_context(followed.standing_in(tape, verify.trial_value))
        ours = runs.run(our_step)
    precision = torch.finfo(torch.bfloat16).eps if any(coarse) else 0.0
    if theirs[0] and (found := check.first_difference(ours[-1], theirs, precision)):
        raise check.difference_error(held.name, found)
