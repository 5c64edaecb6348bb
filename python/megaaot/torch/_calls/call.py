"""One call of a step or a block, taken apart into its tensors and the rest."""

import inspect
import types
from collections.abc import Callable, Container, Mapping
from typing import Any

import torch

from megaaot._errors import UsageError
from megaaot._native.handles import Scalar
from megaaot.torch import _groups, _tensors
from megaaot.torch._calls import attributes, dtensors, forms, functions, trees, wrappers

EXTRA_BYTES_MAX = 64 << 20


def parameter_names(function: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


class Call:
    """One bundle can serve two calls whose `signature` is equal, if the key reads the same of what
    they have in `given`."""

    def __init__(self, names: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._count = len(args)
        names = names[: len(args)] + [f"arg{i}" for i in range(len(names), len(args))]
        self.arguments = dict(zip(names, args, strict=True)) | kwargs
        if len(self.arguments) < len(args) + len(kwargs):
            name = max(self.arguments, key=[*names, *kwargs].count)
            raise UsageError(f"two arguments would be named {name}; rename the one with that name")
        self.tensors: dict[str, torch.Tensor] = {}
        self.given: trees.Given = {}
        self._rest = [
            (name, trees.flatten(value, name, self.tensors, self.given))
            for name, value in self.arguments.items()
        ]
        # Two objects can be one only if they are of one kind.
        is_kind_repeated = self.given and len(set(map(id, self.given.values()))) < len(self.given)
        if is_kind_repeated and (repeats := trees.repeats(self.arguments)):
            self._rest.append(("(repeated)", repeats))
        kinds = [
            (type(t), t.dtype, t.shape, t.stride(), t.device, t.requires_grad, t.is_conj())
            for t in self.tensors.values()
        ]
        has_twins = len(set(map(id, self.tensors.values()))) < len(self.tensors)
        self.signature = (*self._rest, *kinds, has_twins)

    def copies(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, Any]:
        """Of the arguments, by name, with these tensors in them."""
        return trees.substitute(self.arguments, tensors)

    def split(self, arguments: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        items = list(arguments.items())
        return [value for _, value in items[: self._count]], dict(items[self._count :])

    def known(self, reached: Container[int]) -> trees.Known:
        """For encoding its result. `reached` holds the ids of what the key reaches."""
        return trees.Known({id(one): name for name, one in self.given.items()}, reached)

    def finder(self, outputs: Mapping[str, torch.Tensor]) -> Callable[[str], Any]:
        """Gives by name what a result is made of: a graph's outputs, and parts of the arguments."""
        return lambda name: outputs[name] if name in outputs else self._passed_on(name)

    def _passed_on(self, name: str) -> Any:
        """A value that is given whole, or an attribute that is withheld."""
        if name in self.given:
            return self.given[name]
        return next(
            item
            for holder, value, _ in trees.nodes(self.arguments)
            for key, item in forms.hung_on(value).items()
            if trees.given_name(f"{holder}.{key}") == name
        )

    def check_members(self) -> None:
        """Refuses a key that reads differently in each process, and a wrapper whose copy would
        lose its values."""
        for name, value, members in trees.nodes(self.arguments):
            for key, _ in members or ():
                is_unsteady = isinstance(key, torch.Tensor | frozenset) or " at 0x" in repr(key)
                if is_unsteady and not isinstance(key, str):
                    raise UsageError(
                        f"{name} has a {type(key).__name__} for a key, which a later process "
                        "couldn't recognise; use strings or numbers"
                    )
            if wrappers.is_wrapper(value):
                wrappers.check(name, value)
            if dtensors.is_dtensor(value):
                _groups.note_mesh(value.device_mesh)
                if value.requires_grad:
                    raise UsageError(f"{name} requires a gradient; detach it, or add it to `state`")

    def check_private(self, objects: Mapping[str, Any], effects: list[list[Any]]) -> None:
        """Refuses an object that is copied, if the call could tell the copy from the original: by
        `is`, or by writing to the original. `objects` are those that the key reaches, by path,
        and each effect begins with the path of what it writes to."""
        reached = set(map(id, objects.values())) if self.given else ()
        written = {id(objects.get(effect[0])) for effect in effects}
        for name, value, members in trees.nodes(self.arguments):
            is_function = isinstance(value, types.FunctionType)
            cells = [cell for _, cell in functions.cells_of(value)] if is_function else []
            has_identity = is_function or forms.is_unregistered(value)
            is_written = members is not None and any(id(one) in written for one in (value, *cells))
            if is_written or (has_identity and id(value) in reached):
                raise UsageError(
                    f"the call gets only a copy of {name}, and also reaches it under another name; "
                    "use one name for it"
                )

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
            kind = torch.Tensor if members is None else type(value)
            for key, item in forms.hung_on(value).items():
                if not attributes.is_constant(item) and was_read(kind, key):
                    attributes.Withheld(f"{name}.{key}").refuse()

    def check(self, device: torch.device, extras: Mapping[str, torch.Tensor]) -> None:
        self.check_names(extras)
        for name, tensor in (self.tensors | dict(extras)).items():
            _tensors.check_plain(name, tensor)
            _tensors.check_memory(name, tensor)
            if tensor.device != device and (name in extras or not tensor.is_cpu):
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
            place = "" if _tensors.on_gpu(tensor) else " on the host"
            fields[f"input:{name}"] = kind + rest.partition("]")[2] + place
        return fields
