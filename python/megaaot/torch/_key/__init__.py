"""The key of a step or a block: all that it was seen to read on the host.

Capture bakes in whatever Python worked out, so a recording is right only while the code and the
values behind it are unchanged. A hit never runs the function, so the key is made in two parts.

While recording, `tracing` follows one call, instruction by instruction, and makes a *read list*:
where to look, with no values.

At every lookup, `reading.take` *walks* that list through the objects as they are now. It gives a
*reading*: the values as text, each under a *path* such as "model.drop.p", and a *guard* that tells
cheaply at each call whether they may have changed.

Invariants:
- The list is part of the key, so a wrong or stale list can cause only a miss.
- Whatever the call used is reached by the walk, vouched for by the user, or refused.
- No file's path, address or salted hash of megaaot's own making enters a reading.
- Nothing here imports `tracing`, so a hit doesn't either.
"""
