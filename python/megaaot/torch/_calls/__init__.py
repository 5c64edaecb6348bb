"""A call's arguments and results: tensors and constants, nested in containers.

A graph knows only tensors at fixed addresses. So each call is taken apart into tensors by name and
a hashable remainder, and each result is put together again from a stored tree.

Invariants:
- Two tensors of a call never have one name.
- All that isn't a tensor's values is in the call's signature, or the call is refused.
"""
