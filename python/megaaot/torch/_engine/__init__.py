"""What steps and blocks share: finding a call's bundle, recording it, and launching it.

A call goes to the `finder`, which returns a `launcher` over a loaded bundle. On a miss the finder
has it made first, by `recording`. All that a launch must do on the host is in the bundle's `note`,
and the assignments among that are `effects`.

Invariants:
- A launch is equivalent to the plain call, or it doesn't happen.
- A miss ends by loading what was stored, so it launches exactly what a later hit does.
- A hit imports nothing that only records.
"""
