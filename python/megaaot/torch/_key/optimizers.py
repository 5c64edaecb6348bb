"""The walk through an optimizer. How much of it is in the key depends on the way that it is run:
nothing of a paused one's step, and of the others all but the numbers that each launch follows."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from megaaot.torch import _compat
from megaaot.torch._digest import digest
from megaaot.torch._key.read_list import EVERY
from megaaot.torch._key.walk import Walker
from megaaot.torch._optim import entries, plan, program
from megaaot.torch._optim.dry_run import Filled
from megaaot.torch._optim.entries import ATTRIBUTE, GROUP, Entry
from megaaot.torch._optim.held import Held
from megaaot.torch._optim.optimizers import Optimizers
from megaaot.torch._optim.rates import SCHEDULER_KEYS, Rate


def _answer(ask: Callable[[], object]) -> object:
    """A list that was made for other settings may not apply to these."""
    try:
        return ask()
    except (LookupError, ArithmeticError, TypeError, ValueError):
        return "no answer"


def _has_scalar(value: Any) -> bool:
    return any(entries.is_scalar(one) for _, one in entries.items_of(value))


def _kinds(groups: list[dict[str, Any]]) -> list[Any]:
    """Changes with the class of any setting, and with which of them are one tensor."""
    values = (value for group in groups for key, value in group.items() if key != "params")
    items = [one for value in values for _, one in entries.items_of(value)]
    tensors = [one for one in items if type(one) is torch.Tensor]
    numbers = list(map(id, tensors))
    texts = [one for one in items if type(one) in (str, bool)]
    return [*map(type, items), *texts, *((t.dtype, numbers.index(id(t))) for t in tensors)]


def _baked_part(rates: list[Rate]) -> object:
    """What still shapes the graph of a setting that these are, or are parts of."""
    first = rates[0]
    if first.entry.item is None:
        return first.is_off()
    return first.group[first.entry.key][1 - first.entry.item] if len(rates) == 1 else None


class OptimizerWalk:
    """`names` has the state's tensors, by id, and `hooks` takes an object's tables of hooks."""

    def __init__(
        self,
        walker: Walker,
        optimizers: Optimizers,
        names: Mapping[int, str],
        hooks: Callable[..., None],
    ) -> None:
        self._walker, self._guard, self._hooks = walker, walker.guard, hooks
        self._optimizers, self._names = optimizers, names
        choices = walker.reads.optimizers
        self._paused = plan.paused_by(optimizers, choices)
        self._rates = optimizers.live_rates(plan.chosen(choices, plan.SCHEDULED), self._paused)
        self._idle = {*SCHEDULER_KEYS, "param_names"} - walker.reads.group_keys

    def take_choices(self) -> None:
        """Takes the settings that the graph holds, and the comparisons whose answers it does."""
        read, choices = plan.reader(self._optimizers), self._walker.reads.optimizers
        questions: list[tuple[str, Callable[[], object]]] = [
            (Entry(*entry).name(name), functools.partial(read, name, entry))
            for name, entry in plan.chosen(choices, plan.BAKED)
        ]
        for number, fact in enumerate(plan.chosen(choices, plan.FACT)):
            about = [Entry(*entry).name(name) for name, entry in program.reads_of(fact)]
            questions.append((f"{'+'.join(about)}:test{number}", program.runner(fact, read)))
        for path, ask in questions:
            self._walker.set(path, repr(_answer(ask)))
            self._guard.probes.append(functools.partial(_answer, ask))

    def visit(self, name: str, path: str, optimizer: Any) -> str:
        """`name` is the optimizer's in the state, and `path` has been claimed."""
        is_paused, own = name in self._paused, vars(optimizer)
        self._walker.set(f"{path}:update", "between graphs" if is_paused else "in the graph")
        skipped = {"param_groups", "state", "defaults", *_compat.STEP_HOOKS}
        if is_paused or _compat.has_scheduler_wrapper(optimizer):
            skipped.add("step")
        if not is_paused:
            self._guard.entry(own, "step")
            self._hooks(path, optimizer, _compat.STEP_HOOKS)
        if "defaults" in own:
            defaults = self._walker.claim(f"{path}.defaults", own["defaults"])
            if "defaults" in self._walker.names_of(type(optimizer)):
                self._walker.set(defaults, self._walker.dict_text(defaults, own["defaults"]))
        if name in self._optimizers.inner:
            # The groups that it shares are walked as those of the optimizers inside.
            for inner in self._optimizers.inner[name]:
                self._walker.add(inner, self._optimizers.by_name[inner])
        if "param_groups" in own:
            self._groups(name, path, self._guard.entry(own, "param_groups"))
        if "state" in own:
            self._state(name, path, optimizer)
        if name in self._optimizers.held and not is_paused:
            skipped |= self._held(self._optimizers.held[name])
        return self._walker.instance(path, optimizer, (), skipped)

    def _groups(self, name: str, path: str, groups: list[dict[str, Any]]) -> None:
        walker = self._walker
        walker.claim(f"{path}.param_groups", groups)
        self._guard.sequences.append(groups)
        for index, group in enumerate(groups):
            if id(group) in walker.paths:
                continue
            inner = walker.claim(f"{path}.{index}", group)
            walker.claim(f"{inner}.params", self._guard.entry(group, "params"))
            self._guard.sequences.append(group["params"])
            names = [self._names.get(id(parameter)) for parameter in group["params"]]
            walker.set(f"{inner}.params", f"{len(names)} {digest(repr(names))}")
            if name in self._paused or name in self._optimizers.inner:
                self._paused_group(inner, group)
            elif name in self._optimizers.stock:
                self._stock_group(inner, group)
            else:
                self._guard.entries(group, [key for key in group if not _has_scalar(group[key])])

    def _stock_group(self, path: str, group: dict[str, Any]) -> None:
        rates = [rate for rate in self._rates if rate.group is group]
        live = {rate.entry.key for rate in rates}
        self._guard.probes.append(group.__len__)
        self._guard.probes += [rate.is_on_host for rate in rates]
        for key in sorted(live):
            baked = functools.partial(_baked_part, [one for one in rates if one.entry.key == key])
            self._guard.probes.append(baked)
            self._walker.add(f"{path}.{key}", ("any", baked()))
        keys = [key for key in group if key not in {*live, *self._idle, "params"}]
        self._walker.entries(path, group, keys, path)

    def _paused_group(self, path: str, group: dict[str, Any]) -> None:
        """Takes what the rest of the step reads. Its numbers count only through the choices."""
        read = self._walker.reads.group_keys
        keys = read - {EVERY, "params"}
        if EVERY in read:
            keys |= {key for key in group if not torch.is_tensor(group[key])} - {"params"}
            self._guard.probes.append(group.__len__)
        wanted = [key for key in keys if not _has_scalar(group.get(key))]
        self._walker.entries(path, group, sorted(wanted, key=str), path)
        if numbers := keys.difference(wanted):
            self._guard.probes.append(lambda: all(_has_scalar(group.get(key)) for key in numbers))

    def _state(self, name: str, path: str, optimizer: Any) -> None:
        walker, state = self._walker, vars(optimizer)["state"]
        if id(state) in walker.paths:
            return
        walker.claim(f"{path}.state", state)
        if name in self._optimizers.plain or name in self._optimizers.inner:
            return
        # load_state_dict replaces it, and the new tensors have to be brought into the arena.
        self._guard.entry(vars(optimizer), "state")
        self._guard.whole(state)
        for parameter, held in state.items():
            inner = walker.claim(f"{path}.{self._names.get(id(parameter))}", held)
            if name in self._optimizers.held:
                self._guard.entries(held, [k for k, v in held.items() if not entries.is_number(v)])
                continue
            self._guard.whole(held)
            others = [key for key, value in held.items() if id(value) not in self._names]
            walker.entries(inner, held, [] if name in self._paused else others, inner)
        if name in self._optimizers.held:
            memory, dicts = self._optimizers.held[name].memory, list(state.values())
            self._guard.probes.append(lambda: (memory.launches_that_started, [*map(len, dicts)]))

    def _held(self, held: Held) -> set[str]:
        """Takes its entries, whether or not they have been started, and returns the names of those
        that are attributes. A scalar counts by its kind, and by which other entry it may be."""
        attributes: set[str] = set()
        first: dict[int, str] = {}
        kinds: list[str] = []
        self._guard.probes.append(functools.partial(_kinds, held.optimizer.param_groups))
        for entry, value in held.entries().items():
            if entry.part == GROUP and entry.key in self._idle:
                continue
            items = list(entries.items_of(value))
            if entry.part == ATTRIBUTE:
                if not any(held.is_scalar(entry, one) for _, one in items):
                    continue
                attributes.add(entry.key)
                self._guard.entry(vars(held.optimizer), entry.key)
            for item, one in [] if isinstance(value, Filled) else items:
                path = held.name_of(entry._replace(item=item), self._names)
                if held.is_scalar(entry, one):
                    same = first.setdefault(id(one), path) if torch.is_tensor(one) else ""
                    kinds.append(f"{path} {entries.kind_of(one)} {same}")
                elif id(one) not in self._names:
                    self._walker.add(path, one)
        self._walker.set(f"{held.name}:scalars", f"{len(kinds)} {digest(repr(sorted(kinds)))}")
        return attributes
