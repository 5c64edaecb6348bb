"""The optimizers' part in recording a step: what its calls show of them, and their checks.

An optimizer that turns out not to fit in the graph is paused, and the recording starts again.
"""

import ctypes
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from megaaot._errors import UsageError
from megaaot.torch import _compat
from megaaot.torch._compat import optim
from megaaot.torch._optim import dry_run, entries, plan, program
from megaaot.torch._optim.entries import ATTRIBUTE, GROUP, STATE, Entry
from megaaot.torch._optim.optimizers import Optimizers
from megaaot.torch._optim.recording import check, pauses, verify
from megaaot.torch._optim.recording.check_held import check_held
from megaaot.torch._optim.recording.settings import CannotCaptureError, Setting
from megaaot.torch._optim.recording.stepping import Stepper


@dataclass
class Attempt:
    """One try at a recording."""

    optimizers: Optimizers
    paused: dict[str, str]  # each with the reason
    called: set[str] = field(default_factory=set)  # the held optimizers that have stepped


def _suspects(attempt: Attempt, error: Exception) -> set[str]:
    """The optimizers that the error may be due to. A refusal may be for any of the user's code."""
    optimizers = attempt.optimizers
    hooked = (name for name in optimizers.stock if optim.has_step_hooks(optimizers.by_name[name]))
    blamed = error.optimizer if isinstance(error, CannotCaptureError) else None
    names = {blamed} if blamed else {*attempt.called, *optimizers.inner, *hooked}
    return names - optimizers.with_inner([*optimizers.plain, *attempt.paused])


def record_somehow(optimizers: Optimizers, record: Callable[[Attempt], None]) -> None:
    """Records with as many of the optimizers in the graph as can be."""
    paused: dict[str, str] = {}
    while True:
        attempt = Attempt(optimizers, dict(paused))
        try:
            return record(attempt)
        except CannotCaptureError as error:
            if not (suspects := _suspects(attempt, error)):
                raise UsageError(str(error)) from error
            paused |= dict.fromkeys(suspects, str(error))
        except UsageError as error:
            if not (suspects := _suspects(attempt, error)):
                raise
            cause = str(error).partition(". ")[0]
            paused |= dict.fromkeys(suspects, f"the step is refused with it inside ({cause})")
        finally:
            optimizers.choices, optimizers.followed, optimizers.paused_groups = [], set(), {}


class UpdateRecorder:
    """`call` goes around each call of the step. After the warm-up's last comes `settle`, then
    `use_table`, and after the capture `note` and `check`."""

    def __init__(
        self,
        attempt: Attempt,
        names: check.Names,
        parameters: Mapping[str, torch.Tensor],
        recording: ctypes.c_void_p,
        pause: Callable[[str], None],
        device: torch.device,
    ) -> None:
        optimizers = self._optimizers = attempt.optimizers
        self._attempt, self._names, self._device = attempt, names, device
        reasons = (optimizers.plain | attempt.paused).items()
        self._paused = {one: why for name, why in reasons for one in optimizers.within(name)}
        changed = {n: optimizers.changed_settings(n) for n in optimizers.stock - {*self._paused}}
        self._scheduled = [
            rate.name
            for rate in optimizers.rates
            if rate.entry in changed.get(rate.optimizer, ()) and not rate.is_always_live
        ]
        rates = optimizers.live_rates(self._scheduled, self._paused)
        for name in sorted(changed):
            own, is_scaled = [r for r in rates if r.optimizer == name], bool(optimizers.scalers)
            check.check_stock(name, optimizers.by_name[name], own, is_scaled, names)
        cut = functools.partial(verify.cut, recording, names)
        stepper = self._stepper = Stepper(
            optimizers, self._paused, rates, attempt.called, parameters, cut, pause, device
        )
        self.call, self.noting_stepped = stepper.call, stepper.noting_stepped
        self._held, self._followed = stepper.held, stepper.followed
        self._settled = plan.Updates()

    def check_result(self, result: Any) -> None:
        if any(type(one) is Setting for one in _compat.tree_leaves(result)):
            raise UsageError("the step returns an optimizer's setting; read that between steps")

    def _arithmetic(self) -> tuple[program.Program, list[list[Any]], list[list[Any]]]:
        """The last call's program, the entries that it assigns, and its choices for the key."""
        tape = self._stepper.last.tape
        writes = {
            (name, entry): setting.node
            for name in self._held
            for entry, setting in self._followed[name].writes(tape).items()
        }
        facts = [program.extract(tape.nodes, [node]) for node in tape.facts]
        baked = program.reads_of(program.extract(tape.nodes, list(tape.baked)))
        for name, entry in (*baked, *(read for fact in facts for read in program.reads_of(fact))):
            if (name, Entry(*entry)) in writes:
                raise CannotCaptureError(
                    f"it uses its {entry[2]} in a way that no kernel can", name
                )
        choices = [[plan.FACT, fact] for fact in facts] + [[plan.BAKED, *one] for one in baked]
        arithmetic = program.extract(tape.nodes, [*tape.slots, *writes.values()])
        return arithmetic, [[name, list(entry)] for name, entry in writes], choices

    def _starts(self, name: str) -> list[Entry]:
        """Also those that it has now and a new optimizer may lack, since both have one key."""
        held, graded = self._held[name], self._stepper.last.graded[name]
        written = {entry._replace(item=None) for entry in self._followed[name].changes}
        trained = {id(held.parameters[number]) for number in graded}
        groups = enumerate(held.optimizer.param_groups)
        used = {STATE: graded, GROUP: {n for n, g in groups if trained & {*map(id, g["params"])}}}
        present = [
            entry
            for entry in entries.entries_of(held.optimizer)
            if entry not in held.starts and type(entry.key) is str
            if entry in written or entry.number in used[entry.part]
        ]
        return [*self._made_at_first(name), *present]

    def _made_at_first(self, name: str) -> list[Entry]:
        held, graded = self._held[name], self._stepper.last.graded[name]
        if graded == held.memory.graded or not held.starts:
            return list(held.starts)
        starts = dry_run.starts_of(held.optimizer, graded)
        if isinstance(starts, str) or not starts.keys() <= held.starts.keys():
            raise CannotCaptureError("its state depends on which parameters have gradients", name)
        return list(starts)

    def _check_nothing_baked_changes(self, name: str) -> None:
        """The key has an attribute's number whole, so that is baked too."""
        baked = [Entry(*at) for own, at in plan.chosen(self._choices, plan.BAKED) if own == name]
        for entry in self._optimizers.changed_settings(name):
            if entry in baked or entry.part == ATTRIBUTE:
                raise CannotCaptureError(f"its {entry.key} changes, and no kernel can follow", name)

    def settle(self) -> None:
        """Takes the last call as the one to record, and gives the read list its choices."""
        arithmetic, writes, self._choices = self._arithmetic()
        starts = {
            name: self._starts(name) for name in self._held if name in self._stepper.last.graded
        }
        for name in starts:
            self._check_nothing_baked_changes(name)
        touched, slots = (
            {n: self._followed[n].touched for n in starts},
            len(self._stepper.last.tape.slots),
        )
        self._settled = plan.Updates([], arithmetic, slots, writes, starts, touched)
        self._draws_later = [
            one != self._stepper.last.offsets[-1] for one in self._stepper.last.offsets[:-1]
        ]
        self._optimizers.choices = [
            *([plan.PAUSED, name] for name in sorted(self._attempt.paused)),
            *([plan.SCHEDULED, name] for name in self._scheduled),
            *self._choices,
        ]

    def check_effects(
        self, changed: Mapping[str, Any], held_by: Callable[[list[Any]], Any]
    ) -> None:
        """Refuses an effect that a paused step might read, since a launch makes it only afterwards.
        `changed` has the object that each effect changes, by the effect's name."""
        for name in (
            dict.fromkeys(one.optimizer for one in self._stepper.last.pauses) if changed else ()
        ):
            reached = pauses.reached_from(self._optimizers.by_name[name], held_by)
            for effect in (effect for effect, holder in changed.items() if id(holder) in reached):
                problem = f"it can reach {effect}, which the step assigns"
                raise pauses.refusal(name, self._paused[name], problem, "change a tensor in place")

    def use_table(self, declare: Callable[[str, str, torch.Tensor], torch.Tensor]) -> None:
        """From now on, the calls read their numbers from an input."""
        self._stepper.is_warming_up = False
        if self._settled.slots:
            read = plan.reader(self._optimizers)
            run = program.runner(
                self._settled.arithmetic,
                lambda name, at: verify.trial_value(Entry(*at), read(name, at)),
            )
            self._numbers = torch.tensor(
                run()[: self._settled.slots], dtype=torch.float64, device="cpu"
            )
            self._stepper.table = declare(plan.TABLE, "input", self._numbers.to("meta"))
            self.fill_table(0)

    def fill_table(self, round_: int) -> None:
        """Each round of verification has other numbers, to show that the graph reads them."""
        if self._stepper.table is not None:
            self._stepper.table.copy_(self._numbers * (1 - round_ / 64))

    def note(self) -> plan.Updates:
        """For the call that has just been captured."""
        settled, call = self._settled, self._stepper.last
        is_same = self._arithmetic() == (settled.arithmetic, settled.writes, self._choices)
        if not is_same or len(call.pauses) != len(self._draws_later):
            raise CannotCaptureError("the step's optimizers differ from call to call")
        for pause, draws_later in zip(call.pauses, self._draws_later, strict=True):
            pause.draws_later = draws_later
        settled.pauses = call.pauses
        return settled

    def check(self) -> None:
        """Holds each held optimizer's update against its own. It leaves the state with noise."""
        generator, compiled = (
            torch.cuda.default_generators[self._device.index],
            self._stepper.compiled,
        )
        for name in self._settled.starts:
            followed, graded = self._followed[name], self._stepper.last.graded[name]
            check_held(self._held[name], followed, graded, compiled, generator, self._names)
