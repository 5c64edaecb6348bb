"""Finds the state that any optimizer's first step makes, with no GPU, compiler or memory.

A copy of the optimizer takes a step on meta tensors, which have shapes and no values. Each new
entry must start as a constant, and a step from those constants must do what the first step did.
Then one graph serves for every step, over a state that is made ahead.
"""

import dataclasses
import functools
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megaaot.torch import _compat, _tensors
from megaaot.torch._compat import optim
from megaaot.torch._optim import entries
from megaaot.torch._optim.entries import ATTRIBUTE, GROUP, STATE, Entry
from megaaot.torch._optim.isolation import UnfitError, isolated

_CONSTANTS = {"zeros": 0, "ones": 1}
_COPIES = ("clone", optim.CONVERSION)
_PLAIN = (type(None), bool, str)


class Filled(NamedTuple):
    """A tensor on the GPU that starts with one value throughout."""

    like: Tensor
    value: Any


Starts = dict[Entry, Any]  # each new entry's first value: a Filled, or a value on the host


def _storage(tensor: Tensor) -> int:
    return _compat.storage_id(tensor.untyped_storage())


def _describe(values: Any, tensors: list[Tensor]) -> tuple[Any, ...]:
    """What tells these arguments from others. The tensors among them are added to `tensors`."""
    parts = []
    for one in values:
        if type(one) in (list, tuple):
            parts.append(_describe(one, tensors))
        elif isinstance(one, Tensor):
            tensors.append(one)
            is_known = one.is_meta or one.is_cuda
            parts.append((one.dtype, one.shape, one.stride(), is_known or repr(one.tolist())))
        else:
            parts.append(one)
    return tuple(parts)


class _Operator(NamedTuple):
    namespace: str
    name: str
    writes: bool
    is_in_place: bool  # whether it only changes values, and returns its first argument or nothing
    returns: int
    waits: bool


@functools.cache
def _operator(func: Any) -> _Operator:
    schema, waits = _compat.schema_of(func), torch.Tag.data_dependent_output in func.tags
    has_out = any(one.is_out for one in schema.arguments)
    is_simple = not has_out and torch.Tag.inplace_view not in func.tags and len(schema.returns) < 2
    is_in_place = schema.is_mutable and is_simple
    return _Operator(
        *optim.operator_of(func), schema.is_mutable, is_in_place, len(schema.returns), waits
    )


class _Operators(_compat.TorchDispatchMode):
    """Logs what the GPU would do, and notes the value that each new tensor starts with."""

    def __init__(self, layouts: dict[Any, Any]) -> None:
        super().__init__()
        self.log: list[Any] = []
        self.first: dict[int, Any] = {}  # by storage: a number, or a copy of a host's tensor
        self.owned: dict[int, Tensor] = {}  # the host's tensors that the copy may change
        self._constant: dict[int, Tensor] = {}  # those that still have their first value
        self._numbers: dict[int, tuple[int, Tensor]] = {}
        self._layouts = layouts  # of the results of earlier calls

    def _on_host(self, func: Any, args: Any, kwargs: Any, given: list[Tensor]) -> Any:
        written = _tensors.operands(args[0], kwargs.get("out")) if _operator(func).writes else []
        if any(_storage(one) not in self.owned for one in written):
            raise UnfitError("it changes a tensor that it doesn't hold itself")
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise UnfitError("it draws random numbers on the host")
        result = func(*args, **kwargs)
        old = () if _operator(func).name == "lift_fresh" else set(map(_storage, given))
        for made in (one for one in _tensors.operands(result) if _storage(one) not in old):
            self.owned[_storage(made)], self.first[_storage(made)] = made, made.clone()
        return result

    def _value_made(self, name: str, args: Any) -> Any:
        stem = name.removeprefix("new_").partition("_")[0]
        if stem == "full":
            return args[-1]
        if name in _COPIES and _storage(args[0]) in self._constant:
            return self.first[_storage(args[0])]
        return _CONSTANTS.get(stem)

    def _result(self, func: Any, args: Any, kwargs: Any, signature: Any) -> Any:
        """Most meta kernels are slow Python, and most calls repeat an earlier one's shapes."""
        if (layout := self._layouts.get(signature)) is not None:
            return torch.empty_strided(*layout[:2], dtype=layout[2], device="meta")
        result = func(*args, **kwargs)
        # Not by its schema, since a matmul's `_unsafe_view` doesn't say that it gives a view.
        is_new = isinstance(result, Tensor) and not _operator(func).writes
        if is_new and _storage(result) not in map(_storage, _tensors.operands(args)):
            self._layouts[signature] = result.shape, result.stride(), result.dtype
        return result

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, operator = kwargs or {}, _operator(func)
        if operator.namespace == "profiler" or operator.name == "detach":
            return func(*args, **kwargs)
        if "c10d" in operator.namespace:
            raise UnfitError("it communicates with other ranks")
        given: list[Tensor] = []
        signature = func, _describe((*args, *kwargs.items()), given)
        if any([one.is_cuda for one in given]):
            raise UnfitError("it uses a GPU tensor that it doesn't hold itself")
        storages = [(_storage(one), one) for one in given if one.is_meta]
        device = kwargs.get("device")
        is_for_host = device is not None and device.type == "cpu"
        if not storages and (is_for_host or device is None):
            return self._on_host(func, args, kwargs, given)
        if is_for_host or operator.waits:
            raise UnfitError("it reads a value from the GPU")
        if operator.is_in_place:
            result: Any = args[0] if operator.returns else None
        else:
            kwargs = kwargs if device is None else kwargs | {"device": torch.device("meta")}
            result = self._result(func, args, kwargs, signature)
        if not operator.writes and (value := self._value_made(operator.name, args)) is not None:
            self.first[_storage(result)], self._constant[_storage(result)] = value, result
            return result
        for storage, _ in storages if operator.writes else ():
            self._constant.pop(storage, None)
        # Each tensor is named by when it was first used, which shows what flows where.
        names = [self._numbers.setdefault(at, (len(self._numbers), t))[0] for at, t in storages]
        self.log.append((signature, names))
        return result


@dataclasses.dataclass
class _Run:
    """One step of a copy. `graded` are the numbers of the parameters that have a gradient."""

    optimizer: Any
    graded: Collection[int]
    is_emptied: bool
    starts: Starts = dataclasses.field(default_factory=dict)
    layouts: dict[Any, Any] = dataclasses.field(default_factory=dict)

    def _convert(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            self._shared.append(value)
            return value
        if id(value) not in self._parameters and entries.is_host_scalar(value):
            return self._own(value)
        if not _tensors.on_gpu(value):
            return value
        meta = _meta(value)
        if id(value) in self._parameters:
            meta = torch.nn.Parameter(meta, value.is_floating_point() or value.is_complex())
            vars(meta).update(vars(value))
            if self._parameters[id(value)] in self.graded:
                meta.grad = torch.empty_like(meta, dtype=getattr(value, "grad_dtype", None))
        return meta

    def _own(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            value = value.clone()
            self.mode.owned[_storage(value)] = value
        return _meta(value.like) if isinstance(value, Filled) else value

    def step(self) -> None:
        self.mode, self._shared = _Operators(self.layouts), [type(self.optimizer)]
        parameters = entries.parameters_of(self.optimizer)
        self._parameters = {id(one): number for number, one in enumerate(parameters)}
        twin = entries.twin_of(self.optimizer, self._convert)
        if self.is_emptied:
            twin.state.clear()
        parameters = entries.parameters_of(twin)
        for entry, value in self.starts.items():
            entries.make_holder(twin, parameters, entry)[entry.key] = self._own(value)
        storages = [_storage(one) for one in parameters]
        self.before = entries.entries_of(twin, (GROUP, STATE, ATTRIBUTE))
        with isolated(self._shared, _Operators.__torch_dispatch__), self.mode:
            twin.step()
        self.after = entries.entries_of(twin, (GROUP, STATE, ATTRIBUTE))
        if storages != [_storage(one) for one in parameters]:
            raise UnfitError("it gives a parameter other memory")
        if not twin.state.keys() <= set(parameters):
            raise UnfitError("it keeps state that is no parameter's")

    def _start_of(self, entry: Entry, value: Any) -> Any:
        """A guess, which a second run tries: a count that a first step leaves at 1 starts at 0."""
        if entry.part != ATTRIBUTE and type(entry.key) is str:
            if type(value) in _PLAIN or entries.is_number(value):
                return value - 1 if type(value) is not bool and value == 1 else value
            first = self.mode.first.get(_storage(value)) if type(value) is Tensor else None
            if entries.is_host_scalar(first) and entries.is_host_scalar(value):
                return first
            if first is not None and value.is_meta and _compat.base_of(value) is None:
                return Filled(value, first)
        raise UnfitError(f"its first step makes {entry.key}, which isn't simply a constant")

    def new_entries(self) -> Starts:
        new = {entry: one for entry, one in self.after.items() if entry not in self.before}
        made = [_storage(one) for one in new.values() if isinstance(one, Tensor)]
        if len(set(made)) < len(made):
            raise UnfitError("its first step makes entries that share their memory")
        return {entry: self._start_of(entry, value) for entry, value in new.items()}

    def check_entries_stay(self) -> None:
        for entry in self.before.keys() | self.after.keys():
            old, new = self.before.get(entry, self), self.after.get(entry, self)
            is_number = entry.part != ATTRIBUTE and entries.is_scalar(old)
            if old is not new and not (is_number and entries.is_scalar(new)):
                raise UnfitError(f"it replaces its {entry.key} at each step")

    def outcome(self) -> Any:
        scalars = {k: entries.value_of(v) for k, v in self.after.items() if entries.is_scalar(v)}
        return self.mode.log, scalars


def _meta(like: Tensor) -> Tensor:
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="meta")


def _starts(optimizer: Any, graded: Collection[int]) -> Starts:
    first = _Run(optimizer, graded, is_emptied=True)
    try:
        first.step()
    except KeyError:
        # One that makes its state as it is constructed, as Adagrad does, can't step without it.
        first.is_emptied = False
        first.step()
    starts = first.new_entries()
    again = dataclasses.replace(first, starts=starts) if starts else first
    if starts:
        again.step()
    again.check_entries_stay()
    if again.outcome() != first.outcome():
        raise UnfitError("its first step differs from the later ones")
    return starts


def starts_of(optimizer: Any, graded: Collection[int]) -> Starts | str:
    """What a first step makes, if these parameters have gradients. Otherwise, the reason why that
    can't be made ahead. An optimizer that has stepped gets the answer that a new one would."""
    try:
        with torch.inference_mode(False):
            return _starts(optimizer, graded)
    except UnfitError as unfit:
        return str(unfit)
    except Exception as error:
        return f"a step on tensors with no values raises {type(error).__name__}"
