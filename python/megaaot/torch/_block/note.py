"""What a block's recording tells its launches."""

import json
from dataclasses import dataclass, field
from typing import Any

from megaaot._library import Layout
from megaaot.torch._block import aliases, branches

FORWARD, BACKWARD = "forward", "backward"  # the graphs
FLAGS = "flags"  # an input that says which outputs have a gradient


@dataclass
class Note:
    """What a launch has to know. A recording's addresses are the same in every process."""

    inputs: list[str] = field(default_factory=list)
    staged: list[Layout] = field(default_factory=list)
    shape: Any = None
    outputs: list[Layout] = field(default_factory=list)
    shared: list[aliases.Alias] = field(default_factory=list)
    changed: list[Layout] = field(default_factory=list)  # buffers, as the forward pass leaves them
    counted: list[str] = field(default_factory=list)  # those whose change autograd counts
    # By graph, what it isn't known to change but might, through an extension's kernel.
    exposed: dict[str, list[str]] = field(default_factory=dict)
    sources: dict[str, list[str]] = field(default_factory=dict)
    ties: list[branches.Tie] = field(default_factory=list)
    saved: list[str] = field(default_factory=list)  # what the plain pass has autograd hold
    restaged: list[str] = field(default_factory=list)  # what the backward pass reads again
    reread: list[Layout] = field(
        default_factory=list
    )  # outputs, where the backward pass reads them
    saved_outputs: list[str] = field(default_factory=list)
    area: list[Layout] = field(default_factory=list)  # all that the forward pass leaves for it
    incoming: list[Layout] = field(default_factory=list)  # the outputs' gradients, and any FLAGS
    gradients: list[Layout] = field(default_factory=list)
    effects: list[Any] = field(default_factory=list)
    changes_key: bool = False

    @classmethod
    def from_json(cls, text: str) -> "Note":
        members = json.loads(text)
        for name in ("staged", "outputs", "changed", "reread", "area", "incoming", "gradients"):
            members[name] = [Layout(*layout) for layout in members[name]]
        members["shared"] = [aliases.Alias(*alias) for alias in members["shared"]]
        return cls(**members)
