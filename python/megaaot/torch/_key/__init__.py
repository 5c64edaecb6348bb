"""The key of a step or a block: all that it was seen to read on the host.

Capture bakes in whatever Python worked out, so a recording is right only while the code and the
values behind it are unchanged. A hit never runs the function, so the key is made in two parts.

While recording, `observe` watches one call, instruction by instruction, and makes a *read list*:
where to look, with no values. That half is `tracer` and `stack` (running code), `dynamo` (compiled
code), `notes` and `calls` (what an instruction reads) and `journal` (what it writes).

At every lookup, `reading.take` follows a list through today's objects and gives a *reading*: the
values, and a `watch` that tells cheaply when they may have changed. That half is `walk`,
`training`, `natives`, `ambient` and `binaries`.

Invariants:
- The list is part of the key, so a wrong or stale list can cause only a miss.
- Whatever the call used is reached by the walk, vouched for by the user, or refused.
- No path, address or salted hash of megaaot's own making enters a reading.
"""
