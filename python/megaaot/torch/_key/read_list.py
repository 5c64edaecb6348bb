"""Where a step was seen to look, without the values. It is stored with the bundle, as JSON."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

EVERY = "*"  # as an attribute's name


def _sets_by_name() -> dict[str, set[Any]]:
    return defaultdict(set)


@dataclass
class ReadList:
    # The tags of the functions that ran, or that a compiler read in place of running them.
    ran: set[str] = field(default_factory=set)
    # Attributes' names: of a module, of a class and its instances, and of objects unknown.
    modules: dict[str, set[str]] = field(default_factory=_sets_by_name)
    classes: dict[str, set[str]] = field(default_factory=_sets_by_name)
    anywhere: set[str] = field(default_factory=set)
    # By path, the dicts of which only these keys were used. Any other dict counts whole.
    keys: dict[str, set[str | int]] = field(default_factory=_sets_by_name)
    # What the step reads of a scheduler's entries, and of a paused optimizer's groups.
    group_keys: set[str] = field(default_factory=set)
    optimizers: list[list[Any]] = field(default_factory=list)  # the choices of `_optim.plan`
    imports: set[str] = field(default_factory=set)
    loaded: set[str] = field(default_factory=set)  # what it looked for in sys.modules
    variables: set[str] = field(default_factory=set)
    files: set[str] = field(default_factory=set)
    operators: set[str] = field(default_factory=set)  # those that aren't PyTorch's
    binaries: set[str] = field(default_factory=set)  # the shared objects that supply them
    # The paths of tensors that the step replaces, which are inputs whatever object they are.
    replaced: set[str] = field(default_factory=set)
    # The paths of tensors on the host that each launch reads again, so their values don't count.
    reread: set[str] = field(default_factory=set)
    # Each leads from a path to something that only C or a compiler fetched: [path, *steps].
    trails: list[list[Any]] = field(default_factory=list)
    # Calls that are made again at each lookup, for their results: [function, args, kwargs, modes].
    questions: list[list[Any]] = field(default_factory=list)
    # The functions that asked whether two tensors are one object.
    identity_tests: set[str] = field(default_factory=set)
    # By their axes: the groups of its collectives, and those in which it asked for its own place.
    groups: set[str] = field(default_factory=set)
    places: set[str] = field(default_factory=set)
    compiles: bool = False

    def merge(self, other: "ReadList") -> None:
        for name, theirs in vars(other).items():
            ours = getattr(self, name)
            if isinstance(ours, dict):
                for key, names in theirs.items():
                    ours[key] |= names
            elif isinstance(ours, list):
                ours += [one for one in theirs if one not in ours]
            else:
                setattr(self, name, ours | theirs)

    def to_json(self) -> str:
        """Two processes that saw the same give the same text."""
        return json.dumps(
            vars(self),
            default=lambda names: sorted(names, key=repr),
            sort_keys=True,
            separators=(",", ":"),
        )

    @classmethod
    def from_json(cls, text: str) -> "ReadList":
        made = cls()
        for name, stored in json.loads(text).items():
            kind = getattr(made, name)
            if isinstance(kind, dict):
                kind.update({key: set(names) for key, names in stored.items()})
            else:
                setattr(made, name, type(kind)(stored))
        return made
