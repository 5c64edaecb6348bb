"""Moves a state into an arena, where its tensors become views."""

import gc
import itertools
import weakref
from collections.abc import Callable, Container, Iterator
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from megaaot._errors import Error
from megaaot._native.handles import Arena, address_map
from megaaot._native.library import Layout
from megaaot.torch import _compat, _tensors
from megaaot.torch._calls import wrappers
from megaaot.torch._digest import digest
from megaaot.torch._state import gradients
from megaaot.torch._state.aliases import Aliases
from megaaot.torch._state.inventory import Inventory, StateTensor
from megaaot.torch._state.lent import Lent
from megaaot.torch._state.streams import Order
from megaaot.torch._tensors import Storage

# The most of a state that is on the GPU twice, unless one tensor is larger.
_MOVE_BYTES = 1 << 30


class StateArena:
    """An arena, and what lives in it. It lasts as long as any tensor or step uses it."""

    def __init__(self, arena: Arena, device: torch.device) -> None:
        self.arena, self.device = arena, device
        self.layouts = {layout.name: layout for layout in self.arena.layouts}
        self.addresses = {layout.address for layout in self.arena.layouts if layout.bytes}
        self.storages: dict[str, Callable[[], Storage | None]] = {}
        self.order = Order(device)
        self.is_scratch_released = False
        # Which parameters would have a gradient, had the steps that were prepared been called.
        self.expected_gradients: gradients.Names = frozenset()
        # And what would make those steps' effects on the host. The steps hold these, since they
        # hold the state, whose memory holds this.
        self.expected_effects: list[weakref.ref[Callable[[], list[Any]]]] = []
        # By parameter, a meta tensor or a wrapper of some, as its gradient is laid out.
        self.gradient_forms: _tensors.Tensors = {}
        self.shown_gradients: dict[str, gradients.Shown] = {}
        self.lent: Lent | None = None  # the gradients that the last launch left in scratch
        # Whether the last gradients were left by a step that isn't data-parallel.
        self.has_local_gradients = False
        # The addresses that were last zeroed, and their memory.
        self._zeroed: tuple[frozenset[int], list[torch.Tensor]] = frozenset(), []

    def fits(self, layouts: list[Layout]) -> bool:
        """Whether these are the tensors that it was made for, wherever some of them now are."""
        return len(layouts) == len(self.layouts) and all(
            layout[:5] == self.layouts.get(layout.name, ())[:5] for layout in layouts
        )

    def view(self, name: str) -> torch.Tensor:
        return _tensors.view_of(self.layouts[name], self.device, self.arena)

    def gradient(self, parameter: str) -> torch.Tensor:
        """A gradient's place. It has memory only once a bundle or a recording uses gradients."""
        form = self.gradient_forms[parameter]
        return wrappers.with_leaves(f"{parameter}.grad", form, lambda name, _: self.view(name))

    def _spans(self, addresses: Container[int]) -> Iterator[torch.Tensor]:
        """The bytes of the tensors at these addresses, with each run of neighbours as one."""
        ordered = sorted((one.address, one.bytes) for one in self.arena.layouts if one.bytes)
        for is_wanted, group in itertools.groupby(ordered, lambda one: one[0] in addresses):
            run = list(group)
            start, size = run[0][0], sum(run[-1]) - run[0][0]
            if is_wanted:
                layout = Layout("", "gradient", "u8", (size,), (1,), start, size)
                yield _tensors.view_of(layout, self.device, self.arena)

    def zero_gradients(self, addresses: frozenset[int]) -> None:
        """Zeroes the gradients at these addresses, usually with one fill. PyTorch's kernel for many
        tensors isn't used, since loading its module takes longer than loading a bundle."""
        if addresses != self._zeroed[0]:
            with torch.inference_mode(False):
                self._zeroed = addresses, list(self._spans(addresses))
        for span in self._zeroed[1]:
            span.zero_()

    def recall_gradients(self, replaced: Container[str] = ()) -> None:
        """Takes the lent gradients out of scratch, which is about to be used."""
        if self.lent is not None:
            with torch.no_grad(), torch.inference_mode(False):
                self.lent.recall(replaced)
            self.lent = None

    def release_scratch(self) -> None:
        self.recall_gradients()
        self.arena.release_scratch()
        self.is_scratch_released = True


_arenas: "weakref.WeakSet[StateArena]" = weakref.WeakSet()
# These keep room for a gradient while they are frozen, or a GAN's state would move at every step.
_once_trainable = WeakIdKeyDictionary()


def _adopt(member: StateTensor, view: torch.Tensor, state: StateArena) -> None:
    state.storages[member.name] = _compat.weak_storage(view.untyped_storage())
    if member.home:
        holder, key = member.home
        member.tensor = holder[key] = view
        member.home = None
    else:
        member.tensor.data = view


def _take_back(member: StateTensor, state: StateArena, aliases: Aliases) -> None:
    former = state.storages.pop(member.name, lambda: None)()
    if former is not None:
        aliases.evict(former, member.name)
    view = _tensors.view_of(state.layouts[member.name], state.device, state)
    _adopt(member, view.zero_() if member.home else view.copy_(member.tensor), state)


def _return_strays(state: StateArena, members: list[StateTensor], layouts: list[Layout]) -> bool:
    """Takes back the tensors that have been replaced, as by an optimizer's load_state_dict."""
    strays = [
        (member, layout._replace(bytes=state.layouts[member.name].bytes))
        for member, layout in zip(members, layouts, strict=False)
        if layout.address != state.layouts[member.name].address
        and (member.tensor.numel() or member.home)
    ]
    moved = [layout for _, layout in strays if layout.address]
    # Copying could undo a swap, or lose an overlap. A new arena gets both right.
    overlap = any(len(run) > 1 for run in _tensors.overlapping(moved))
    if overlap or any(layout.address in state.addresses for layout in moved):
        return False
    runs = _tensors.overlapping(state.arena.layouts) if strays else []
    shared = {layout.name for run in runs if len(run) > 1 for layout in run}
    if any(member.name in shared for member, _ in strays):
        return False
    aliases = Aliases([member.tensor for member in members])
    for member, _ in strays:
        _take_back(member, state, aliases)
    return True


def _move_in(members: list[StateTensor], state: StateArena) -> None:
    """Moves the state piece by piece, freeing each one's old memory before the next is moved."""
    by_name = {member.name: member for member in members}
    aliases = Aliases([member.tensor for member in members if not member.home])
    waiting = _tensors.overlapping([state.layouts[name] for name in by_name])[::-1]
    homes = [member.home for member in members if member.home]
    end = state.arena.move(_MOVE_BYTES)
    # Slicing one storage is much quicker than having PyTorch adopt each tensor's memory.
    start, stop = waiting[-1][0].address, max(one.address + one.bytes for one in waiting[0])
    whole = _tensors.storage_at(start, stop - start, state.device, state)

    def adopt(run: list[Layout]) -> None:
        """Points a run of tensors at the arena. Each run gets its own storage, since torch.save
        writes a view's whole storage. An empty run gets an ordinary one, which can be resized."""
        at, size = run[0].address, max(one.address + one.bytes for one in run) - run[0].address
        new = whole[at - start : at - start + size] if size else Storage(device=whole.device)
        first = by_name[run[0].name]
        old = None if first.home else _compat.weak_storage(first.tensor.untyped_storage())
        offset = int(first.tensor.storage_offset()) * first.tensor.itemsize
        for layout in run:
            _adopt(by_name[layout.name], _tensors.view_in(new, at, layout), state)
        if old and (storage := old()) is not None:
            aliases.follow(storage, offset, new, run[0])

    while waiting or end is not None:
        while waiting and (end is None or waiting[-1][0].address < end):
            adopt(waiting.pop())
        torch.cuda.empty_cache()
        end = end and state.arena.move(_MOVE_BYTES)
    # They came in by address, and an optimizer's own entries have an order.
    for holder, key in homes:
        holder[key] = holder.pop(key)


def _find(
    members: list[StateTensor], layouts: list[Layout], home: StateArena | None
) -> StateArena | None:
    addresses = {layout.address for layout in layouts}
    for state in list(_arenas):
        if state is not home and addresses.isdisjoint(state.addresses):
            continue
        if state.fits(layouts) and _return_strays(state, members, layouts):
            return state
        state.release_scratch()
    return None


def _default_arena(layouts: list[Layout], name: str) -> Arena:
    """Reserves an arena in a slot that follows from the state itself. The slot is in the key, so it
    must not depend on what else the process has wrapped. If another state has that slot, this one
    takes the first that is free."""
    shapes = [(layout.name, layout.shape) for layout in layouts]
    number = int(digest(repr((name, sorted(shapes)))), 16)
    # Slot 0 is left for blocks, which take the first that is free.
    usable = address_map().slots[1:]
    try:
        return Arena(layouts, usable[number % len(usable)])
    except Error:
        return Arena(layouts, None)


def house(
    inventory: Inventory,
    slot: int | None,
    state_name: Callable[[], str],
    home: StateArena | None = None,
) -> StateArena:
    """Moves the state into an arena, unless it is in one. Steps over the same tensors share it.
    It goes back to `home` even if none of it is there now."""
    layouts = [held.layout() for held in inventory.tensors]
    for parameter in inventory.trainable().values():
        _once_trainable[parameter] = None
    trained = [held for held in inventory.parameters() if held.tensor in _once_trainable]
    forms = {held.name: gradients.like(held.tensor) for held in trained}
    layouts += [
        _tensors.layout_of(name, "gradient", leaf)
        for parameter, form in forms.items()
        for name, leaf in wrappers.leaves(f"{parameter}.grad", form)
    ]
    device = next(held.tensor.device for held in inventory.tensors if not held.home)
    with torch.no_grad(), torch.inference_mode(False), torch.cuda.device(device):
        state = _find(inventory.tensors, layouts, home)
        if state is not None:
            state.gradient_forms = forms
            return state
        # A state that is only garbage would hold its slot, and so change this one's key.
        if _arenas:
            gc.collect()
        # This makes the context current on this thread.
        torch.cuda.synchronize(device)
        torch.cuda.empty_cache()
        arena = _default_arena(layouts, state_name()) if slot is None else Arena(layouts, slot)
        state = StateArena(arena, device)
        state.gradient_forms = forms
        _move_in(inventory.tensors, state)
    _arenas.add(state)
    return state
