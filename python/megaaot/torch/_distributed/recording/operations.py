"""Turns each of c10d's collectives into the library's, with any copies that it needs."""

import ctypes
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from megaaot._errors import UsageError
from megaaot._native import declarations as c
from megaaot._native.library import CCollective
from megaaot.torch import _tensors
from megaaot.torch._compat.collectives import Collective

Tensor = torch.Tensor


class Message(NamedTuple):
    is_send: bool
    peer: int
    tensor: Tensor


class Mark(NamedTuple):
    """One of the library's collectives. megaaot_collective in megaaot_aot.h has the meanings."""

    operation: str
    data: Tensor | None = None
    source: Tensor | None = None
    reduction: str | None = None
    factor: Any = None
    root: int = 0
    messages: Sequence[Message] = ()
    contents: str = ""


# The marks, and then what is left to do on the same stream.
Plan = tuple[list[Mark], Callable[[], object]]


def describe(mark: Mark) -> Any:
    made = CCollective(mark.operation.encode(), b"u8", contents=mark.contents.encode())
    made.root = mark.root
    if mark.data is not None:
        made.data, made.bytes = mark.data.data_ptr(), mark.data.nbytes
    if mark.source is not None:
        made.source, made.source_bytes = mark.source.data_ptr(), mark.source.nbytes
    if mark.reduction and mark.data is not None:
        # As PyTorch has it, a sum of truths is their maximum.
        is_bool = mark.data.dtype == torch.bool
        made.type = b"u8" if is_bool else _tensors.type_name(mark.data.dtype).encode()
        made.reduction = b"max" if is_bool and mark.reduction == "sum" else mark.reduction.encode()
    if isinstance(mark.factor, Tensor):
        made.factor_data = mark.factor.data_ptr()
    elif mark.factor is not None:
        made.factor = mark.factor
    messages = [
        c.megaaot_message(is_send, peer, 0, tensor.data_ptr(), tensor.nbytes)
        for is_send, peer, tensor in mark.messages
    ]
    array = (c.megaaot_message * len(messages))(*messages)
    made.messages = ctypes.cast(array, ctypes.POINTER(c.megaaot_message))
    made.message_count = len(messages)
    return made


def _refusal(one: Collective, problem: str, cure: str) -> UsageError:
    name = one.name.removesuffix("_list")
    return UsageError(f"the step's {name} {problem}, which a graph can't hold; {cure}")


def check(one: Collective, counts_read: set[int]) -> None:
    between = "make it between steps"
    if any(counts and {*counts} <= counts_read for counts in one.counts):
        cure = "give each rank a fixed number of rows, as an MoE with a capacity does"
        raise _refusal(one, "has sizes that depend on the data", cure)
    if one.name not in (*_PLANS, "send", "receive"):
        raise _refusal(one, "waits on the host for other ranks", between)
    for tensor in _tensors.operands(one.outputs, one.inputs):
        if not _tensors.on_gpu(tensor):
            raise _refusal(one, "is of a tensor on the host, or of Python's objects", between)
        _tensors.check_plain(f"a tensor of the step's {one.name}", tensor)
        is_in_place = one.name in ("all_reduce", "broadcast")
        if not (_tensors.is_dense(tensor) if is_in_place else tensor.is_contiguous()):
            raise _refusal(one, "is of a tensor that isn't contiguous", "call contiguous() first")
    if one.reduction is None:
        cure = "use another reduction, through torch.distributed's own functions"
        raise _refusal(one, "is bitwise, or has a reduction that can't be read", cure)
    if one.reduction == "premultiplied_sum" and one.factor is None:
        raise _refusal(one, "has a factor that can't be read", "call it through torch.distributed")
    if isinstance(one.factor, Tensor) and one.factor.dtype != one.outputs[0].dtype:
        raise _refusal(one, "has a factor of another type", "give both one type")


def _reducing(one: Collective, name: str, data: Tensor, source: Tensor | None = None) -> Mark:
    return Mark(name, data, source, one.reduction, one.factor)


def _copies(targets: Sequence[Tensor], whole: Tensor) -> Callable[[], object]:
    pieces = whole.split([target.numel() for target in targets])
    return lambda: [t.copy_(p.view(t.shape)) for t, p in zip(targets, pieces, strict=True)]


def _all_reduce(one: Collective) -> Plan:
    return [_reducing(one, "all_reduce", tensor) for tensor in one.outputs], tuple


def _broadcast(one: Collective) -> Plan:
    return [Mark("broadcast", tensor, root=one.peer) for tensor in one.outputs], tuple


def _all_gather(one: Collective) -> Plan:
    return [Mark("all_gather", *pair) for pair in zip(one.outputs, one.inputs, strict=True)], tuple


def _reduce_scatter(one: Collective) -> Plan:
    pairs = zip(one.outputs, one.inputs, strict=True)
    return [_reducing(one, "reduce_scatter", *pair) for pair in pairs], tuple


def _exchange(sent: Sequence[Tensor], received: Sequence[Tensor]) -> Plan:
    """One tensor for each rank, and one from each. Either list may be empty."""
    messages = [Message(True, *pair) for pair in enumerate(sent)]
    messages += [Message(False, *pair) for pair in enumerate(received)]
    return [Mark("send_receive", messages=messages)], tuple


def _only(one: Collective) -> tuple[Any, Any]:
    if len(one.outputs) > 1 or len(one.inputs) > 1:
        raise _refusal(one, "has several lists of tensors", "make a call for each")
    return next(iter(one.outputs), []), next(iter(one.inputs), [])


def _all_gather_list(one: Collective) -> Plan:
    targets, source = _only(one)
    if any(target.numel() != source.numel() for target in targets):
        return _exchange([source] * len(targets), targets)
    whole = source.new_empty(len(targets) * source.numel())
    return [Mark("all_gather", whole, source)], _copies(targets, whole)


def _reduce_scatter_list(one: Collective) -> Plan:
    target, sources = _only(one)
    if any(source.numel() != target.numel() for source in sources):
        raise _refusal(one, "has pieces of unequal sizes", "pad them to one size")
    whole = torch.cat([source.view(-1) for source in sources])
    return [_reducing(one, "reduce_scatter", target, whole)], tuple


def _rows(tensor: Tensor, counts: list[int], size: int) -> Sequence[Tensor]:
    width, rows = math.prod(tensor.shape[1:]), counts or [len(tensor) // size] * size
    return torch.split(tensor.view(-1), [count * width for count in rows])


def _all_to_all(one: Collective) -> Plan:
    (target, source), size = _only(one), one.group.size()
    if not any(one.counts):
        return [Mark("all_to_all", target, source)], tuple
    return _exchange(_rows(source, one.counts[0], size), _rows(target, one.counts[1], size))


def _reduce(one: Collective) -> Plan:
    """The library has no reduction to one rank, and only the root's tensor may change."""
    tensor, _ = _only(one)
    own = tensor if one.group.rank() == one.peer else tensor.clone()
    return [_reducing(one, "all_reduce", own)], tuple


def _gather(one: Collective) -> Plan:
    targets, source = _only(one)
    ((mark,), _) = _exchange([], targets)
    return [mark._replace(messages=[Message(True, one.peer, source), *mark.messages])], tuple


def _scatter(one: Collective) -> Plan:
    target, sources = _only(one)
    ((mark,), _) = _exchange(sources, [])
    return [mark._replace(messages=[*mark.messages, Message(False, one.peer, target)])], tuple


_PLANS: dict[str, Callable[[Collective], Plan]] = {
    "all_reduce": _all_reduce,
    "broadcast": _broadcast,
    "all_gather": _all_gather,
    "all_gather_list": _all_gather_list,
    "reduce_scatter": _reduce_scatter,
    "reduce_scatter_list": _reduce_scatter_list,
    "all_to_all": _all_to_all,
    "all_to_all_list": lambda one: _exchange(one.inputs, one.outputs),
    "reduce": _reduce,
    "gather": _gather,
    "scatter": _scatter,
}


def plan(one: Collective) -> Plan:
    """Any temporary is made now, on the step's own stream, and is held by the marks."""
    marks, conclude = _PLANS[one.name](one)
    return [mark for mark in marks if mark.data is None or mark.data.numel()], conclude


@torch.no_grad()
def run_alone(one: Collective) -> None:
    """On a group of one rank a collective only copies, and multiplies by any factor."""
    if one.name in ("send", "receive"):
        raise _refusal(one, "is within a group of one rank", "copy the tensor instead")
    targets, sources = _tensors.operands(one.outputs), _tensors.operands(one.inputs)
    for target, source in zip(targets, sources or targets, strict=True):
        if target.data_ptr() != source.data_ptr():
            target.copy_(source.view(target.shape))
        if one.factor is not None:
            target.mul_(one.factor)
