"""Noticing what a block does besides returning its outputs. A graph would lose most of it."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

from megaaot._errors import UsageError
from megaaot.torch import _tensors
from megaaot.torch._block.key import ROOT, Contents


def version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)


def storage_of(tensor: object) -> int | None:
    if type(tensor) in _tensors.PLAIN_CLASSES and isinstance(tensor, torch.Tensor):
        return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else None
    return None


def _equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    return bool(((a == b) | ((a != a) & (b != b))).all())


class _Writes(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.storages: set[int | None] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        formals = func._schema.arguments if isinstance(func, torch._ops.OpOverload) else []
        given = dict(zip((formal.name for formal in formals), args, strict=False)) | (kwargs or {})
        for formal in formals:
            if formal.alias_info and formal.alias_info.is_write:
                self.storages.update(map(storage_of, _pytree.tree_leaves(given.get(formal.name))))
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def noticing_writes(
    tensors: Mapping[str, torch.Tensor], contents: Contents, closely: bool
) -> Iterator[list[str]]:
    """Afterwards the list names those of the stand-ins that were written.

    BatchNorm's kernel doesn't count its change, so values are compared too. A write through `.data`
    that changes nothing this time shows in neither, and only `closely`, with nothing compiled.
    """
    # A buffer stays the same object while it stands in, with its own count.
    counted = {**tensors, **contents.others}
    before = {name: (version(counted[name]), one.detach().clone()) for name, one in tensors.items()}
    written: list[str] = []
    writes = _Writes()
    with contextlib.ExitStack() as stack:
        if closely:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(writes)
        yield written
    written += [
        name
        for name, (count, value) in before.items()
        if version(counted[name]) != count
        or (value.numel() and storage_of(tensors[name]) in writes.storages)
        or not _equal(tensors[name], value)
    ]


def _attributes(module: torch.nn.Module) -> dict[str, object]:
    return {
        f"{name}.{key}": value
        for name, part in module.named_modules(prefix=ROOT)
        for key, value in (vars(part) | part._buffers).items()
    }


@contextlib.contextmanager
def refusing_assignments(module: torch.nn.Module, contents: Contents) -> Iterator[None]:
    """A tensor that takes the place of one like it leaves the key as it was."""
    before = _attributes(module)
    yield
    if not contents.survey.watch.holds():
        names = [name for name, now in _attributes(module).items() if now is not before.get(name)]
        raise UsageError(
            f"the block assigns {names[0] if names else 'to a variable outside it'} at every call, "
            "which a graph can't do; return that tensor, or copy it into a buffer"
        )
