"""Optimizers and GradScalers: their part of the state, and their updates in or beside a graph.

An optimizer makes its state at its first step, counts steps on the host and takes its settings as
numbers. A hit has no first step, and a graph would freeze those numbers. `optimizers` chooses one
of three ways for each:

- *Held*: its own code is recorded. `dry_run` finds the state that a first step makes, and `held`
  keeps that in the arena. Its arithmetic on the host becomes a `program`, which each launch runs.
- *Stock*: Adam, AdamW and SGD have updates that do that arithmetic on the GPU, and can skip a step
  there. `initial_state` makes their state, and `rates` keeps their settings on the GPU.
- *Paused*: any other takes its plain step between two graphs.

`plan` is what a recording says of all that, to the key and to a launch. `recording` makes it, and
checks each update in a graph against the user's optimizer.

Invariants:
- Outside a recording's calls, an optimizer's settings are as the user made them.
- A checkpoint is that of a plain run.
- Only a recording pauses an optimizer that has state in the arena, and its read list says so.
"""
