"""A block's plain forward and backward passes, on stand-ins for its tensors.

Autograd never meets the real ones, so no hook of theirs runs, and no gradient of theirs changes.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from megaaot._errors import UsageError
from megaaot.torch import _compat, _tensors
from megaaot.torch._block.contents import Contents
from megaaot.torch._block.note import FLAGS
from megaaot.torch._block.recording import branches
from megaaot.torch._block.recording.uses import Uses, names_in, noticing_uses, version
from megaaot.torch._calls import carriers, edits, trees, wrappers
from megaaot.torch._calls.call import Call
from megaaot.torch._distributed.recording.collectives import refusing_collectives
from megaaot.torch._engine.recording import undo
from megaaot.torch._engine.recording.host import Host
from megaaot.torch._tensors import Tensors

OUTPUT = "output"

_COLLECTIVE_CURE = (
    "the block calls torch.distributed, which can't be recorded; wrap the modules on either side "
    "of that call"
)


@dataclass
class BlockCall:
    """The call that is to be recorded."""

    module: torch.nn.Module
    forward: Callable[..., Any]
    call: Call
    contents: Contents
    area: int | None  # for what it saves, if there is to be a backward pass

    def __post_init__(self) -> None:
        self.host = Host("the block", self.contents.roots)

    def tensors(self) -> Tensors:
        return self.contents.parameters | self.contents.others | self.call.tensors


def _leaves_of(tensor: torch.Tensor) -> list[torch.Tensor]:
    nodes = [node for node, _ in branches.nodes_behind(tensor)]
    return [node.variable for node in nodes if type(node).__name__ == "AccumulateGrad"]


def _place_of(tensor: torch.Tensor) -> object:
    return _tensors.storage_of(tensor), tensor.storage_offset(), tensor.shape, tensor.stride()


class Pass:
    """A forward pass on `values`, which it may change, ready for its backward pass."""

    def __init__(self, block: BlockCall, values: Tensors, is_plain: bool = False) -> None:
        self._block = block
        block.host.reset(is_plain)
        self.given: Tensors = {}
        for name, real in block.tensors().items():
            given = values[name].detach()
            if name in block.contents.parameters:
                given = torch.nn.Parameter(given, real.requires_grad)
                vars(given).update(vars(real))
            self.given[name] = given.requires_grad_(real.requires_grad)
        contents = block.contents
        self._stand_ins = {id(real): self.given[name] for name, real in contents.parameters.items()}
        for name, real in contents.wrapped.items():
            self._stand_ins[id(real)] = self._wrap(name, real)
        self._saved: set[int | None] = set()
        self.outputs: Tensors = {}
        arguments = block.call.copies(self.given)
        args, kwargs = block.call.split(arguments)
        before = edits.identities((args, kwargs))
        with edits.refusing_attribute_writes(block.host.who, arguments), self._standing_in():
            result = self._run(args, kwargs)
        if edits.identities((args, kwargs)) != before:
            raise UsageError(
                "the block changes a list or a dict that it is given, of which it gets only a "
                "copy; return what it would put there"
            )
        trees.flatten(result, OUTPUT, self.outputs)
        self.outputs |= block.host.assigned()
        # A buffer that is returned as it is no longer points at its stand-in.
        buffers = {id(real): self.given[name] for name, real in block.contents.others.items()}
        self.outputs = {name: buffers.get(id(one), one) for name, one in self.outputs.items()}
        self.shape = trees.encode(result, OUTPUT, block.call.known(block.host.reached()))

    def _wrap(self, name: str, real: torch.Tensor) -> torch.Tensor:
        """The stand-in for a parameter that is a wrapper. A leaf that has none is pointed at its
        copy, as a buffer is."""

        def make() -> torch.Tensor:
            return wrappers.with_leaves(name, real, lambda _, t: self._stand_ins.get(id(t), t))

        prefix = f"{name}.{carriers.KEY}."
        return carriers.join(make, [t for key, t in self.given.items() if key.startswith(prefix)])

    def _run(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        try:
            return self._block.host.run(functools.partial(self._block.forward, *args, **kwargs))
        except RuntimeError as error:
            if not _compat.is_leaf_write(error):
                raise
            raise _changes("one of its arguments or parameters") from error

    @contextlib.contextmanager
    def _standing_in(self) -> Iterator[None]:
        """Puts the stand-ins in the module meanwhile, and notes what autograd saves. The hooks for
        that also keep the trainer's own, such as a checkpoint's, out of the pass."""
        contents, saved = self._block.contents, self._saved
        homes = [
            (_compat.parameters_of(module), key, real)
            for module in self._block.module.modules()
            for key, real in _compat.parameters_of(module).items()
            if real is not None
        ]

        def pack(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
            saved.update(_tensors.storage_of(leaf) for _, leaf in wrappers.leaves("", tensor))
            return tensor.detach(), version(tensor)

        try:
            for home, key, real in homes:
                home[key] = self._stand_ins[id(real)]
            with (
                undo.pointing(contents.others, self.given),
                torch.autograd.graph.saved_tensors_hooks(pack, _unpack),
                refusing_collectives(_COLLECTIVE_CURE),
            ):
                shown = self.given | contents.others
                places = {name: _place_of(tensor) for name, tensor in shown.items()}
                yield
                for name in (name for name in shown if _place_of(shown[name]) != places[name]):
                    raise UsageError(
                        f"the block assigns {name}.data, which a graph can't do; use another "
                        "tensor for the new values, or copy them into a buffer"
                    )
        finally:
            for home, key, real in homes:
                home[key] = real

    def saved(self, tensors: Tensors) -> set[str]:
        """Those of the tensors whose memory autograd holds for the backward pass."""
        return names_in(tensors, self._saved)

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
        """The gradients of those of `names` that get one, given those of the outputs.

        If `incoming` has FLAGS, they say which of its gradients count.
        """
        outputs = {name: self.outputs[name] for name in incoming if name != FLAGS}
        if FLAGS in incoming:
            branches.add_gates(outputs, incoming[FLAGS])
        with self._standing_in(), torch.autocast(self._block.contents.device.type, enabled=False):
            differentiate = functools.partial(
                torch.autograd.grad,
                list(outputs.values()),
                [self.given[name] for name in names],
                [incoming[name] for name in outputs],
                allow_unused=True,
            )
            gradients = self._block.host.run(differentiate)
        return {name: one for name, one in zip(names, gradients, strict=True) if one is not None}


def _unpack(packed: tuple[torch.Tensor, int]) -> torch.Tensor:
    """Checks that a saved tensor is unchanged. PyTorch leaves that out when there are hooks."""
    tensor, saved_at = packed
    if version(tensor) != saved_at:
        raise UsageError(
            "the block changes a tensor in place that its backward pass needs; change a copy"
        )
    return tensor


def _changes(name: str) -> UsageError:
    return UsageError(
        f"the block changes {name} in place, of which it gets only a copy; clone it in the block"
    )


def run_on_copies(
    block: BlockCall, values: Tensors, closely: bool = False, is_plain: bool = False
) -> tuple[Pass, Uses]:
    """Runs a pass on copies, and returns what it did with them. It may change only buffers."""
    copies = {name: value.clone() for name, value in values.items()}
    with noticing_uses(copies, block.contents, closely) as uses:
        made = Pass(block, copies, is_plain)
    for name in sorted(uses.written - block.contents.others.keys()):
        raise _changes(name)
    return made, uses
