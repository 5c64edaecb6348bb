"""Follows the scalar CPU tensors of an optimizer's step, as `settings` follows its numbers.

The step is given stand-ins. The value of each is a Setting, and its memory holds a NaN: so code
that gets past this mode and reads it there gives a wrong update, which the check then finds. A
compiled function is given scalars on the GPU in their place.
"""

import contextlib
import sys
import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megaaot.torch import _compat, _tensors
from megaaot.torch._compat import optim
from megaaot.torch._optim import entries, program
from megaaot.torch._optim.recording import operators, settings
from megaaot.torch._optim.recording.settings import CannotCaptureError, Setting, Tape, leaves

_UNARY = ("neg", "abs", "sqrt", "rsqrt", "reciprocal", "square", "exp", "log", "sin", "cos")
_BINARY = ("add", "sub", "mul", "div", "pow", "minimum", "maximum", "clamp_min", "clamp_max")
_REFLECTED = {"rsub": "sub", "rpow": "pow"}
_CASTS = ("float", "double", "half", "bfloat16")
_CONVERSIONS = ("to", "cpu", "cuda", "clone", *_CASTS)
_MAKERS = ("tensor", "as_tensor")
# These don't read a tensor's values.
_IDLE = {"get", "dim", "size", "numel", "is_floating_point", "is_complex", "element_size", "hash"}
_IDLE |= {"detach", "view", "reshape", "squeeze", "unsqueeze", "contiguous", "untyped_storage"}


@dataclass
class _Cell:
    tensor: Tensor
    version: int
    setting: Setting


def _type_name(value: Any) -> str:
    return str(value.dtype).removeprefix("torch.") if torch.is_tensor(value) else program.NUMBER


class Scalars(torch.overrides.TorchFunctionMode):
    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self.has_computed = False  # whether the step has changed a tensor yet
        self.is_coarse = False  # whether it may have computed in 16 bits
        self._tape = tape
        self._cells: dict[int | None, _Cell] = {}  # by storage, which a view shares
        self._is_in_compiled = False
        _compat.leave_alone([Scalars.__torch_function__.__code__])

    def stand_in(self, setting: Setting, dtype: torch.dtype, shape: Any = ()) -> Tensor:
        poison = torch.nan if dtype.is_floating_point else torch.iinfo(dtype).min
        tensor = program.scalar(poison, dtype).view(shape)
        self._cells[_tensors.storage_of(tensor)] = _Cell(
            tensor, _compat.version_of(tensor), setting
        )
        return tensor

    def _cell(self, value: Any) -> _Cell | None:
        is_small = type(value) is Tensor and value.is_cpu and value.numel() == 1
        return self._cells.get(_tensors.storage_of(value)) if is_small else None

    def setting_of(self, value: Any) -> Any:
        """The value of a stand-in. Anything else is returned as it is."""
        cell = self._cell(value)
        if cell is not None and _compat.version_of(cell.tensor) != cell.version:
            raise CannotCaptureError("it changes a CPU tensor in a way that megaaot can't follow")
        return value if cell is None else cell.setting

    def _is_hosts(self, tensor: Tensor) -> bool:
        return bool(self._cell(tensor)) or (tensor.dim() == 0 and not _tensors.on_gpu(tensor))

    def _number(self, value: Any) -> Any:
        """The number that a scalar on the host stands for. Anything else is returned as it is."""
        if not torch.is_tensor(value) or not self._is_hosts(value):
            return value
        return self.setting_of(value) if self._cell(value) else value.item()

    def _cast(self, value: Any, dtype: torch.dtype) -> Setting:
        return self._tape.apply(f"cast {str(dtype).removeprefix('torch.')}", self._number(value))

    def _convert(self, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Makes a tensor of a Setting, or of another stand-in. It may be on the GPU."""
        source = args[0]
        wanted: list[Any] = [self._tape.device] if name == "cuda" else []  # devices and types
        if name in _CASTS:
            wanted.append(function(source).dtype)
        for one in (*args[1:], *kwargs.values()):
            wanted += (one.device, one.dtype) if torch.is_tensor(one) else (one,)
        own = source if torch.is_tensor(source) else torch.tensor(source.value, device="cpu")
        dtype = next((one for one in wanted if isinstance(one, torch.dtype)), own.dtype)
        devices = [torch.device(one) for one in wanted if isinstance(one, str | torch.device)]
        if any(device.type != "cpu" for device in devices):
            return self._tape.on_gpu(self._cast(source, dtype), dtype).clone().view(own.shape)
        is_copy = name in ("clone", "tensor") or kwargs.get("copy") or own is not source
        if dtype == own.dtype and not is_copy:
            return source
        return self.stand_in(self._cast(source, dtype), dtype, own.shape)

    def _compute(self, name: str, is_in_place: bool, args: Any, kwargs: dict[str, Any]) -> Any:
        """Does arithmetic among the host's scalars, or returns NotImplemented."""
        first, operands = args[0], list(args)
        alpha = kwargs.get("alpha", 1)
        if kwargs.keys() - {"alpha"} or type(alpha) is Setting or alpha != 1:
            return NotImplemented
        cell = self._cell(first) if is_in_place else None
        if is_in_place and cell is None:
            return NotImplemented
        if cell and name in ("fill", "copy", "zero"):
            cell.setting = self._cast(args[1] if args[1:] else 0, first.dtype)
            return first
        if name == "rdiv":
            name, operands[0] = "mul", self._compute("reciprocal", False, [first], {})
        elif name in _REFLECTED:
            name, operands = _REFLECTED[name], operands[::-1]
        if name not in (_UNARY if len(args) == 1 else (*_BINARY, *program.COMPARISONS)):
            return NotImplemented
        operation = " ".join([name, *map(_type_name, operands)])
        result = self._tape.apply(operation, *map(self._number, operands))
        if name in program.COMPARISONS:
            return torch.tensor(self._tape.decide(result), device="cpu")
        if cell:
            cell.setting = self._cast(result, first.dtype)
            return first
        plain = [one.value if type(one) is Setting else one for one in operands]
        with _compat.without_modes():
            like = getattr(torch, name)(*plain)
        return self.stand_in(result, like.dtype, like.shape)

    def _on_host(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, is_in_place, is_foreach = operators.name_of(function)
        if is_foreach:
            calls = operators.one_by_one(args, kwargs)
            results = [self._compute(name, is_in_place, *call) for call in calls]
            if not any(one is NotImplemented for one in results):
                return results
        elif name in ("item", "bool"):
            return self._number(args[0]) if name == "item" else bool(self._number(args[0]))
        elif name in (*_CONVERSIONS, *_MAKERS) and function is not Tensor.__float__:
            if type(args[0]) in (Setting, Tensor):
                return self._convert(name, function, args, kwargs)
        elif (result := self._compute(name, is_in_place, args, kwargs)) is not NotImplemented:
            return result
        if is_in_place or "out" in kwargs:
            raise CannotCaptureError(f"it calls {function.__name__} on a CPU tensor")
        return function(*self._baked(args), **self._baked(kwargs))

    def _baked(self, value: Any) -> Any:
        def bake(one: Any) -> Any:
            if self._cell(one) is None:
                return one
            number = self._tape.bake(self.setting_of(one))
            return torch.tensor(number, dtype=one.dtype, device="cpu").view(one.shape)

        return operators.baked(self._tape, settings.mapped(bake, value))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, (name, is_in_place, _) = kwargs or {}, operators.name_of(func)
        if settings.is_megaaots(sys._getframe(1)):
            return func(*args, **kwargs)
        self.has_computed |= is_in_place
        given = list(leaves(args, kwargs))
        self.is_coarse |= any(torch.is_tensor(one) and one.itemsize == 2 for one in given)
        has_setting = any(type(one) is Setting for one in given)
        if not has_setting and (name in _IDLE or not any(map(self._cell, given))):
            result = func(*args, **kwargs)
            # One that the step makes may be given a Setting later.
            is_new = name in _MAKERS and entries.is_number(args[0]) and result.dtype != torch.bool
            if is_new and entries.is_host_scalar(result):
                return self.stand_in(self._tape.constant(result.item()), result.dtype)
            return result
        tensors = [one for one in given if torch.is_tensor(one)]
        if args and (name == "to" or all(map(self._is_hosts, tensors))):
            return self._on_host(func, args, kwargs)
        if is_in_place and any(map(self._cell, leaves(args[0]))):
            raise CannotCaptureError("it reads a value from the GPU")
        numbers = settings.mapped(self._number, (args, kwargs))
        if not operators.has_form(func, *numbers):
            return func(*self._baked(args), **self._baked(kwargs))
        return operators.dispatch(self._tape, func, *numbers)

    def _call_compiled(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        if self._is_in_compiled:
            return function(*args, **kwargs)
        made: list[Tensor] = []

        def convert(one: Any) -> Any:
            if self._cell(one) is None:
                return operators.baked(self._tape, one)
            # A copy, since Inductor takes its arguments to be aligned, and to share no memory.
            scalar = self._tape.on_gpu(self.setting_of(one), one.dtype)
            made.append(scalar.view(one.shape).clone())
            return made[-1]

        self._is_in_compiled = self.has_computed = self.is_coarse = True
        try:
            with optim.without_innermost_mode(), settings.plain_math():
                args, kwargs = settings.mapped(convert, (args, kwargs))
                # PyTorch's kernels round a scalar on the GPU to their type, and Inductor's don't.
                compiler = getattr(_compat.compiled_backend(function), "compiler_name", None)
                sizes = {one.itemsize for one in leaves(args, kwargs) if torch.is_tensor(one)}
                if made and 2 in sizes and compiler != "inductor":
                    raise CannotCaptureError("its compiler would round a setting to 16 bits")
                versions = list(map(_compat.version_of, made))
                result = function(*args, **kwargs)
                if versions != list(map(_compat.version_of, made)):
                    raise CannotCaptureError("a compiled function of its changes a CPU tensor")
                return result
        finally:
            self._is_in_compiled = False

    @contextlib.contextmanager
    def following(self, compiled: list[types.FunctionType]) -> Iterator[None]:
        """Goes around an optimizer's step, which may call these compiled functions."""
        try:
            with (
                optim.intercepting(compiled, self._call_compiled, _compat.leave_alone),
                # The check compiles each function again, for the scalars that the user gave it.
                optim.allowing_more_compiles(2),
                settings.following_math(),
                self,
            ):
                yield
        finally:
            # A cached function may have kept one.
            with _compat.without_modes():
                for cell in self._cells.values():
                    cell.tensor.data.fill_(cell.setting.value)
