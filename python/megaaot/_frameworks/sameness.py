"""Shows that padding a batch changes neither a step's results nor its gradients.

It usually doesn't. But a mean with no mask, a batch norm, and a softmax over the positions all
count the padding. So before a recording is stored, its function is run plainly on a short batch,
and on the same one padded.

The two must agree up to rounding. That could hide a small term of the loss, so two more things must
hold exactly: no gradient reaches the padding's embeddings, and both divide by the same numbers.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from megaaot._frameworks.text import leaves
from megaaot._frameworks.trial import Trial
from megaaot._frameworks.untouched import leaving_untouched

# How far the two may differ, as a share of their size: for one number, and for many. Kernels for
# other shapes round otherwise, TF32 included. Half of the longer batch is padding, so one that
# counts it is much further off.
_WIDE_TOLERANCES, _NARROW_TOLERANCES = (1e-3, 1e-2), (2e-2, 1e-1)

_LEAK_MAX = 1e-6  # of the gradient of an embedding's output, the share that the padding may get

Values = dict[str, torch.Tensor]


class _Outcome(NamedTuple):
    results: Values  # and what the call assigned to its owner's attributes
    gradients: Values
    trial: Trial


def _values_in(name: str, whole: Any) -> Values:
    """Copies of its tensors and its numbers, on the host."""
    found = (
        pair for pair in leaves(name, whole) if isinstance(pair[1], torch.Tensor | int | float)
    )
    return {path: torch.as_tensor(one).detach().to("cpu", copy=True) for path, one in found}


@contextlib.contextmanager
def _shaken(model: torch.nn.Module) -> Iterator[None]:
    """Adds noise to the trained weights meanwhile. A term that compares the model with its own
    starting point, as a distillation's may, would otherwise be 0 and show nothing."""
    with contextlib.ExitStack() as undo:
        with leaving_untouched(next(model.parameters()).device):
            for one in (one.data for one in model.parameters() if one.requires_grad):
                undo.callback(one.copy_, one.to("cpu", copy=True))
                size = one.norm().item() / math.sqrt(one.numel() or 1)
                one.add_(torch.randn_like(one), alpha=0.2 * size or 0.02)
        yield


@contextlib.contextmanager
def _tapping(model: torch.nn.Module) -> Iterator[list[torch.Tensor]]:
    """Adds zeros to each embedding's output, to get its gradient even if it is frozen."""
    taps: list[torch.Tensor] = []

    def tap(_: Any, __: Any, output: torch.Tensor) -> torch.Tensor:
        if output.dim() != 3 or not torch.is_grad_enabled():
            return output
        taps.append(torch.zeros_like(output, requires_grad=True))
        return output + taps[-1]

    with contextlib.ExitStack() as undo:
        for one in (one for one in model.modules() if isinstance(one, torch.nn.Embedding)):
            undo.enter_context(one.register_forward_hook(tap))
        yield taps


def _leaks(taps: list[torch.Tensor], cuts: Mapping[int, int]) -> bool:
    found = (one.grad.float() for one in taps if one.grad is not None and one.shape[1] in cuts)
    return any(one[:, cuts[one.shape[1]] :].norm() > _LEAK_MAX * one.norm() for one in found)


def _observe(model: torch.nn.Module, owner: object, call: Callable[[], Any]) -> _Outcome:
    """Makes the call, with no gradients at its start, and leaves no trace of it."""
    with contextlib.ExitStack() as undo:
        undo.enter_context(leaving_untouched(next(model.parameters()).device, owner))
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        # A batch norm writes to its buffers without saying so.
        for buffer in model.buffers():
            undo.callback(buffer.data.copy_, buffer.detach().clone())
        for parameter in model.parameters():
            undo.callback(setattr, parameter, "grad", parameter.grad)
            parameter.grad = None
        before = dict(vars(owner))
        with Trial(undo) as trial:
            returned = call()
        results = _values_in("result", returned)
        for name, value in vars(owner).items():
            results.update(() if value is before.get(name) else _values_in(f"self.{name}", value))
        gradients = {name: one.grad for name, one in model.named_parameters()}
        return _Outcome(results, _values_in("gradient", gradients), trial)


def _distance(first: Values, second: Values) -> float:
    """Between two sets of tensors, as a share of the first's size. An overflow in the first shows
    nothing, and counts as no distance."""
    if {n: t.shape for n, t in first.items()} != {n: t.shape for n, t in second.items()}:
        return math.inf
    size = math.hypot(*(one.double().norm().item() for one in first.values()))
    gap = math.hypot(*((one.double() - second[n]).norm().item() for n, one in first.items()))
    if not math.isfinite(size) or gap == 0:
        return 0.0
    return gap / size if size and math.isfinite(gap) else math.inf


def _different_result(
    results: Values, others: Values, tolerances: tuple[float, float]
) -> str | None:
    for name in dict.fromkeys([*results, *others]):
        if name not in results or name not in others:
            return name
        first, second = results[name], others[name]
        has_many = first.numel() > 1
        # Classes that are nearly tied may change places, so only the shapes of integers count.
        if has_many and not first.is_floating_point() and first.shape == second.shape:
            continue
        if _distance({name: first}, {name: second}) > tolerances[has_many]:
            return name
    return None


def difference(
    model: torch.nn.Module,
    owner: object,
    calls: tuple[Callable[[], Any], Callable[[], Any]],
    cuts: Mapping[int, int],
) -> str | None:
    """Makes a call without padding and one with, and says what differs, if anything does.

    owner: the user's object, whose method is the step.
    cuts: the length of each sequence without its padding, by its length with it.
    """
    with _shaken(model):
        plain = _observe(model, owner, calls[0])
        with _tapping(model) as taps:
            padded = _observe(model, owner, calls[1])
    tolerances = _NARROW_TOLERANCES if plain.trial.is_narrow else _WIDE_TOLERANCES
    if name := _different_result(plain.results, padded.results, tolerances):
        return name
    if _distance(plain.gradients, padded.gradients) > tolerances[1] or _leaks(taps, cuts):
        return "gradients"
    return "means, which count it" if plain.trial.divisors != padded.trial.divisors else None
