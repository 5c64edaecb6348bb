"""A block's plain forward and backward passes, on stand-ins for its tensors.

Autograd never meets the real ones, so no hook of theirs runs, and no gradient of theirs changes.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from megaaot._errors import UsageError
from megaaot.torch import _parallel, _traces, _trees
from megaaot.torch._block import effects
from megaaot.torch._block.key import Contents
from megaaot.torch._call import Call

OUTPUT = "output"
Tensors = dict[str, torch.Tensor]

_COLLECTIVE_CURE = (
    "the block calls torch.distributed, which can't be recorded; wrap the modules on either side "
    "of that call"
)


@dataclass
class Subject:
    module: torch.nn.Module
    forward: Callable[..., Any]
    call: Call
    contents: Contents
    take_again: Callable[[], Contents]
    area: int | None  # for what it saves, if there is to be a backward pass

    def tensors(self) -> Tensors:
        return self.contents.parameters | self.contents.others | self.call.tensors


def _leaves_of(tensor: torch.Tensor) -> list[torch.Tensor]:
    nodes: list[Any] = [torch.autograd.graph.get_gradient_edge(tensor).node]
    seen, leaves = set(), []
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            seen.add(node)
            nodes += [following for following, _ in node.next_functions]
            leaves += [node.variable] if type(node).__name__ == "AccumulateGrad" else []
    return leaves


def _identities(args: list[Any], kwargs: dict[str, Any]) -> object:
    tensors: Tensors = {}
    return _trees.flatten((args, kwargs), "arguments", tensors), [*map(id, tensors.values())]


class Pass:
    """A forward pass on `values`, ready for its backward pass.

    The tensors named in `changed` are given to the block as copies, which it may change.
    """

    def __init__(self, subject: Subject, values: Tensors, changed: list[str]) -> None:
        self._subject = subject
        self.given: Tensors = {}
        for name, real in subject.tensors().items():
            given = values[name].clone() if name in changed else values[name].detach()
            if name in subject.contents.parameters:
                given = torch.nn.Parameter(given, real.requires_grad)
                vars(given).update(vars(real))
            self.given[name] = given.requires_grad_(real.requires_grad)
        self.saved_addresses: set[int | None] = set()
        self.outputs: Tensors = {}
        args, kwargs = subject.call.with_tensors(self.given)
        before = _identities(args, kwargs)
        with self._standing_in():
            result = self._run(args, kwargs)
        if _identities(args, kwargs) != before:
            raise UsageError(
                "the block changes a list or a dict that it is given, of which it gets only a "
                "copy; return what it would put there"
            )
        _trees.flatten(result, OUTPUT, self.outputs)
        self.shape = _trees.encode(result, OUTPUT)

    def _run(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        try:
            return self._subject.forward(*args, **kwargs)
        except RuntimeError as error:
            if "leaf Variable that requires grad is being used in an in-place" not in str(error):
                raise
            raise _changes("one of its arguments or parameters") from error

    @contextlib.contextmanager
    def _standing_in(self) -> Iterator[None]:
        """The hooks also keep the trainer's own, such as a checkpoint's, out of the pass."""
        contents, addresses = self._subject.contents, self.saved_addresses
        names = {id(real): name for name, real in contents.parameters.items()}
        homes = [
            (module._parameters, key, real)
            for module in self._subject.module.modules()
            for key, real in module._parameters.items()
            if real is not None
        ]

        def pack(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
            addresses.add(effects.storage_of(tensor))
            return tensor.detach(), effects.version(tensor)

        try:
            for home, key, real in homes:
                home[key] = self.given[names[id(real)]]  # type: ignore[assignment]
            with (
                _traces.pointing(contents.others, self.given),
                torch.autograd.graph.saved_tensors_hooks(pack, _unpack),
                _parallel.refusing_collectives(_COLLECTIVE_CURE),
            ):
                shown = self.given | contents.others
                places = {name: tensor.data_ptr() for name, tensor in shown.items()}
                yield
                for name in (name for name in shown if shown[name].data_ptr() != places[name]):
                    raise UsageError(
                        f"the block assigns {name}.data, which a graph can't do; use another "
                        "tensor for the new values, or copy them into a buffer"
                    )
        finally:
            for home, key, real in homes:
                home[key] = real

    def sources(self) -> dict[str, list[str]]:
        """For each output that has a gradient, the tensors that the gradient reaches."""
        names = {id(tensor): name for name, tensor in self.given.items()}
        found = {}
        for output, tensor in self.outputs.items():
            leaves = _leaves_of(tensor) if tensor.requires_grad else []
            if any(id(leaf) not in names for leaf in leaves):
                raise UsageError(
                    f"the block's {output} depends on a tensor that requires a gradient, and is "
                    "neither an argument nor registered as its parameter; make it one of those"
                )
            if leaves:
                found[output] = sorted(names[id(leaf)] for leaf in leaves)
        return found

    def backward(self, incoming: Mapping[str, torch.Tensor], names: list[str]) -> Tensors:
        """The gradients of those of `names` that get one, given those of the outputs."""
        with self._standing_in(), torch.autocast(self._subject.contents.device.type, enabled=False):
            gradients = torch.autograd.grad(
                [self.outputs[name] for name in incoming],
                [self.given[name] for name in names],
                list(incoming.values()),
                allow_unused=True,
            )
        return {name: one for name, one in zip(names, gradients, strict=True) if one is not None}


def _unpack(packed: tuple[torch.Tensor, int]) -> torch.Tensor:
    """With hooks, PyTorch leaves this check out."""
    tensor, version = packed
    if effects.version(tensor) != version:
        raise UsageError(
            "the block changes a tensor in place that its backward pass needs; change a copy"
        )
    return tensor


def _changes(name: str) -> UsageError:
    return UsageError(
        f"the block changes {name} in place, of which it gets only a copy; clone it in the block"
    )


def run_on_copies(
    subject: Subject, values: Tensors, closely: bool = False
) -> tuple[Pass, list[str]]:
    """Also returns which of the buffers the pass changed. Nothing else may be."""
    copies = {name: value.clone() for name, value in values.items()}
    with effects.noticing_writes(copies, subject.contents, closely) as changed:
        made = Pass(subject, copies, [])
    for name in changed:
        if name not in subject.contents.others:
            raise _changes(name)
    return made, changed
