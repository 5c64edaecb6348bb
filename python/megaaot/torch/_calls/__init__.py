"""A call's arguments and results: tensors and constants, nested in other values.

A graph knows only tensors at fixed addresses. So each call is taken apart into tensors by name and
a hashable remainder, and each result is put together again from a stored tree.

`forms` says how each kind of value comes apart, by way of `containers`, `objects`, `functions`,
`wrappers` and `carriers`. `trees` does that at every depth, and `call` for a call's arguments.

What isn't taken apart, such as a class or a module, is *given whole*: the recorded call gets the
caller's own, and the key reads it as it reads a global.

Invariants:
- Two tensors of a call never have one name.
- All that isn't a tensor's values is in the call's signature or given whole, or the call is
  refused.
"""
