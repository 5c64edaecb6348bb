"""A whole training step as one graph, over a state that lives in an arena.

`step` is what the user calls, `launcher` copies the batch in and keeps gradients and ranks right
around the launch, and `recording` makes the calls that a recording needs.

Invariants:
- On a hit the user's function is never called.
- Inputs and results are copies, so the user never holds memory that a later launch overwrites.
"""
