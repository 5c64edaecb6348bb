"""One call of a step or a block, taken apart into its tensors and the rest."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch

from megaaot._errors import UsageError
from megaaot._native.handles import Scalar
from megaaot.torch import _tensors
from megaaot.torch._calls import attributes, trees

EXTRA_BYTES_MAX = 64 << 20


def parameter_names(function: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


class Call:
    """`signature` is equal for two calls that one bundle can serve."""

    def __init__(self, names: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._count = len(args)
        names = names[: len(args)] + [f"arg{i}" for i in range(len(names), len(args))]
        self.arguments = dict(zip(names, args, strict=True)) | kwargs
        if len(self.arguments) < len(args) + len(kwargs):
            name = max(self.arguments, key=[*names, *kwargs].count)
            raise UsageError(f"two arguments would be named {name}; rename the one with that name")
        self.tensors: dict[str, torch.Tensor] = {}
        self._rest = [(n, trees.flatten(v, n, self.tensors)) for n, v in self.arguments.items()]
        kinds = [
            (type(t), t.dtype, t.shape, t.stride(), t.device, t.requires_grad, t.is_conj())
            for t in self.tensors.values()
        ]
        has_twins = len(set(map(id, self.tensors.values()))) < len(self.tensors)
        self.signature = (*self._rest, *kinds, has_twins)

    def copies(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, Any]:
        """Of the arguments, by name, with these tensors in them."""
        return {name: trees.substitute(one, name, tensors) for name, one in self.arguments.items()}

    def split(self, arguments: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        items = list(arguments.items())
        return [value for _, value in items[: self._count]], dict(items[self._count :])

    def check_names(self, others: Mapping[str, torch.Tensor]) -> None:
        for name in self.tensors.keys() & others.keys():
            raise trees.name_clash(name)

    def check_twins(self, identity_tests: set[str]) -> None:
        """A recording has a copy for each name of a tensor, so `a is b` was false there."""
        firsts: dict[int, str] = {}
        for name, tensor in self.tensors.items() if identity_tests else ():
            if (first := firsts.setdefault(id(tensor), name)) != name:
                raise UsageError(
                    f"{first} and {name} are one tensor, and {min(identity_tests)} asks whether "
                    "two tensors are, which a graph can't tell; pass it once, or pass a clone"
                )

    def check_withheld(self, was_read: Callable[[type, str], bool]) -> None:
        """Refuses a call that has read an attribute which its copies lack. The stand-in can't
        notice every use of itself: `isinstance` and `is` ask it nothing."""
        for name, value, members in trees.nodes(self.arguments):
            if members is None and not isinstance(value, torch.Tensor):
                continue
            kind = torch.Tensor if members is None else type(value)
            for key, item in attributes.of(value, members or ()).items():
                if not attributes.is_constant(item) and was_read(kind, key):
                    attributes.Withheld(f"{name}.{key}").refuse()

    def check(self, device: torch.device, extras: Mapping[str, torch.Tensor]) -> None:
        self.check_names(extras)
        for name, tensor in (self.tensors | dict(extras)).items():
            _tensors.check_plain(name, tensor)
            _tensors.check_memory(name, tensor)
            if tensor.device != device:
                raise UsageError(
                    f"{name} is on {tensor.device}; move it to {device} before the step"
                )
            if tensor.requires_grad:
                raise UsageError(f"{name} requires a gradient; detach it, or add it to `state`")
            if name in extras and tensor.nbytes > EXTRA_BYTES_MAX:
                raise UsageError(
                    f"the step reaches {name}, too large to copy each time; add it to `state`"
                )

    def dims(self) -> dict[str, int]:
        return {
            f"{name}.{axis}": size
            for name, tensor in self.tensors.items()
            for axis, size in enumerate(tensor.shape)
        }

    def fields(self) -> dict[str, Scalar]:
        fields: dict[str, Scalar] = {
            f"argument:{name}": str(rest).replace(str(torch.Tensor), "tensor")
            for name, rest in self._rest
            if rest is not torch.Tensor
        }
        for name, tensor in self.tensors.items():
            dense = _tensors.dense_like(tensor, "meta")
            kind, _, rest = _tensors.describe(dense).partition("[")
            fields[f"input:{name}"] = kind + rest.partition("]")[2]
        return fields
