"""Data parallelism: all that DDP would do for a step.

A graph can't hold PyTorch's collectives, which belong to one live job. So a recording only marks
where gradients are ready (`recording`), and the loader puts calls on megaaot's own `communicator`
there. `data_parallel` does the host's part, for a launch and for a step that runs plainly.

Invariants:
- A recording is made with no peers, and serves any number of ranks.
- Every rank averages the same gradients in the same order, or the step is refused.
- Once a peer is lost, no call returns a result and no model is saved.
"""
