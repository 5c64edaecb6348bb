"""Makes a block's two graphs a function that autograd can differentiate."""

import ctypes
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from megaaot._errors import UsageError
from megaaot.torch import _compat
from megaaot.torch._block import areas
from megaaot.torch._block.areas import SHARED_AREA
from megaaot.torch._block.launcher import BlockLauncher
from megaaot.torch._block.note import BACKWARD, FORWARD
from megaaot.torch._calls.call import Call
from megaaot.torch._tensors import Tensors

_calls = itertools.count()


def _ticket(call: int, pending: areas.Pending | None) -> torch.Tensor:
    """A call's number as a tensor, which a checkpoint drops and makes anew with the other saved
    ones. Its memory keeps `pending` alive."""
    memory: Any = (ctypes.c_int64 * 1)(call)
    memory.pending = pending
    return torch.frombuffer(memory, dtype=torch.int64)


def _has_other_hooks() -> bool:
    """Whether saved tensors go to hooks that are not a checkpoint's, such as save_on_cpu's."""
    hooks = _compat.saved_tensor_hooks()
    homes = [getattr(hook, "__module__", None) for hook in hooks or ()]
    return bool(homes) and "torch.utils.checkpoint" not in homes


def _refuse_stray_zeros(name: str, first: Any, harmless: type) -> None:
    """Guards what lies behind an argument that only outputs without a gradient lead to.

    A block is one node, so autograd goes on to `first`, that argument's node, though it has nothing
    for it. PyTorch's own nodes pass that on, as `harmless` ones do. Any other would run on zeros.
    """

    def check(gradients: Any) -> None:
        if all(one is None for one in gradients):
            raise UsageError(
                f"the block's {name} leads only to outputs that get no gradient, and the custom or "
                f"compiled function that made it would be run on zeros; pass {name}.detach()"
            )

    nodes, seen = [first], set()
    while nodes:
        node = nodes.pop()
        if node is None or node in seen or isinstance(node, harmless):
            continue
        seen.add(node)
        if isinstance(node, torch.autograd.function.BackwardCFunction) or "CppNode" in node.name():
            node.register_prehook(check)
        else:
            nodes += [following for following, _ in node.next_functions]


class _Graphs(torch.autograd.Function):
    """Runs the two graphs as one node.

    Hooks such as save_on_cpu are there to keep saved values off the GPU. They are given copies of
    the call's tensors instead, from which the forward graph computes those values again.
    """

    @staticmethod
    def forward(ctx: Any, launcher: BlockLauncher, *real: torch.Tensor) -> tuple[torch.Tensor, ...]:
        area, originals = launcher.area, []
        if launcher.changed:
            launcher.check_apart(real)
        ctx.has_originals = area == SHARED_AREA and _has_other_hooks()
        with areas.lock:
            ctx.launcher, ctx.call = launcher, next(_calls)
            areas.vacate(area)
            stream = launcher.stage(FORWARD, real)
            if ctx.has_originals:
                staged = [fixed for fixed, _ in launcher.staging[FORWARD]]
                originals = launcher.copier.take(staged, stream)
            ctx.random = launcher.launch(FORWARD, stream)
            outputs = launcher.take_outputs(real, stream)
            launcher.give_back(FORWARD, real, stream)
            if area is not None:
                areas.saved_by[area] = ctx.call
                _Graphs.save(ctx, list(real), outputs, originals)
        ctx.mark_non_differentiable(*map(outputs.__getitem__, launcher.constant))
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def save(
        ctx: Any,
        values: list[torch.Tensor],
        outputs: Sequence[torch.Tensor],
        originals: list[torch.Tensor],
    ) -> None:
        """Saves the outputs that are read again, then the call's tensors, then any ticket."""
        launcher: BlockLauncher = ctx.launcher
        reread = [outputs[[*launcher.outputs].index(name)] for name in launcher.reread]
        for place, name in enumerate(launcher.reread):
            if name not in launcher.note.saved_outputs:
                reread[place] = reread[place].data
        for place, name in launcher.changed_at.items():
            # The next call changes it again, which autograd minds only if the plain pass saves it.
            if name not in launcher.note.saved:
                values[place] = values[place].data
        if ctx.has_originals:
            read = [values[place] for _, place in launcher.staging[BACKWARD]]
            ctx.save_for_backward(*reread, *originals, *read, _ticket(ctx.call, None))
            return
        areas.pending_calls[ctx.call] = pending = areas.Pending(launcher.order, launcher.saved)
        if launcher.area == SHARED_AREA:
            values.append(_ticket(ctx.call, pending))
        else:
            ctx.pending = pending
        ctx.save_for_backward(*reread, *values)

    @staticmethod
    def backward(ctx: Any, *incoming: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        launcher: BlockLauncher = ctx.launcher
        if torch.is_grad_enabled():
            raise UsageError(
                "a block's gradients can't be differentiated again, as create_graph=True asks; "
                "leave this module unwrapped"
            )
        saved, count = ctx.saved_tensors, len(launcher.names)
        outputs, saved = saved[: len(launcher.reread)], saved[len(launcher.reread) :]
        call = int(saved[-1]) if launcher.area == SHARED_AREA else ctx.call
        originals = values = saved[:count]
        if ctx.has_originals:
            values = list(originals)
            for (_, place), one in zip(launcher.staging[BACKWARD], saved[count:-1], strict=True):
                values[place] = one
        with areas.lock:
            pending = areas.pending_calls.get(call)
            if pending and pending.saved is not launcher.saved:
                raise UsageError(
                    "the block's key changed between its forward pass and a checkpoint's second "
                    "one; change nothing that it reads until the backward pass is done"
                )
            if areas.saved_by.get(launcher.area) != call:
                areas.vacate(launcher.area)
                # The library wants this launch even if what it saves is then replaced.
                launcher.launch(FORWARD, launcher.stage(FORWARD, originals), ctx.random)
                if pending:
                    pending.put_back()
            # The backward graph may use up what was saved.
            if pending and _compat.backward_retains_graph():
                pending.copy_out()
            elif pending:
                pending.copies = None
            areas.saved_by.pop(launcher.area, None)
            gradients = launcher.run_backward(values, outputs, incoming)
        if any(one is None for one in incoming):
            for name, one, edge in zip(launcher.names, gradients, ctx.next_functions, strict=True):
                if one is None:
                    _refuse_stray_zeros(name, edge[0], type(ctx))
        return None, *gradients


def run(
    launcher: BlockLauncher, call: Call, held: Tensors, objects: Mapping[str, Any] | None
) -> Any:
    """Calls the block. `held` are its tensors besides the call's. `objects` are those of the call's
    reading, or None to leave out effects."""
    values = [*map((held | call.tensors).__getitem__, launcher.names)]
    # Autograd then sees just what the plain block would have shown it, as DDP needs.
    for place in launcher.untrained:
        if values[place].requires_grad:
            values[place] = values[place].detach()
    outputs = _Graphs.apply(launcher, *values)  # type: ignore[no-untyped-call]
    return launcher.conclude(
        objects, call.finder(dict(zip(launcher.outputs, outputs, strict=True)))
    )
