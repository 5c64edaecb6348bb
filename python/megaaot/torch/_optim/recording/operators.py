"""PyTorch's operators that take a number, in forms that read it from the GPU.

A kernel that is given a number works in single precision at least, even on 16-bit tensors. Each
form here does the same arithmetic in the same order, so it rounds as that kernel does. An operator
with no form here gets the number itself, which is then baked.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megaaot.torch import _compat
from megaaot.torch._compat import optim
from megaaot.torch._optim.recording.settings import Setting, Tape, leaves, mapped

Form = tuple[Any, ...]  # a function that has `out`, and its operands

_SYNONYMS = {"true_divide": "div", "truediv": "div", "divide": "div", "multiply": "mul"}
_SYNONYMS |= {"subtract": "sub", "clip": "clamp", "rtruediv": "rdiv", "rmul": "mul", "radd": "add"}
_SYNONYMS |= {f"i{name}": f"{name}_" for name in ("add", "sub", "mul", "div", "pow")}
_SYNONYMS |= {"itruediv": "div_"}


def name_of(function: Any) -> tuple[str, bool, bool]:
    """An operator's plain name, whether it works in place, and whether it works on lists."""
    name: str = getattr(function, "__name__", "")
    is_foreach = name.startswith(optim.FOREACH)
    name = name[2:-2] if name.endswith("__") else name.removeprefix(optim.FOREACH)
    name = _SYNONYMS.get(name, name)
    stem = name.removesuffix("_")
    return _SYNONYMS.get(stem, stem), stem != name, is_foreach


def one_by_one(args: Any, kwargs: dict[str, Any]) -> list[tuple[list[Any], dict[str, Any]]]:
    """The arguments of an operator on lists, as those of one call for each tensor."""

    def pick(value: Any, index: int) -> Any:
        return value[index] if type(value) in (list, tuple) else value

    return [
        ([pick(one, index) for one in args], {k: pick(one, index) for k, one in kwargs.items()})
        for index in range(len(args[0]))
    ]


def _precision(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _wide(tensor: Any) -> Any:
    return tensor.to(_precision(tensor.dtype)) if torch.is_tensor(tensor) else tensor


def _add(x: Any, other: Any, *, alpha: Any = 1) -> Form:
    if type(alpha) is not Setting and alpha == 1:
        return torch.add, x, other
    if torch.is_tensor(other):
        return torch.addcmul, x, other, alpha
    return torch.add, x, other * alpha


def _sub(x: Any, other: Any, *, alpha: Any = 1) -> Form:
    is_plain = type(alpha) is not Setting and alpha == 1
    return (torch.sub, x, other) if is_plain else _add(x, other, alpha=-alpha)


def _div(x: Any, other: Any) -> Form:
    """PyTorch divides by a number as a product with its reciprocal."""
    return (torch.div, x, other) if torch.is_tensor(other) else (torch.mul, x, 1 / other)


def _addcmul(x: Any, tensor1: Any, tensor2: Any, value: Any = 1) -> Form:
    if not (torch.is_tensor(tensor1) and torch.is_tensor(tensor2)):
        tensor, number = sorted([tensor1, tensor2], key=torch.is_tensor, reverse=True)
        return torch.addcmul, x, tensor, number * value
    return torch.addcmul, x, _wide(tensor1) * tensor2, value


def _addcdiv(x: Any, tensor1: Any, tensor2: Any, value: Any = 1) -> Form:
    return torch.addcmul, x, _wide(tensor1) / tensor2, value


def _lerp(x: Tensor, end: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
    """torch.lerp takes only tensors of one type."""
    if out is not None and x.dtype == end.dtype == weight.dtype:
        return torch.lerp(x, end, weight, out=out)
    result = torch.lerp(x.to(weight.dtype), end.to(weight.dtype), weight)
    return result if out is None else out.copy_(result)


def _clamp(x: Any, min: Any = None, max: Any = None) -> Form:
    return torch.clamp, x, min, max


def _fill(x: Tensor, value: Tensor, out: Tensor | None = None) -> Tensor:
    return (torch.empty_like(x) if out is None else out).copy_(value)


_FORMS: dict[str, Callable[..., Form]] = {
    "add": _add,
    "sub": _sub,
    "rsub": lambda x, other: (torch.sub, other, x),
    "mul": lambda x, other: (torch.mul, x, other),
    "div": _div,
    "rdiv": lambda x, other: (torch.mul, x.reciprocal(), other),
    "addcmul": _addcmul,
    "addcdiv": _addcdiv,
    "lerp": lambda x, end, weight: (_lerp, x, end, weight),
    "clamp": _clamp,
    "clamp_min": lambda x, min: _clamp(x, min),
    "clamp_max": lambda x, max: _clamp(x, None, max),
    "maximum": _clamp,
    "minimum": lambda x, other: _clamp(x, None, other),
    "fill": lambda x, value: (_fill, x, value),
    "copy": lambda x, value, non_blocking=False: (_fill, x, value),
}


def _run(tape: Tape, form: Callable[..., Form], is_in_place: bool, args: Any, kwargs: Any) -> Any:
    tensors = [one for one in leaves(args, kwargs) if torch.is_tensor(one)]
    # A scalar counts for the result's type only among scalars.
    ranked = [one for one in tensors if one.dim()] or tensors
    dtype = functools.reduce(torch.promote_types, (one.dtype for one in ranked))
    # So a number becomes a tensor with axes, or it would be rounded to a 16-bit type.
    shape = (1,) * max(one.dim() for one in tensors)
    function, *operands = form(*args, **kwargs)
    for index, one in enumerate(operands):
        if one is not None and not torch.is_tensor(one):
            operands[index] = tape.on_gpu(tape.constant(one), _precision(dtype)).view(shape)
    return function(*operands, out=args[0]) if is_in_place else function(*operands).to(dtype)


def _run_on_lists(tape: Tape, name: str, is_in_place: bool, args: Any, kwargs: Any) -> Any:
    """One kernel serves a whole list only for these, which take a tensor for their number."""
    whole = {"mul": _compat.foreach_mul_, "add": _compat.foreach_add_}.get(name)
    dtype, has_one_number = args[0][0].dtype, type(args[-1]) is Setting and not kwargs
    is_wide = all(one.dtype == dtype == _precision(dtype) for one in args[0])
    if whole and is_in_place and has_one_number and is_wide:
        options = {"alpha": 1} if name == "add" else {}
        return whole(args[0], tape.on_gpu(args[1], dtype), **options)
    form = _FORMS[name]
    if name == "div" and type(args[1]) in (list, tuple):
        # With a list of numbers, PyTorch does divide.
        form = lambda x, other: (torch.div, x, other)  # noqa: E731
    results = tuple(_run(tape, form, is_in_place, *one) for one in one_by_one(args, kwargs))
    return args[0] if is_in_place else results


def has_form(function: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    name, is_in_place, _ = name_of(function)
    tensors = [one for one in leaves(args, kwargs) if torch.is_tensor(one)]
    if name not in _FORMS or not args or not tensors or {"out", "rounding_mode"} & kwargs.keys():
        return False
    # `add(alpha, other)` and its like are forms that PyTorch has deprecated.
    if name in ("add", "sub") and len(args) > 2:
        return False
    if name in ("addcmul", "addcdiv") and len(args) > 3 and torch.is_tensor(args[3]):
        return False
    # `out` can't be differentiated.
    if is_in_place and torch.is_grad_enabled() and any(one.requires_grad for one in tensors):
        return False
    return all(one.is_floating_point() and one.itemsize > 1 for one in tensors)


def baked(tape: Tape, value: Any) -> Any:
    return mapped(lambda one: tape.bake(one) if type(one) is Setting else one, value)


def dispatch(tape: Tape, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls one of PyTorch's functions, some of whose arguments are Settings."""
    name, is_in_place, is_foreach = name_of(function)
    if not has_form(function, args, kwargs):
        return function(*baked(tape, args), **baked(tape, kwargs))
    if is_foreach:
        return _run_on_lists(tape, name, is_in_place, args, kwargs)
    return _run(tape, _FORMS[name], is_in_place, args, kwargs)
