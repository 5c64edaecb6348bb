"""Steps on several ranks.

A graph can't hold PyTorch's collectives, which belong to one live job. So a recording only marks
their places (`recording`), and the loader puts calls on megaaot's own `communicator` there.

A *joint* step has collectives of its own, as under FSDP2, and `peers` keeps its ranks together.
`alone` lets one process play any of them. For a step that has none, `data_parallel` does all that
DDP would.

Invariants:
- A recording is made with no peers.
- All ranks launch the same collectives in the same order, or none launches.
- Once a peer is lost, no call returns a result and no model is saved.
"""
