"""Makes a bundle from a call: warm up, rehearse, capture, verify and store.

`recorder` takes a recording through the library. `host` traces what the call reads and writes on
the host, `origins` decides which tensors may be stored, and `capture` deals with PyTorch's
allocator and graphs.

Invariants:
- Whatever happens, the state, the random numbers and Python's objects end as they began.
- No tensor that depends on weights or data is stored.
"""
