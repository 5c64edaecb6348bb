"""A module's forward and backward passes as two graphs, with autograd and hooks around them.

The module's tensors stay where PyTorch or FSDP keeps them, so each call copies them to the bundle's
fixed addresses, and copies the results out. `forward` is what the user calls, `autograd` makes a
`launcher` one node of autograd's graph, and `areas` keeps what forward passes save.

Invariants:
- A launcher holds nothing of one module, so identical layers can share it.
- What a backward pass needs is in its saved area, or was copied out before that was reused.
"""
