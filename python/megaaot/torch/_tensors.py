"""Converts between PyTorch's tensors and the library's layouts, and refuses the rest."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.utils import dlpack

from megaaot._errors import UsageError
from megaaot._native.handles import address_map
from megaaot._native.library import Layout
from megaaot.torch import _compat

Tensors = dict[str, torch.Tensor]  # by name
Storage = torch.UntypedStorage
PLAIN_CLASSES = (torch.Tensor, torch.nn.Parameter)  # and no subclass, which may store anything
_TYPE_NAMES = {
    torch.bool: "bool",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.uint8: "u8",
    torch.uint16: "u16",
    torch.uint32: "u32",
    torch.uint64: "u64",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
    torch.float8_e4m3fn: "f8e4m3",
    torch.float8_e5m2: "f8e5m2",
    torch.complex64: "c64",
    torch.complex128: "c128",
}
_TYPES = {name: dtype for dtype, name in _TYPE_NAMES.items()}


def on_gpu(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda


def type_name(dtype: torch.dtype) -> str:
    return _TYPE_NAMES[dtype]


def check_plain(name: str, tensor: torch.Tensor) -> None:
    if type(tensor) not in PLAIN_CLASSES:
        cure = (
            "run the model once first" if torch.nn.parameter.is_lazy(tensor) else "use a plain one"
        )
        raise UsageError(f"{name} is a {type(tensor).__name__}, which can't be recorded; {cure}")
    is_strided = tensor.layout == torch.strided and not tensor.is_nested
    if not is_strided or tensor.dtype not in _TYPE_NAMES or tensor.is_conj() or tensor.is_neg():
        raise UsageError(f"{name} is not a dense tensor of a common type; convert it to one")


def check_memory(name: str, tensor: torch.Tensor) -> None:
    """Refuses a tensor that ends beyond its storage, since PyTorch would read it all the same.

    FSDP and offloading free or shrink a tensor's storage, and keep its shape.
    """
    has_storage = type(tensor) in PLAIN_CLASSES and _compat.has_storage(tensor)
    if not has_storage or tensor.is_nested or not tensor.numel():
        return
    size = tensor.nbytes if tensor.is_contiguous() else span(tensor)
    held = tensor.untyped_storage().nbytes()
    end = tensor.storage_offset() * tensor.itemsize + size
    if held < end and not _compat.is_zero_tensor(tensor):
        fate = f"shrunk to {held} bytes" if held else "freed"
        raise UsageError(
            f"{name} is {describe(tensor)}, but its memory was {fate}; keep it, or gather or "
            "load it again first"
        )


def is_as_stored(tensor: torch.Tensor) -> bool:
    """Whether its values lie at its address. Autograd's zeros may have one, but no memory."""
    return not (tensor.is_conj() or tensor.is_neg() or _compat.is_zero_tensor(tensor))


def layout_of(name: str, role: str, tensor: torch.Tensor) -> Layout:
    check_plain(name, tensor)
    shape, strides = tuple(tensor.shape), tensor.stride()
    return Layout(name, role, _TYPE_NAMES[tensor.dtype], shape, strides, tensor.data_ptr())


def describe(tensor: torch.Tensor) -> str:
    text = f"{_TYPE_NAMES.get(tensor.dtype, tensor.dtype)}{list(tensor.shape)}"
    if tensor.layout == torch.strided and not tensor.is_contiguous():
        text += f" strides {list(tensor.stride())}"
    return text + " with grad" if tensor.requires_grad else text


class _Memory:
    """Device memory that PyTorch can adopt. It keeps its owner as long as a tensor uses it."""

    def __init__(self, address: int, size: int, owner: object) -> None:
        self.owner = owner
        self.__cuda_array_interface__: dict[str, Any] = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 2,
        }


def overlapping(layouts: Iterable[Layout]) -> list[list[Layout]]:
    """Sorts the layouts by address, and groups them into runs that share memory."""
    runs: list[list[Layout]] = []
    end = 0
    for layout in sorted(layouts, key=lambda one: (one.address, one.bytes)):
        if layout.address >= end or not layout.bytes:
            runs.append([])
        runs[-1].append(layout)
        end = max(end, layout.address + layout.bytes)
    return runs


def storage_at(address: int, size: int, device: torch.device, owner: object) -> Storage:
    """A storage on that memory, which keeps `owner` alive. So does a slice of it."""
    memory = torch.as_tensor(_Memory(address, size, owner) if size else (), device=device)
    return memory.untyped_storage()


def view_in(storage: Storage, start: int, layout: Layout) -> torch.Tensor:
    """A tensor in a storage whose address is `start`."""
    view = torch.empty(0, dtype=_TYPES[layout.type], device=storage.device)
    offset = (layout.address - start) // view.itemsize
    return view.set_(storage, offset, layout.shape, layout.strides)


def view_of(layout: Layout, device: torch.device, owner: object) -> torch.Tensor:
    return view_in(storage_at(layout.address, layout.bytes, device, owner), layout.address, layout)


def apart(memory: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Views `memory` in the layout of `like`, through a storage of its own. Given tensors that
    share a storage, torch.compile would make other code, for tensors that may overlap."""
    return dlpack.from_dlpack(_compat.to_dlpack(memory)).as_strided(like.shape, like.stride())


def span(tensor: torch.Tensor) -> int:
    """The bytes from its first element to the end of its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((size - 1) * stride for size, stride in steps)) * tensor.itemsize


def dense_like(tensor: torch.Tensor, device: torch.device | str) -> torch.Tensor:
    """The layout in which a step sees an input: its own, or a dense one if it has gaps."""
    return torch.empty_like(tensor, device=device, requires_grad=False)


def operands(*values: Any) -> list[torch.Tensor]:
    """The tensors among an operator's arguments or results. PyTorch's pytrees would find the same,
    but under a tracer they take most of a recording's time."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple | dict) and value:
            found += operands(*(value.values() if isinstance(value, dict) else value))
    return found


def storage_of(tensor: object) -> int | None:
    """Identifies a tensor's storage without asking for its address, which PyTorch would take as a
    sign that it may be written."""
    if type(tensor) in PLAIN_CLASSES and isinstance(tensor, torch.Tensor):
        is_strided = tensor.layout == torch.strided
        return _compat.storage_id(tensor.untyped_storage()) if is_strided else None
    return None


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.stride() == dense_like(tensor, "meta").stride()


def same_values(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Compares as `torch.equal` does, except that a NaN equals a NaN."""
    return bool(((a == b) | ((a != a) & (b != b))).all())


def refuse_sharing(address: int) -> None:
    """PyTorch can share only its own allocator's memory, and its error gives no cure."""
    if address in address_map().arenas:
        raise UsageError(
            "a tensor of a step's state lies in megaaot's arena, which can't be shared with "
            "another process; send a clone of it"
        )
