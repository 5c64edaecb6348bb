"""What a recording says of its optimizers: to the key, and to each launch.

The read list has *choices*, each a list that starts with one of these words:

    [PAUSED, optimizer]         it runs between two graphs, so nothing of it is in the key
    [SCHEDULED, rate]           the graph reads this setting of Adam or SGD from the GPU
    [BAKED, optimizer, entry]   the graph holds this setting's value
    [FACT, program]             the graph holds the answer to this comparison of settings

So a lookup never decides any of that for itself. The note has the rest, as `Updates`.
"""

from dataclasses import dataclass, field
from typing import Any

from megaaot._native.library import Layout
from megaaot.torch._optim import entries, program
from megaaot.torch._optim.entries import Entry
from megaaot.torch._optim.optimizers import Optimizers

PAUSED, SCHEDULED, BAKED, FACT = "paused", "scheduled", "baked", "fact"
TABLE = "optimizers:numbers"  # the input from which a graph reads what the host has worked out
# How an argument of a paused step is given: [VALUE, JSON], [TENSOR, a Layout] or [CLOSURE, result].
VALUE, TENSOR, CLOSURE = "value", "tensor", "closure"

Argument = list[Any]


@dataclass
class Pause:
    """One call of an optimizer's `step`, which a launch makes between two graphs."""

    optimizer: str
    why: str
    gradients: list[Layout]  # under their parameters' names, or else those of their leaves
    arguments: list[Argument]
    keywords: dict[str, Argument]
    attributes: dict[str, Argument]  # that a GradScaler gives it for the call
    overflow: Layout | None  # the step is skipped unless this is 0
    has_grad: bool
    autocast: str | None  # its type, if it is on
    is_result_used: bool
    follows: list[str] = field(default_factory=list)  # the held optimizers that step before it
    draws_later: bool = False  # whether the graph draws random numbers after it
    # The parameters that get a gradient again after it, and whether that is added to the old one.
    regraded: dict[str, bool] = field(default_factory=dict)
    applied_again: list[str] = field(default_factory=list)  # by a later update, as they are


@dataclass
class Updates:
    pauses: list[Pause] = field(default_factory=list)
    # Its first `slots` results are the table, and the others are assigned to `writes`.
    arithmetic: Any = field(default_factory=lambda: program.EMPTY)
    slots: int = 0
    writes: list[Any] = field(default_factory=list)  # each an optimizer's name and an entry
    # By optimizer: the entries that a first step makes, and the parameters that get an empty state.
    starts: dict[str, list[Any]] = field(default_factory=dict)
    touched: dict[str, list[int]] = field(default_factory=dict)


def chosen(choices: list[list[Any]], word: str) -> list[Any]:
    """What follows the word in each such choice."""
    return [rest[0] if len(rest) == 1 else rest for first, *rest in choices if first == word]


def paused_by(optimizers: Optimizers, choices: list[list[Any]]) -> set[str]:
    return optimizers.with_inner([*optimizers.plain, *chosen(choices, PAUSED)])


def reader(optimizers: Optimizers) -> program.Read:
    """Reads a setting or a count as it is now, or as a first step would start it."""

    def read(name: str, entry: list[Any]) -> Any:
        part, number, key, item = entry
        optimizer, held = optimizers.by_name[name], optimizers.held.get(name)
        if part == entries.GROUP:
            holder = optimizer.param_groups[number]
        else:
            holder = optimizers.held[name].holder(Entry(*entry))
        value = held.starts[Entry(*entry)] if held and key not in holder else holder[key]
        return entries.value_of(value if item is None else value[item])

    return read
