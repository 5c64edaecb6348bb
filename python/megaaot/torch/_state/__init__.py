"""The state: the tensors that outlive a call, and the memory that they live in.

A recording holds addresses and is never relocated, so every process must have the state at the same
ones. `inventory` names the tensors, and `arena` moves them there. `aliases` brings along other
tensors on their memory, `sharing` joins the states of steps that overlap, and `gradients` keeps
`.grad` as a plain step would leave it.

Invariants:
- The layout follows from names, types and shapes alone, and never from an address or a hash seed.
- A tensor that the user holds stays the same object, with the same values.
"""
