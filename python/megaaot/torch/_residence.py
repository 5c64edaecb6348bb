"""Moves a state into an arena, where its tensors become views."""

import gc
import weakref
from collections.abc import Callable

import torch
from torch.utils.weak import WeakIdKeyDictionary

from megaaot._errors import Error
from megaaot._handles import Arena
from megaaot._library import Layout
from megaaot.torch import _gradients, _tensors
from megaaot.torch._aliases import Aliases
from megaaot.torch._key import code
from megaaot.torch._key.places import Write
from megaaot.torch._state import Inventory, Slot
from megaaot.torch._streams import Order

# The most of a state that is on the GPU twice, unless one tensor is larger.
_MOVE_BYTES = 1 << 30
# Slot 0 is left for blocks, which take the first that is free.
_STATE_SLOTS = range(1, 8)


class Residence:
    """An arena, and what lives in it. It lasts as long as any tensor or step uses it."""

    def __init__(self, arena: Arena, device: torch.device) -> None:
        self.arena, self.device = arena, device
        self.layouts = {layout.name: layout for layout in self.arena.layouts}
        self.addresses = {layout.address for layout in self.arena.layouts if layout.bytes}
        self.storages: dict[str, weakref.ref[torch.UntypedStorage]] = {}
        self.order = Order(device)
        self.is_scratch_released = False
        # Which parameters would have a gradient, had the steps that were prepared been called.
        self.expected_gradients: _gradients.Names = frozenset()
        # And what would make those steps' effects on the host. The steps hold these, since they
        # hold the state, whose memory holds this.
        self.expected_effects: list[weakref.ref[Callable[[], list[Write]]]] = []
        self.shown_gradients: dict[str, _gradients.Shown] = {}
        # Whether the last gradients were left by a step that isn't data-parallel.
        self.has_local_gradients = False

    def fits(self, layouts: list[Layout]) -> bool:
        """Whether these are the tensors that it was made for, wherever some of them now are."""
        return len(layouts) == len(self.layouts) and all(
            layout[:5] == self.layouts.get(layout.name, ())[:5] for layout in layouts
        )

    def gradient(self, parameter: str) -> torch.Tensor:
        """It has memory only once a bundle or a recording uses gradients."""
        return _tensors.view_of(self.layouts[f"{parameter}.grad"], self.device, self.arena)

    def release_scratch(self) -> None:
        self.arena.release_scratch()
        self.is_scratch_released = True


_residences: "weakref.WeakSet[Residence]" = weakref.WeakSet()
# These keep room for a gradient while they are frozen, or a GAN's state would move at every step.
_once_trainable = WeakIdKeyDictionary()


def _adopt(slot: Slot, view: torch.Tensor, residence: Residence) -> None:
    residence.storages[slot.name] = weakref.ref(view.untyped_storage())
    if slot.home:
        holder, key = slot.home
        slot.tensor = holder[key] = view
        slot.home = None
    else:
        slot.tensor.data = view


def _overlap(layouts: list[Layout]) -> bool:
    return any(len(run) > 1 for run in _tensors.overlapping(layouts))


def _take_back(slot: Slot, residence: Residence, aliases: Aliases) -> None:
    former = residence.storages.pop(slot.name, lambda: None)()
    if former is not None:
        aliases.evict(former, slot.name)
    view = _tensors.view_of(residence.layouts[slot.name], residence.device, residence)
    _adopt(slot, view.zero_() if slot.home else view.copy_(slot.tensor), residence)


def _return_strays(residence: Residence, slots: list[Slot], layouts: list[Layout]) -> bool:
    """Takes back the tensors that have been replaced, as by an optimizer's load_state_dict."""
    strays = [
        (slot, layout._replace(bytes=residence.layouts[slot.name].bytes))
        for slot, layout in zip(slots, layouts, strict=False)
        if layout.address != residence.layouts[slot.name].address
        and (slot.tensor.numel() or slot.home)
    ]
    moved = [layout for _, layout in strays if layout.address]
    # Copying could undo a swap, or lose an overlap. A new arena gets both right.
    if any(layout.address in residence.addresses for layout in moved) or _overlap(moved):
        return False
    runs = _tensors.overlapping(residence.arena.layouts) if strays else []
    shared = {layout.name for run in runs if len(run) > 1 for layout in run}
    if any(slot.name in shared for slot, _ in strays):
        return False
    aliases = Aliases([slot.tensor for slot in slots])
    for slot, _ in strays:
        _take_back(slot, residence, aliases)
    return True


def _adopt_run(
    run: list[Layout], slots: dict[str, Slot], home: Residence, aliases: Aliases
) -> None:
    first = slots[run[0].name]
    old = None if first.home else weakref.ref(first.tensor.untyped_storage())
    start = int(first.tensor.storage_offset()) * first.tensor.itemsize
    views = _tensors.views_of(run, home.device, home)
    for layout, view in zip(run, views, strict=True):
        _adopt(slots[layout.name], view, home)
    if old and (storage := old()) is not None:
        aliases.follow(storage, start, views[0].untyped_storage(), run[0])


def _move_in(slots: list[Slot], residence: Residence) -> None:
    """Each piece's old memory is freed before the next one's new memory is taken."""
    by_name, aliases = (
        {slot.name: slot for slot in slots},
        Aliases([s.tensor for s in slots if not s.home]),
    )
    waiting = _tensors.overlapping([residence.layouts[name] for name in by_name])[::-1]
    homes = [slot.home for slot in slots if slot.home]
    end: int | None = 0
    while end is not None:
        end = residence.arena.move(_MOVE_BYTES)
        while waiting and (end is None or waiting[-1][0].address < end):
            _adopt_run(waiting.pop(), by_name, residence, aliases)
        torch.cuda.empty_cache()
    # They came in by address, and an optimizer's own entries have an order.
    for holder, key in homes:
        holder[key] = holder.pop(key)


def _find(slots: list[Slot], layouts: list[Layout]) -> Residence | None:
    addresses = {layout.address for layout in layouts}
    for residence in list(_residences):
        if addresses.isdisjoint(residence.addresses):
            continue
        if residence.fits(layouts) and _return_strays(residence, slots, layouts):
            return residence
        residence.release_scratch()
    return None


def _default_arena(layouts: list[Layout], name: str) -> Arena:
    """The slot is in the key, so it follows from the state itself, and not from what else the
    process has wrapped. If another state has that slot, this one takes the first that is free."""
    shapes = [(layout.name, layout.shape) for layout in layouts]
    number = int(code.digest(repr((name, sorted(shapes)))), 16)
    try:
        return Arena(layouts, _STATE_SLOTS[number % len(_STATE_SLOTS)])
    except Error:
        return Arena(layouts, None)


def house(inventory: Inventory, slot: int | None, state_name: Callable[[], str]) -> Residence:
    """Steps over the same tensors get the same residence."""
    layouts = [held.layout() for held in inventory.slots]
    for parameter in inventory.trainable().values():
        _once_trainable[parameter] = None
    layouts += [
        _tensors.layout_of(f"{held.name}.grad", "gradient", _gradients.like(held.tensor))
        for held in inventory.parameters()
        if held.tensor in _once_trainable
    ]
    device = next(held.tensor.device for held in inventory.slots if not held.home)
    with torch.no_grad(), torch.inference_mode(False), torch.cuda.device(device):
        residence = _find(inventory.slots, layouts)
        if residence is not None:
            return residence
        # A state that is only garbage would hold its slot, and so change this one's key.
        if _residences:
            gc.collect()
        # This makes the context current on this thread.
        torch.cuda.synchronize(device)
        torch.cuda.empty_cache()
        arena = _default_arena(layouts, state_name()) if slot is None else Arena(layouts, slot)
        residence = Residence(arena, device)
        _move_in(inventory.slots, residence)
    _residences.add(residence)
    return residence
