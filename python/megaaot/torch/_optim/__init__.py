"""Optimizers and GradScalers: their part of the state, and their updates inside a graph.

PyTorch's optimizers make their state at their first step, count steps on the host and take their
settings as numbers. A hit has no first step, and a graph would freeze those numbers.

`optimizers` adds their tensors to a state, `initial_state` makes what a first step would have
made, and `rates` keeps scheduled settings on the GPU. `recording` has the updates that a graph can
hold, and checks them against the user's optimizer. A new optimizer needs its state in
`initial_state` and, unless PyTorch's update can be captured as it is, one in `recording/updates`.

Invariants:
- Outside a recording's calls, an optimizer's settings are as the user made them.
- A checkpoint is that of a plain run.
"""
