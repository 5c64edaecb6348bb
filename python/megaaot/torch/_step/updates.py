"""What a launch does on the host for its optimizers.

For those that are held it works out their numbers beforehand, and advances their counts afterwards.
One that is paused takes its own, plain, step between two graphs, on the gradients where they lie.
"""

import array
import contextlib
import functools
import sys
import traceback
import warnings
import weakref
from collections.abc import Callable, Container, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from megaaot._errors import UsageError
from megaaot._native.handles import Bundle
from megaaot._native.library import Layout, library
from megaaot.torch import _compat
from megaaot.torch._calls import wrappers
from megaaot.torch._engine.assumptions import UnservedError
from megaaot.torch._key.reading import Reading
from megaaot.torch._optim import plan, program
from megaaot.torch._optim.entries import Entry
from megaaot.torch._state.aliases import Aliases
from megaaot.torch._state.gradients import addresses, misfit
from megaaot.torch._state.inventory import Inventory

View = Callable[[Layout], torch.Tensor]
# Brings the state back into its arena, and takes a reading anew. It is weak: its step holds this.
ReadAgain = weakref.WeakMethod[Callable[[Reading], Reading | None]]

_OWN = str(Path(__file__).parents[2])  # the package's folder
_TABLE = plan.TABLE.encode()

_announced = WeakIdKeyDictionary()  # the optimizers of which it has been said that they are paused


def _too_late(name: str, problem: str) -> UsageError:
    return UsageError(
        f"{name} runs between two graphs, but {problem}, so this call has been left unfinished; "
        "record only the backward pass, and call the optimizer between steps"
    )


class _Owner(NamedTuple):
    """A parameter, with the form of its gradient and the names of that gradient's leaves."""

    name: str
    parameter: torch.Tensor
    form: torch.Tensor
    leaves: list[str]


def _owner(name: str, parameter: torch.Tensor) -> _Owner:
    form = wrappers.gradient_form(parameter) if wrappers.is_wrapper(parameter) else parameter
    return _Owner(name, parameter, form, [leaf for leaf, _ in wrappers.leaves(name, form)])


class _Gradients:
    """The gradients at one pause. Most lie in scratch, which the rest of the graph reuses."""

    def __init__(self, layouts: list[Layout], view: View) -> None:
        self._layouts, self._view = layouts, view
        self._places = {layout.name: place for place, layout in enumerate(layouts)}
        self._views = list(map(view, layouts))
        self._storages = [one.untyped_storage() for one in self._views]
        self._handles = list(map(_compat.storage_id, self._storages))
        self._unshared = self._uses()
        self._gives_copies = False  # since the optimizer has been seen to keep or to move one
        self.cleared: list[_Owner] = []  # the parameters that the last step left with none

    def _uses(self) -> list[int]:
        """In PyTorch 2.9, an owner in C++, such as `.grad`, adds no reference in Python."""
        owners = *map(sys.getrefcount, self._views), *map(_compat.tensor_use_count, self._views)
        return [*owners, *map(_compat.storage_use_count, self._handles)]

    def _rescue_kept(self) -> None:
        """Gives copies to whoever still has one. That is slow, so later steps get copies."""
        if self._gives_copies or self._uses() == self._unshared:
            return
        aliases = Aliases([])
        for layout, storage in zip(self._layouts, self._storages, strict=True):
            aliases.evict(storage, f"{layout.name}.grad")
        self._views, self._gives_copies = list(map(self._view, self._layouts)), True

    def _give(self, owners: list[_Owner], found: list[Any]) -> None:
        """A gradient that is in the arena is in `.grad` already."""

        def lend(leaf: str, _: torch.Tensor) -> torch.Tensor:
            view = self._views[self._places[leaf]]
            return view.clone() if self._gives_copies else view

        for owner, old in zip(owners, found, strict=False):
            own = [self._layouts[self._places[leaf]].address for leaf in owner.leaves]
            is_there = old is not None and addresses(old) == own
            made = old if is_there else wrappers.with_leaves(owner.name, owner.form, lend)
            owner.parameter.grad = made

    def _take_back(self, owners: list[_Owner]) -> None:
        """Shows the rest of the graph what the step has left in each `.grad`."""
        self.cleared = []
        for owner in owners:
            name, parameter, form, _ = owner
            gradient = parameter.grad
            if gradient is None:
                self.cleared.append(owner)
                continue
            if not wrappers.fits(gradient, form):
                raise misfit(name, type(gradient))
            for key, leaf in wrappers.leaves(name, gradient):
                layout, view = self._layouts[self._places[key]], self._views[self._places[key]]
                if leaf.data_ptr() != layout.address and 0 not in layout.strides:
                    place = view if view.data_ptr() == layout.address else self._view(layout)
                    place.copy_(leaf.detach())

    def zero(self, owner: _Owner) -> None:
        for leaf in owner.leaves:
            self._view(self._layouts[self._places[leaf]]).zero_()

    @contextlib.contextmanager
    def lending(self, owners: list[_Owner], absent: list[torch.Tensor]) -> Iterator[Any]:
        """Yields what gives the parameters their gradients. If the step raises, they keep them."""
        everyone = [owner.parameter for owner in owners] + absent
        found = [parameter.grad for parameter in everyone]
        for parameter, gradient in zip(everyone, found, strict=True):
            if gradient is not None:
                parameter.grad = None
        try:
            yield functools.partial(self._give, owners, found)
            self._take_back(owners)
            for parameter, gradient in zip(everyone, found, strict=True):
                parameter.grad = gradient
        finally:
            self._rescue_kept()


class _Pause:
    def __init__(self, pause: plan.Pause, view: View, device: torch.device) -> None:
        self._pause, self._device = pause, device
        self._view = functools.cache(lambda layout: view(Layout(*layout)))
        self._make_gradients = functools.cache(lambda: _Gradients(pause.gradients, view))
        self._generator = torch.cuda.default_generators[device.index]

    def attach(self, inventory: Inventory) -> None:
        trainable, name = inventory.trainable(), self._pause.optimizer
        self._optimizer = inventory.optimizers.by_name[name]
        owners = [_owner(*item) for item in trainable.items()]
        by_leaf = {leaf: owner for owner in owners for leaf in owner.leaves}
        named = (by_leaf[layout.name] for layout in self._pause.gradients)
        self._owners = list({owner.name: owner for owner in named}.values())
        self._parameters = [owner.parameter for owner in self._owners]
        given = set(map(id, self._parameters))
        own = (one for one in inventory.optimizers.parameters(name) if one.requires_grad)
        self._absent = [one for one in own if id(one) not in given]

    def announce(self) -> None:
        if self._optimizer not in _announced:
            _announced[self._optimizer] = None
            name, why = self._pause.optimizer, self._pause.why
            text = f"megaaot: {name} runs as plain PyTorch between two graphs, since {why}"
            frames = enumerate(traceback.walk_stack(sys._getframe()), 1)
            users = (n for n, (f, _) in frames if not f.f_code.co_filename.startswith(_OWN))
            warnings.warn(text, stacklevel=next(users, 1))

    def _tensor(self, layout: Any) -> torch.Tensor:
        view: torch.Tensor = self._view(tuple(tuple(x) if type(x) is list else x for x in layout))
        return view

    def _step(self, give: Callable[[], None]) -> None:
        pause, optimizer = self._pause, self._optimizer
        losses: list[Any] = []  # one for a closure
        calls: list[Any] = []  # of that closure

        def closure(before: list[int]) -> Any:
            if calls or before != list(map(_compat.version_of, self._parameters)):
                raise _too_late(pause.optimizer, "it calls its closure after changing the weights")
            give()
            calls.append(losses[0])
            return losses[0]

        def decode(argument: plan.Argument) -> Any:
            kind, value = argument
            if kind == plan.CLOSURE:
                losses.append(decode(value))
                return functools.partial(closure, list(map(_compat.version_of, self._parameters)))
            return self._tensor(value).clone() if kind == plan.TENSOR else value

        args = list(map(decode, pause.arguments))
        kwargs = {key: decode(one) for key, one in pause.keywords.items()}
        vars(optimizer).update({key: decode(one) for key, one in pause.attributes.items()})
        if not losses:
            give()
        try:
            result = optimizer.step(*args, **kwargs)
        finally:
            for key in pause.attributes:
                vars(optimizer).pop(key, None)
        if losses and not calls:
            raise _too_late(pause.optimizer, "it doesn't call its closure")
        if pause.is_result_used and result is not (losses[0] if losses else None):
            raise _too_late(pause.optimizer, "the step uses what it returns")

    def run(self) -> list[torch.Tensor]:
        """Returns the parameters whose gradients the step has cleared for good."""
        pause, gradients = self._pause, self._make_gradients()
        if pause.overflow is not None and self._tensor(pause.overflow).item():
            return []
        offset = self._generator.get_offset() if pause.draws_later else None
        dtype = getattr(torch, pause.autocast) if pause.autocast else None
        with (
            gradients.lending(self._owners, self._absent) as give,
            torch.set_grad_enabled(pause.has_grad),
            torch.autocast(self._device.type, dtype, enabled=dtype is not None),
        ):
            self._step(give)
        if offset is not None and offset != self._generator.get_offset():
            raise _too_late(pause.optimizer, "both it and the rest of the step draw random numbers")
        for owner in gradients.cleared:
            if owner.name in pause.applied_again:
                raise _too_late(pause.optimizer, "it clears a gradient that a later update uses")
            if pause.regraded.get(owner.name):
                gradients.zero(owner)
        return [one.parameter for one in gradients.cleared if one.name not in pause.regraded]


class Updater:
    """Around each launch, call `send_numbers`, `pausing` and `conclude`."""

    def __init__(
        self,
        note: plan.Updates,
        bundle: Bundle,
        view: View,
        device: torch.device,
        read_again: ReadAgain,
    ) -> None:
        self._note, self._bundle, self._read_again = note, bundle, read_again
        self._pauses = [_Pause(pause, view, device) for pause in note.pauses]
        self._starts = {name: {Entry(*one) for one in all_} for name, all_ in note.starts.items()}
        self._writes = [(name, Entry(*entry)) for name, entry in note.writes]
        self._unstarted: dict[str, Any] = {}
        self._cleared: list[torch.Tensor] = []
        self._results: list[Any] = []
        self._is_idle = not (note.pauses or note.starts or note.arithmetic[1])

    def attach(self, inventory: Inventory) -> None:
        optimizers = inventory.optimizers
        # It may be another key's, and is then attached again if that comes back.
        with contextlib.suppress(KeyError):
            for pause in self._pauses:
                pause.attach(inventory)
        self._held, self._may_start = optimizers.held, bool(self._starts)
        self._run = program.runner(self._note.arithmetic, plan.reader(optimizers))

    def send_numbers(self, stream: int) -> None:
        """Fills the table that the graph reads, and changes nothing that the user sees."""
        if self._is_idle:
            return
        for pause in self._pauses:
            pause.announce()
        starts = self._starts.items() if self._may_start else ()
        self._unstarted = {name: self._held[name].unstarted(wanted) for name, wanted in starts}
        try:
            self._results, self._cleared = self._run(), []
        except (ArithmeticError, ValueError) as error:
            # The optimizer's own code may catch it, and take another path.
            raise UnservedError(f"an optimizer's arithmetic raises {error!r}") from error
        if self._note.slots:
            table = array.array("d", self._results[: self._note.slots])
            address, size = table.buffer_info()[0], len(table) * table.itemsize
            # CUDA has read memory that isn't pinned by the time that this returns.
            library().megaaot_write_tensor(self._bundle.pointer, _TABLE, address, size, stream)

    def pausing(self, reading: Reading) -> Callable[[int], None] | None:
        """What a launch is to call at each pause."""
        return functools.partial(self._at_pause, reading) if self._pauses else None

    def _at_pause(self, reading: Reading, index: int) -> None:
        try:
            self._step_plainly(reading, index)
        except BaseException:
            self._advance(self._note.pauses[index].follows)
            raise

    def _step_plainly(self, reading: Reading, index: int) -> None:
        copied = [one for one in reading.extras().values() if not one.is_inference()]
        versions = list(map(_compat.version_of, copied))
        self._cleared += self._pauses[index].run()
        is_unchanged = versions == list(map(_compat.version_of, copied))
        # This also takes back a parameter that the step has given other memory.
        if not reading.guard.holds():
            now = self._read_again()(reading)  # type: ignore[misc]
            is_unchanged &= now is not None and now.identity == reading.identity
        if not is_unchanged or repr(self._run()) != repr(self._results):
            name = self._note.pauses[index].optimizer
            raise _too_late(name, "it changes something that the rest of the step reads")

    def _advance(self, names: Container[str]) -> None:
        """Leaves these held optimizers as their steps in the graph would have on the host."""
        for name in (one for one in self._unstarted if one in names):
            self._held[name].start(self._unstarted[name], self._note.touched[name])
        assigned = self._results[self._note.slots :]
        for (name, entry), value in zip(self._writes, assigned, strict=True):
            if name in names:
                self._held[name].assign(entry, value)

    def conclude(self) -> None:
        if self._is_idle:
            return
        self._advance(self._held)
        self._unstarted, self._may_start = {}, False
        for parameter in self._cleared:
            parameter.grad = None
