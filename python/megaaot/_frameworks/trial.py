"""Runs a step's function plainly, for `sameness`, so that two runs can be compared.

It sees every operator. It turns dropout off, since the draws depend on the shape, and puts back any
tensor that was there before the call and is written by it.
"""

import contextlib
from typing import Any

import torch

from megaaot._frameworks.unpublished import TorchDispatchMode, arguments_of

_aten = torch.ops.aten
# A tensor this short may hold the weights of a loss's terms, which a schedule may start near 0.
_WEIGHTS_MAX, _FAINT, _CLEAR = 16, 0.1, 0.5


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _plain_tensors(value: Any) -> list[torch.Tensor]:
    listed = value if isinstance(value, list | tuple) else [value]
    kinds = (torch.Tensor, torch.nn.Parameter)
    return [one for one in listed if type(one) in kinds and one.layout == torch.strided]


class Trial(TorchDispatchMode):
    """Afterwards `is_narrow` says whether it computed in 16 bits, and `divisors` has each number
    that a mean or a division divided by."""

    def __init__(self, undo: contextlib.ExitStack) -> None:
        super().__init__()
        self.is_narrow = False
        self.divisors: set[float] = set()
        self._undo = undo
        self._made: set[int] = set()  # the addresses of what the call has allocated

    def _given(self, name: str, is_written: bool, value: Any) -> Any:
        """What the operator gets for this argument."""
        if name == "dropout_p":
            return 0.0
        old = [one for one in _plain_tensors(value) if _address(one) not in self._made]
        for one in old if is_written else ():
            self._undo.callback(one.data.copy_, one.detach().clone())
        if is_written or not old or old[0] is not value or value.requires_grad:
            return value
        if value.is_floating_point() and value.dim() < 2 and value.numel() <= _WEIGHTS_MAX:
            return value.masked_fill(value.abs() < _FAINT, _CLEAR)
        return value

    def _note(self, func: Any, args: list[Any], result: Any) -> None:
        given = {_address(one) for argument in args for one in _plain_tensors(argument)}
        made = _plain_tensors(result)
        self._made |= set(map(_address, made)) - given
        self.is_narrow |= any(one.is_floating_point() and one.itemsize < 4 for one in made)
        if func.overloadpacket is _aten.mean and result.numel():
            self.divisors.add(args[0].numel() // result.numel())
        elif func.overloadpacket in (_aten.div, _aten.div_) and type(args[1]) in (int, float):
            self.divisors.add(args[1])

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _aten.bernoulli_.float:
            return args[0].fill_(1)
        if func is _aten.lift_fresh.default:
            self._made.add(_address(args[0]))
        if func is _aten.native_dropout.default:
            result = args[0].clone(), torch.ones_like(args[0], dtype=torch.bool)
        else:
            written = arguments_of(func)
            args = [
                self._given(*about, one) for about, one in zip(written.items(), args, strict=False)
            ]
            kwargs = {k: self._given(k, written[k], one) for k, one in (kwargs or {}).items()}
            result = func(*args, **kwargs)
        self._note(func, args, result)
        return result
