"""Checks the updates of `updates` against the optimizers that the user made.

Two copies of each optimizer take the same steps: one as PyTorch runs it, and one as a recording
does. Adam and SGD treat every element alike, so each copy has only a corner of each parameter and
of its state, and the check takes next to no memory. The copies have no hooks, and the optimizer
itself is not touched.
"""

import collections
import dataclasses
import inspect
import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from megaaot.torch import _compat
from megaaot.torch._compat import ranks
from megaaot.torch._optim import initial_state
from megaaot.torch._optim.rates import Rate
from megaaot.torch._optim.recording import updates
from megaaot.torch._optim.recording.settings import CannotCaptureError

Names = Mapping[int, str]  # of the parameters, by id

_CORNER_ELEMENTS = 1024
# Rounding may make this much of an update differ: its factors are worked out in other precisions.
_TOLERANCE = 1e-3
# The weights that the copies start from. Zeros show an update that is too small to change a 16-bit
# weight, and ones show a weight decay that is small beside the update.
_STARTS = (0.0, 1.0)
_LOSS_SCALE = 4.0


def corner_of(tensor: Tensor) -> Tensor:
    """A copy of its first elements, with as many axes."""
    room = _CORNER_ELEMENTS
    corner = tensor = ranks.local_of(tensor).detach()
    for axis in reversed(range(tensor.dim())):
        corner = corner.narrow(axis, 0, min(tensor.shape[axis], room))
        room //= max(corner.shape[axis], 1)
    return corner.clone(memory_format=torch.contiguous_format)


def _gradient(like: Tensor, noise: Tensor) -> Tensor:
    """A gradient whose sizes run from 1 down to Adam's epsilon. In f16 they stay near 1, since the
    squares of small ones would vanish."""
    values = noise[: like.numel()].view(like.shape)
    if like.dtype == torch.float16:
        values = values + values.sign()
    return values.to(like.dtype, copy=True)


class _Copy:
    """An optimizer of the same class and settings, over corners of the parameters."""

    def __init__(self, original: Any, rates: list[Rate], names: Names, start: float) -> None:
        self.optimizer: Any = object.__new__(type(original))
        vars(self.optimizer).update(vars(original))
        self.optimizer.state, self.optimizer.param_groups = collections.defaultdict(dict), []
        self.parameters: dict[str, Tensor] = {}
        self.rates: list[Rate] = []
        for group in original.param_groups:
            copied = {**group, "params": []}
            self.optimizer.param_groups.append(copied)
            self.rates += [
                dataclasses.replace(rate, group=copied) for rate in rates if rate.group is group
            ]
            for parameter in (one for one in group["params"] if one.requires_grad):
                corner = corner_of(parameter).fill_(start)
                copied["params"].append(corner)
                self.parameters[names[id(parameter)]] = corner
                self.optimizer.state[corner] = {
                    key: corner_of(value) if isinstance(value, Tensor) else value
                    for key, value in original.state.get(parameter, {}).items()
                }

    def make_plain(self) -> None:
        """Takes away what the adapter has added: state made ahead, and counts on the GPU."""
        for group in self.optimizer.param_groups:
            states = [self.optimizer.state[parameter] for parameter in group["params"]]
            # All or none, since PyTorch's fused SGD can't start only some of a group.
            is_new = not any(map(initial_state.has_stepped, states))
            for state in states:
                if is_new:
                    state.clear()
                elif "step" in state and not (group.get("capturable") or group.get("fused")):
                    state["step"] = state["step"].cpu()
        # A recording is verified with a small rate in place of 0.
        for rate in self.rates:
            if rate.entry.key == "lr" and rate.assigned() == 0:
                rate.group["lr"] = float(rate.store["tensor"])

    def step(self, noise: Tensor, **scaling: Tensor) -> None:
        """`scaling` is what a GradScaler tells the optimizer."""
        for parameter in self.parameters.values():
            parameter.grad = _gradient(parameter, noise)
        vars(self.optimizer).update({"grad_scale": None, "found_inf": None} | scaling)
        # PyTorch's wrapper would call the hooks, of this optimizer and of all.
        step = type(self.optimizer).step
        inspect.unwrap(step, stop=lambda one: not hasattr(one, "hooked"))(self.optimizer)

    def values(self, device: torch.device) -> dict[str, Tensor]:
        values = dict(self.parameters)
        for name, parameter in self.parameters.items():
            for key, value in self.optimizer.state[parameter].items():
                if isinstance(value, Tensor):
                    values[f"the {key} of {name}"] = value.to(device)
        return values


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _table(values: dict[str, Tensor], names: list[str]) -> Tensor:
    """A row for each, on the host and in double precision."""
    rows = [_real(values[name]).flatten() for name in names]
    joined = torch.cat(rows).cpu().double().split([len(row) for row in rows])
    return torch.nn.utils.rnn.pad_sequence(list(joined), batch_first=True).nan_to_num(
        0, 1e30, -1e30
    )


def _scalings(optimizer: Any, is_scaled: bool, device: torch.device) -> list[dict[str, Tensor]]:
    """What a GradScaler would say at each step. The last follows one that overflows."""
    if not is_scaled:
        return [{}, {}]
    is_fused = _compat.unscales_itself(optimizer)
    scale = {"grad_scale": torch.full((), _LOSS_SCALE, device=device)} if is_fused else {}
    return [
        scale | {"found_inf": torch.full((), found, device=device)} for found in (0.0, 1.0, 0.0)
    ]


def first_difference(
    ours: dict[str, Tensor], theirs: list[dict[str, Tensor]], least_precision: float = 0.0
) -> str | None:
    """Compares our last values with theirs, which are given at the start and after each step."""
    names = list(theirs[0])
    types = [torch.finfo(value.dtype) for value in theirs[0].values()]
    tables = [_table(values, names) for values in theirs]
    last = tables[-1]
    moved = sum((new - old).norm(dim=1) for old, new in itertools.pairwise(tables))
    away = (_table(ours, names) - last).norm(dim=1)
    epsilon = last.new_tensor([one.eps for one in types])
    smallest = last.new_tensor([one.tiny * _CORNER_ELEMENTS**0.5 for one in types])
    share = (8 * epsilon.clamp(min=least_precision)).clamp(min=_TOLERANCE)
    allowed = share * moved + 2 * epsilon * (last.norm(dim=1) + smallest)
    for row in (away > allowed).nonzero().flatten().tolist():
        return f"{names[row]} is {away[row]:.3g} away, after updates of {moved[row]:.3g}"
    return None


def difference_error(name: str, found: str) -> CannotCaptureError:
    return CannotCaptureError(f"megaaot's form of its update differs from its own: {found}", name)


def _step_both(ours: _Copy, theirs: _Copy, is_scaled: bool, noise: Tensor) -> str | None:
    def copied(values: dict[str, Tensor]) -> dict[str, Tensor]:
        return {key: value.clone() for key, value in values.items()}

    expected = [copied(ours.values(noise.device))]
    theirs.make_plain()
    for index, scaling in enumerate(_scalings(theirs.optimizer, is_scaled, noise.device)):
        with updates.capturable([ours.optimizer], ours.rates, {}):
            ours.step(noise * (index + 1), **scaling)
        # A GradScaler itself skips the step of an optimizer that isn't fused.
        if "grad_scale" in scaling:
            theirs.step(noise * (index + 1), **scaling)
        elif not scaling.get("found_inf"):
            theirs.step(noise * (index + 1))
        # SGD makes no buffer while its momentum is 0, and ours then has to stay as it was.
        expected.append(expected[0] | copied(theirs.values(noise.device)))
    return first_difference(ours.values(noise.device), expected)


def check_stock(
    name: str, optimizer: Any, rates: list[Rate], is_scaled: bool, names: Names
) -> None:
    """Raises CannotCaptureError if a recording would update a parameter or its state otherwise."""
    generator = torch.Generator("cpu").manual_seed(0)
    draws = torch.rand(2, _CORNER_ELEMENTS, generator=generator, device="cpu", dtype=torch.float32)
    noise = (draws[0] - 0.5).sign() * 1e-8 ** draws[1]
    trained = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
    for start in _STARTS if trained else ():
        with torch.no_grad(), torch.autocast(trained[0].device.type, enabled=False):
            ours, theirs = (_Copy(optimizer, rates, names, start) for _ in range(2))
            if found := _step_both(ours, theirs, is_scaled, noise.to(trained[0].device)):
                raise difference_error(name, found)
