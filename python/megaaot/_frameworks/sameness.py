"""Shows that padding a batch changes neither a step's results nor its gradients.

It usually doesn't. But a mean with no mask, a batch norm, and a softmax over the positions all
count the padding. So before a recording is stored, its function is run plainly on a short batch,
and on the same one padded. Dropout is turned off for both, since its draws depend on the shape.

The two must agree up to rounding. In 16 bits that could hide a small term of the loss, so it is
also checked that no gradient at all reaches the embeddings of the padding.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from megaaot._frameworks.unpublished import TorchDispatchMode, argument_names
from megaaot._frameworks.untouched import leaving_untouched

# How far the two may differ, as a share of their size: for one number, and for many. Kernels for
# other shapes round otherwise, TF32 included. Half of the longer batch is padding, so one that
# counts it is much further off.
_TOLERANCES = {"32 bits": (1e-3, 1e-2), "16 bits": (2e-2, 1e-1)}

_LEAK_MAX = 1e-6  # of the gradient of an embedding's output, the share that the padding may get

Values = dict[str, torch.Tensor]


class _WithoutDropout(TorchDispatchMode):
    """Also notes the narrowest floats that are computed."""

    precision = "32 bits"

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        aten, args, kwargs = torch.ops.aten, list(args), dict(kwargs or {})
        if func is aten.bernoulli_.float:
            return args[0].fill_(1)
        if func is aten.native_dropout.default:
            return args[0].clone(), torch.ones_like(args[0], dtype=torch.bool)
        for place, name in enumerate(argument_names(func)[: len(args)]):
            if name == "dropout_p":
                args[place] = 0.0
        kwargs |= dict.fromkeys(kwargs.keys() & {"dropout_p"}, 0.0)
        result = func(*args, **kwargs)
        if isinstance(result, torch.Tensor) and result.is_floating_point() and result.itemsize < 4:
            self.precision = "16 bits"
        return result


def _tensors_in(name: str, value: Any) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield name, value.detach().to("cpu", copy=True)
    elif isinstance(value, int | float):
        yield name, torch.tensor(float(value), device="cpu")
    elif isinstance(value, Mapping | list | tuple):
        for key, one in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors_in(f"{name}[{key!r}]", one)


@contextlib.contextmanager
def _leaving_no_trace(model: torch.nn.Module) -> Iterator[None]:
    """Meanwhile no parameter has a gradient."""
    with contextlib.ExitStack() as undo:
        undo.enter_context(leaving_untouched(next(model.parameters()).device))
        for buffer in model.buffers():
            undo.callback(buffer.data.copy_, buffer.detach().clone())
        for parameter in model.parameters():
            undo.callback(setattr, parameter, "grad", parameter.grad)
            parameter.grad = None
        yield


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


def _observe(model: torch.nn.Module, call: Callable[[], Any]) -> tuple[Values, Values, str]:
    """The call's results, its gradients, and the precision in which it worked."""
    with _leaving_no_trace(model), torch.compiler.set_stance("force_eager"):
        with _WithoutDropout() as mode:
            result = call()
        gradients = {name: one.grad for name, one in model.named_parameters()}
        found = dict(_tensors_in("result", result)), dict(_tensors_in("gradient", gradients))
    return *found, mode.precision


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


def difference(
    model: torch.nn.Module,
    plain: Callable[[], Any],
    padded: Callable[[], Any],
    cuts: Mapping[int, int],
) -> str | None:
    """Makes both calls, and says what differs between them, if anything does. `cuts` gives the
    length of each sequence without its padding, by its length with it."""
    with _shaken(model):
        results, gradients, precision = _observe(model, plain)
        with _tapping(model) as taps:
            other_results, other_gradients, _ = _observe(model, padded)
    for_one, for_many = _TOLERANCES[precision]
    for name in dict.fromkeys([*results, *other_results]):
        if name not in results or name not in other_results:
            return name
        # Classes that are nearly tied may change places, so only the shapes of integers count.
        first, second = results[name], other_results[name]
        if first.numel() > 1 and not first.is_floating_point() and first.shape == second.shape:
            continue
        if _distance({name: first}, {name: second}) > (for_one if first.numel() == 1 else for_many):
            return name
    differs = _distance(gradients, other_gradients) > for_many or _leaks(taps, cuts)
    return "gradients" if differs else None
