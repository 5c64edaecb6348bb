"""Noticing what a block does besides returning its outputs. A graph would lose most of it."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from megaaot.torch import _compat, _tensors
from megaaot.torch._block.contents import Contents
from megaaot.torch._calls import wrappers


def version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else _compat.version_of(tensor)


def names_in(tensors: Mapping[str, torch.Tensor], storages: set[int | None]) -> set[str]:
    return {name for name, tensor in tensors.items() if _tensors.storage_of(tensor) in storages}


def _mark(tensor: torch.Tensor) -> None:
    """Marks a storage as copy-on-write. PyTorch takes the mark off when any code, in Python or in
    C++, asks for an address that it may write to. The clone is dropped, so nothing is ever copied.
    """
    # A storage that can't be marked counts as one that lost its mark.
    with contextlib.suppress(RuntimeError):
        _compat.lazy_clone(tensor.detach())


class _Operators(_compat.TorchDispatchMode):
    """Notes which storages the operators are given, and which they declare that they write."""

    supports_higher_order_operators = True

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self.tensors = {_tensors.storage_of(tensor): tensor for tensor in tensors.values()}
        self.used: set[int | None] = set()
        self.written: set[int | None] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A wrapper goes first, and what it does with its inner tensors then comes here.
        if any(map(wrappers.is_wrapper_class, types)):
            return NotImplemented
        schema = _compat.schema_of(func)
        formals = schema.arguments if schema else []
        given = dict(zip((formal.name for formal in formals), args, strict=False)) | (kwargs or {})
        for formal in formals:
            if formal.alias_info and formal.alias_info.is_write:
                self.written.update(
                    map(_tensors.storage_of, _tensors.operands(given.get(formal.name)))
                )
        storages = {*map(_tensors.storage_of, _tensors.operands(args, kwargs))}
        self.used |= storages
        used = storages & self.tensors.keys()
        # PyTorch's own operators declare their writes, except BatchNorm's. Some ask for a writable
        # address only to read there, so they get the mark put back.
        is_trusted = schema and func.namespace == "aten" and "batch_norm" not in func.name()
        trusted = [self.tensors[one] for one in used if is_trusted]
        marked = list(filter(_compat.is_copy_on_write, trusted))
        result = func(*args, **(kwargs or {}))
        for tensor in marked:
            if not _compat.is_copy_on_write(tensor):
                _mark(tensor)
        return result


@dataclass
class Uses:
    """What a pass did with the stand-ins. The last two need a close look."""

    written: set[str] = field(default_factory=set)
    counted: set[str] = field(default_factory=set)  # written in a way that autograd counts
    exposed: set[str] = field(default_factory=set)  # open to a kernel that doesn't declare writes
    storages: set[int | None] = field(default_factory=set)  # all that operators were given


@contextlib.contextmanager
def noticing_uses(
    tensors: Mapping[str, torch.Tensor], contents: Contents, closely: bool
) -> Iterator[Uses]:
    """The result is filled in at the end.

    BatchNorm's kernel doesn't count its change, so values are compared too. A write through `.data`
    or by an extension shows in neither if it changes nothing this time. Looking `closely` finds
    those. It runs nothing compiled, since compiled kernels ask for the address of every tensor.
    """
    # A buffer stays the same object while it stands in, with its own count.
    counted = {**tensors, **contents.others}
    before = {name: (version(counted[name]), one.detach().clone()) for name, one in tensors.items()}
    uses, operators = Uses(), _Operators(tensors)
    with contextlib.ExitStack() as stack:
        if closely:
            for tensor in tensors.values():
                _mark(tensor)
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(operators)
        yield uses
    uses.storages = operators.used
    for name, (count, value) in before.items():
        tensor, storage = tensors[name], _tensors.storage_of(tensors[name])
        if closely and tensor.numel() and not _compat.is_copy_on_write(tensor):
            uses.exposed.add(name)
        if version(counted[name]) != count:
            uses.counted.add(name)
        is_declared = tensor.numel() and storage in operators.written
        if name in uses.counted or is_declared or not _tensors.same_values(tensor, value):
            uses.written.add(name)
