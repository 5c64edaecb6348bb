"""Takes a reading: the values that a read list points at now. With the list, they are the key."""

import functools
import operator
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from megaaot._errors import UsageError
from megaaot.torch._calls import trees
from megaaot.torch._collector import without_collections
from megaaot.torch._digest import digest
from megaaot.torch._key import ambient, classes, imports, natives, questions
from megaaot.torch._key.guard import ABSENT, Guard, cell_value
from megaaot.torch._key.read_list import ReadList
from megaaot.torch._key.training import TrainingWalker
from megaaot.torch._state.inventory import Inventory


@dataclass
class Roots:
    """Where a walk starts, besides the modules that its list names."""

    state: Mapping[str, Any]
    function: Any
    config: dict[str, Any]
    vouched: tuple[str, ...]
    inventory: Inventory
    # Only for a block: the tables of the hooks that would run inside it, which must stay empty.
    empty_hooks: list[dict[Any, Any]] | None = None
    given: trees.Given = field(default_factory=dict)  # by the call's arguments

    @property
    def is_block(self) -> bool:
        return self.empty_hooks is not None


@dataclass(eq=False)
class Reading:
    """`identity` is equal for two readings that give the same key."""

    list_text: str
    fields: dict[str, str]
    identity: str
    objects: dict[str, Any]  # by path
    vouched_objects: list[Any]
    guard: Guard
    _extras: dict[str, torch.Tensor]
    _sources: list[tuple[str, Callable[[], Any]]]
    _given: trees.Given

    def is_of(self, given: trees.Given) -> bool:
        """Whether it was made from these very objects. Its guard watches no others."""
        return all(map(operator.is_, given.values(), self._given.values()))

    def extras(self) -> dict[str, torch.Tensor]:
        """The GPU tensors that the step reads outside its state, as they are now."""
        current: dict[str, torch.Tensor] = {}
        for name, fetch in self._sources:
            trees.flatten(fetch(), name, current)
        return self._extras | current if current else self._extras

    def identity_tests(self) -> set[str]:
        return _parsed(self.list_text).identity_tests

    def replaced(self) -> set[int]:
        """The ids of the tensors that are in the places which the step assigns to."""
        return {id(one) for name, one in self.extras().items() if ":before" in name}

    def differences(self, other: "Reading") -> list[str]:
        names = dict.fromkeys([*self.fields, *other.fields])
        return [name for name in names if self.fields.get(name) != other.fields.get(name)]


def vouched_names(names: Iterable[str]) -> tuple[str, ...]:
    listed = [] if isinstance(names, str) else list(names)
    if isinstance(names, str) or not all(isinstance(name, str) and name for name in listed):
        raise UsageError(f"vouch takes a list of names, such as ['time.time'], not {names!r}")
    return tuple(sorted(set(listed)))


def paths_of(objects: Mapping[str, Any]) -> dict[int, str]:
    """Each object's first path, by its id."""
    return {id(value): path for path, value in reversed([*objects.items()])}


def neighbours(value: Any) -> Iterator[tuple[Any, Any]]:
    """What an object holds, each with the step of a trail that leads there."""
    kind = type(value)
    if kind is types.FunctionType:
        cells = map(cell_value, value.__closure__ or ())
        yield from zip((f"cell {name}" for name in value.__code__.co_freevars), cells, strict=True)
    if issubclass(kind, type):
        yield from ((f".{name}", one) for name, one in classes.members(value).items())
        yield "bases", value.__bases__
    elif issubclass(kind, dict):
        yield from ((f"[{key}", one) for key, one in dict.items(value) if type(key) is str)
    elif kind in (list, tuple):
        yield from enumerate(value)
    elif kind not in natives.SCALARS:
        yield from (natives.parts(value) or {}).items()
        yield from ((f".{name}", one) for name, one in (classes.attributes(value) or {}).items())


def _follow(walker: TrainingWalker, start: str, *steps: Any) -> None:
    is_module = start.startswith("module ")
    value = (
        sys.modules.get(start.removeprefix("module ")) if is_module else walker.objects.get(start)
    )
    trail = []
    for step in steps:
        trail.append(value)
        value = _step(value, step)

    def is_intact() -> bool:
        links = zip(trail, steps, [*trail[1:], value], strict=True)
        return all(_step(holder, step) is following for holder, step, following in links)

    walker.guard.probes.append(is_intact)
    words = [start.removeprefix("module "), *(str(step).lstrip(".[") for step in steps)]
    walker.add(".".join(words).replace(" ", ":"), value)


def _step(holder: Any, step: Any) -> Any:
    word = str(step)
    if word[0] == ".":
        own = classes.members(holder) if isinstance(holder, type) else classes.attributes(holder)
        return (own or {}).get(word[1:])
    if word[0] == "[":
        return dict.get(holder, word[1:]) if isinstance(holder, dict) else None
    return next((one for name, one in neighbours(holder) if name == step), None)


def walk(walker: TrainingWalker, roots: Roots) -> None:
    reads = walker.reads
    imports.make(walker)
    try:
        # The state goes first, so that its parts have its names wherever else they are reached.
        for name, value in sorted(roots.state.items()):
            walker.add(trees.field_name(name), value)
        walker.add_whole("config", roots.config)
        walker.add("function", roots.function)
        walker.parameters()
        walker.optimizers.take_choices()
        for name, value in roots.given.items():
            walker.add(name, value)
            # So that one function in two places differs from two functions of one name.
            if type(value) is types.FunctionType:
                walker.claim(name, value)
        ambient.take_modes(walker, roots.is_block)
        ambient.take_operators(walker)
        walker.ranks.take_places()
        for name in sorted(reads.modules):
            walker.text(name, walker.guard.entry(sys.modules, name) or None)
        for question in reads.questions:
            questions.take(walker, question)
        for trail in reads.trails:
            _follow(walker, *trail)
    except RecursionError:
        raise UsageError(
            "the step reads objects that are nested too deeply; pass it less"
        ) from None
    if roots.vouched:
        walker.fields["vouch"] = ", ".join(roots.vouched)
    for name in sorted(reads.loaded):
        walker.set(f"imported:{name}", str(walker.guard.entry(sys.modules, name) is not ABSENT))
    for name in sorted(reads.variables):
        ambient.take_variable(walker, name)
    for path in sorted(reads.files):
        ambient.take_file(walker, path)
    if reads.compiles:
        ambient.take_compilers(walker)


def new_walker(reads: ReadList, roots: Roots) -> TrainingWalker:
    return TrainingWalker(reads, roots.vouched, roots.inventory, not roots.is_block)


# A hit reads its list once, and every later change of a value reads it again.
_parsed = functools.lru_cache(maxsize=16)(ReadList.from_json)
NOTHING_READ = ReadList().to_json()


@without_collections()
def take(list_text: str, roots: Roots) -> Reading:
    walker = new_walker(_parsed(list_text), roots)
    walk(walker, roots)
    # A block's tensors are copied in at each call, and FSDP gives them another address each time.
    walker.guard.follows_addresses = not roots.is_block
    for table in roots.empty_hooks or ():
        walker.guard.whole(table)
    walker.guard.seal()
    identity = digest(list_text + repr(sorted(walker.fields.items())))
    parts = walker.objects, walker.vouched_objects, walker.guard, walker.extras, walker.sources
    return Reading(list_text, walker.fields, identity, *parts, roots.given)
