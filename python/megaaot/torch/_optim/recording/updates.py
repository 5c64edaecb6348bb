"""Adam's and SGD's updates in forms that a graph can hold.

PyTorch's own are used where they can read the rate from the GPU and, under a GradScaler, skip a
step there. The ones here do the arithmetic of its default, foreach, updates in the same order, and
work out on the GPU, in double precision, what those work out on the host.
"""

import collections
import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam as stock_adam
from torch.optim.sgd import sgd as stock_sgd

from megaaot._errors import UsageError
from megaaot.torch import _compat, _tensors
from megaaot.torch._calls import dtensors
from megaaot.torch._compat import optim, patches, ranks
from megaaot.torch._optim import entries
from megaaot.torch._optim.rates import Rate

Factor = float | Tensor
Tensors = list[Tensor]

# Temporaries are made for this much at a time.
_BATCH_BYTES = 256 << 20
# True to PyTorch's checks, and not the True of a user who asked for its capturable update.
_MADE_CAPTURABLE = 2

# Each is given the parameters and the gradients of an update that is about to be made.
Listener = Callable[[Tensors, Tensors], None]
_listeners: list[Listener] = []


@dataclass(eq=False)
class _Momentum:
    """Hides a momentum from SGD, which asks whether it is 0. A tensor would wait for the GPU."""

    tensor: Tensor


def _factor(value: Any) -> Factor:
    is_live = isinstance(value, Tensor) and _tensors.on_gpu(value)
    return value.double().reshape(()) if is_live else float(value)


def _unless(skip: Tensor | None, neutral: float, value: Factor) -> Factor:
    if skip is None:
        return value
    return (skip.new_zeros((), dtype=torch.float64) + value).masked_fill(skip, neutral)


def _narrow(factor: Tensor, like: Tensor) -> Tensor:
    return factor.to(torch.promote_types(like.dtype, torch.float32))


def _spread(factor: Tensor, tensors: Tensors) -> Iterator[Tensor]:
    """Gives each tensor a factor of its rank. A scalar would be rounded to a 16-bit type."""
    factors = _narrow(factor, tensors[0]).expand(len(tensors))
    return (factors[i].view((1,) * tensor.dim()) for i, tensor in enumerate(tensors))


def _scalars(factor: Tensor, tensors: Tensors) -> Tensors:
    """Given these first, PyTorch 2.11 multiplies and adds a whole list in one kernel."""
    return list(_narrow(factor, tensors[0]).expand(len(tensors)).unbind())


def _multiply(tensors: Tensors, factor: Factor) -> None:
    if not isinstance(factor, Tensor):
        _compat.foreach_mul_(tensors, factor)
    elif tensors[0].element_size() >= 4:
        _compat.foreach_mul_(tensors, _narrow(factor, tensors[0]))
    else:
        for tensor, one in zip(tensors, _spread(factor, tensors), strict=True):
            tensor.mul_(one)


def _add(tensors: Tensors, others: Tensors, factor: Factor) -> None:
    if not isinstance(factor, Tensor):
        _compat.foreach_add_(tensors, others, alpha=factor)
    elif tensors[0].element_size() >= 4:
        _compat.foreach_addcmul_(tensors, _scalars(factor, tensors), others)
    else:
        for tensor, other, one in zip(tensors, others, _spread(factor, tensors), strict=True):
            tensor.addcmul_(other, one)


def _sum(tensors: Tensors, others: Tensors, factor: Factor) -> Tensors:
    if not isinstance(factor, Tensor):
        return list(_compat.foreach_add(tensors, others, alpha=factor))
    if tensors[0].element_size() >= 4:
        return list(optim.foreach_addcmul(tensors, _scalars(factor, tensors), others))
    triples = zip(tensors, others, _spread(factor, tensors), strict=True)
    return [tensor.addcmul(other, one).to(tensor.dtype) for tensor, other, one in triples]


def _lerp(tensors: Tensors, ends: Tensors, weight: Factor) -> None:
    if not isinstance(weight, Tensor):
        _compat.foreach_lerp_(tensors, ends, weight)
        return
    for tensor, end, one in zip(tensors, ends, _spread(weight, tensors), strict=True):
        if tensor.dtype == one.dtype:
            tensor.lerp_(end, one)
        else:
            tensor.copy_(tensor.to(one.dtype).lerp_(end.to(one.dtype), one))


def _is_used(factor: Factor) -> bool:
    return isinstance(factor, Tensor) or factor != 0


def _batches(*columns: Tensors) -> Iterator[list[Tensors]]:
    """Cuts the lists alike, into runs of one real type. An empty list stays empty."""
    by_type: dict[torch.dtype, list[list[int]]] = collections.defaultdict(lambda: [[]])
    sizes: dict[torch.dtype, int] = collections.defaultdict(int)
    for index, tensor in enumerate(columns[0]):
        if sizes[tensor.dtype] >= _BATCH_BYTES:
            by_type[tensor.dtype].append([])
            sizes[tensor.dtype] = 0
        by_type[tensor.dtype][-1].append(index)
        sizes[tensor.dtype] += tensor.numel() * tensor.element_size()
    for run in (run for runs in by_type.values() for run in runs):
        picked = [[column[i] for i in run] if column else [] for column in columns]
        yield [[torch.view_as_real(t) if t.is_complex() else t for t in part] for part in picked]


def _skip_of(settings: dict[str, Any]) -> Tensor | None:
    return None if settings["found_inf"] is None else settings["found_inf"].reshape(()) != 0


def _directions(
    params: Tensors, grads: Tensors, decay: Factor, skip: Tensor | None, settings: dict[str, Any]
) -> Tensors:
    """The gradients, unscaled and with weight decay. In a step that is skipped they are -0.0,
    which changes nothing that it is added to. No factor would cancel an infinity."""
    if settings["grad_scale"] is not None:
        _multiply(grads, 1 / _factor(settings["grad_scale"].double()))
    if settings["maximize"]:
        grads = list(_compat.foreach_neg(grads))
    if _is_used(decay):
        grads = _sum(grads, params, decay)
    return grads if skip is None else [grad.masked_fill(skip, -0.0) for grad in grads]


def _adam_batch(batch: list[Tensors], skip: Tensor | None, settings: dict[str, Any]) -> None:
    params, grads, means, squares, peaks, steps = batch
    beta1, beta2, decay = (_factor(settings[key]) for key in ("beta1", "beta2", "weight_decay"))
    rate = _unless(skip, 0, _factor(settings["lr"]))
    counts = torch.stack(steps).double() + 1
    if skip is None:
        _compat.foreach_add_(steps, 1)
    else:
        _compat.foreach_add_(steps, (~skip).to(steps[0].dtype), alpha=1)
    is_decoupled = settings["decoupled_weight_decay"]
    if is_decoupled and _is_used(decay):
        _multiply(params, 1 - rate * decay)
    grads = _directions(params, grads, 0 if is_decoupled else decay, skip, settings)
    _lerp(means, grads, _unless(skip, 0, 1 - beta1))
    _multiply(squares, _unless(skip, 1, beta2))
    if isinstance(beta2, Tensor):
        _add(squares, list(_compat.foreach_mul(grads, grads)), 1 - beta2)
    else:
        _compat.foreach_addcmul_(squares, grads, grads, 1 - beta2)
    del grads
    if peaks:
        _compat.foreach_maximum_(peaks, squares)
    roots = list(_compat.foreach_sqrt(peaks or squares))
    for root, one in zip(roots, _spread((1 - beta2**counts).sqrt(), roots), strict=True):
        root.div_(one)
    if isinstance(eps := _factor(settings["eps"]), Tensor):
        for root, one in zip(roots, _spread(eps, roots), strict=True):
            root.add_(one)
    else:
        _compat.foreach_add_(roots, eps)
    # PyTorch's one kernel doesn't round the quotient to a 16-bit type.
    if means[0].element_size() >= 4:
        quotients = list(_compat.foreach_div(means, roots))
    else:
        quotients = [mean.float().div_(root) for mean, root in zip(means, roots, strict=True)]
    _add(params, quotients, -(rate / (1 - beta1**counts)))


class _AsByNumber(torch.overrides.TorchFunctionMode):
    """Divides by the rate's tensor as PyTorch divides by a number: as a product with the
    reciprocal, which rounds differently."""

    def __init__(self, rate: Tensor) -> None:
        super().__init__()
        self.rate, self.single = rate, rate.float()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _compat.foreach_div_ and args[1] is self.single:
            return _compat.foreach_mul_(args[0], self.rate.reciprocal().to(args[0][0].dtype))
        return func(*args, **(kwargs or {}))


def _with_single_rate(settings: dict[str, Any]) -> dict[str, Any]:
    rate = settings["lr"]
    return {**settings, "lr": rate.float() if isinstance(rate, Tensor) else rate}


def _announce(params: Tensors, grads: Tensors) -> None:
    """Tells the listeners, except in a compiled update, whose code they would change."""
    if not torch.compiler.is_compiling():
        for listener in _listeners:
            listener(params, grads)


def _begin(params: Tensors, grads: Tensors, *others: Tensors) -> list[Tensors]:
    """Announces the update, and gives its lists with each DTensor's own part in its place."""
    sharded = list(filter(dtensors.is_dtensor, params))
    if sharded:
        grads = list(map(dtensors.placed_as, grads, params))
        torch.autograd.graph.increment_version(sharded)
    _announce(params, grads)
    lists = [params, grads, *others]
    return [list(map(ranks.local_of, one)) for one in lists] if sharded else lists


def adam(*given: Any, **settings: Any) -> None:
    """Stands in for torch.optim.adam.adam."""
    lists: Any = _begin(*given)
    is_stock = settings["fused"] or (
        settings["capturable"] != _MADE_CAPTURABLE and settings["found_inf"] is None
    )
    others = (settings[key] for key in ("beta1", "beta2", "eps", "weight_decay"))
    if not is_stock or any(isinstance(one, Tensor) for one in others):
        skip = _skip_of(settings)
        for batch in _batches(*lists):
            _adam_batch(batch, skip, settings)
    elif (
        settings["fused"] or not isinstance(settings["lr"], Tensor) or torch.compiler.is_compiling()
    ):
        stock_adam(*lists, **_with_single_rate(settings))
    elif settings["lr"].dtype == torch.float64:
        with _AsByNumber(settings["lr"]) as mode:
            stock_adam(*lists, **settings | {"lr": mode.single})
    else:
        stock_adam(*lists, **settings)


def sgd(*given: Any, **settings: Any) -> None:
    """Stands in for torch.optim.sgd.sgd."""
    lists: Any = _begin(*given)
    momentum = settings["momentum"]
    if isinstance(momentum, _Momentum):
        momentum = momentum.tensor
    elif not isinstance(settings["weight_decay"], Tensor) and (
        settings["fused"] or not isinstance(settings["lr"], Tensor)
    ):
        stock_sgd(*lists, **_with_single_rate(settings))
        return
    skip, momentum, decay = _skip_of(settings), _factor(momentum), _factor(settings["weight_decay"])
    for params, grads, buffers in _batches(*lists):
        grads = _directions(params, grads, decay, skip, settings)
        if buffers:
            _multiply(buffers, _unless(skip, 1, momentum))
            _compat.foreach_add_(buffers, grads)
            grads = _sum(grads, buffers, momentum) if settings["nesterov"] else buffers
        _add(params, grads, -_unless(skip, 0, _factor(settings["lr"])))


@contextlib.contextmanager
def capturable(
    optimizers: Iterable[torch.optim.Optimizer],
    rates: list[Rate],
    scalers: dict[str, Any],
    listener: Listener = lambda *_: None,
) -> Iterator[None]:
    """Makes optimizers and scalers use the updates above and these rates, for one call."""
    with patches.replacing_updates(adam, sgd), contextlib.ExitStack() as undo:

        def replace(group: dict[str, Any], key: str, value: Any) -> None:
            undo.enter_context(patches.replacing(group, key, value))

        _listeners.append(listener)
        undo.callback(_listeners.pop)
        for rate in (one for one in rates if not one.is_off()):
            _, _, key, item = rate.entry
            replace(rate.group, key, entries.with_item(rate.group[key], item, rate.store["tensor"]))
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                if not group.get("capturable", True):
                    replace(group, "capturable", _MADE_CAPTURABLE)
                if isinstance(group.get("momentum"), Tensor):
                    replace(group, "momentum", _Momentum(group["momentum"]))
        given = [rate.assigned() for rate in rates]
        for scaler in scalers.values():
            undo.enter_context(patches.replacing_overflow_check(scaler))
        _check_scalers(scalers)
        yield
        _check_scalers(scalers)
        for rate, value in zip(rates, given, strict=True):
            if rate.assigned() is not value:
                raise assignment_refusal(rate.name)


def assignment_refusal(name: str) -> UsageError:
    return UsageError(
        f"the step assigns {name}, which a graph can't do; assign it, or call the scheduler, "
        "between steps"
    )


def _check_scalers(scalers: dict[str, Any]) -> None:
    for name, scaler in scalers.items():
        if _compat.scaler_progress(scaler):
            raise UsageError(
                f"{name} is part of the way through an update, which it keeps track of on the "
                "host; call its unscale_, step and update all in one step"
            )
