"""Lets code that moves a batch to the GPU run `apart`, where there is none, and then moves what it
has made."""

import contextlib
import io
import pickle
import re
from typing import Any

import torch

HOST = torch.device("cpu")


def _is_gpu(value: Any) -> bool:
    return isinstance(value, str | torch.device) and bool(re.fullmatch(r"cuda(:\d+)?", str(value)))


class HostForGpu(torch.overrides.TorchFunctionMode):
    """Makes on the host each tensor that is asked for on a GPU. A move there is still a copy."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.device:
            return func(*args, **kwargs)
        if func is torch.Tensor.cuda:
            return args[0].clone()
        is_move = func is torch.Tensor.to and any(map(_is_gpu, [*args, *kwargs.values()]))
        args = [HOST if _is_gpu(one) else one for one in args]
        made = func(*args, **{name: HOST if _is_gpu(one) else one for name, one in kwargs.items()})
        return made.clone() if is_move else made


def tensors_of(batch: Any) -> list[torch.Tensor]:
    """Lists a batch's tensors. It pickles the batch, so that it finds those in any class."""
    found = []

    class Finder(pickle.Pickler):
        def persistent_id(self, one: Any) -> int | None:
            if not isinstance(one, torch.Tensor):
                return None
            found.append(one)
            return len(found)

    with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError):
        Finder(io.BytesIO()).dump(batch)
    return found


def place(batch: Any, known: list[torch.Tensor], device: torch.device) -> None:
    """Moves each of the batch's tensors to the device of its counterpart in `known`, since a hook
    may leave some on the host. If the two lists differ in their types, all go to `device`."""
    tensors = tensors_of(batch)
    is_alike = [one.dtype for one in tensors] == [one.dtype for one in known]
    for index, tensor in enumerate(tensors):
        tensor.data = tensor.to(known[index].device if is_alike else device)
