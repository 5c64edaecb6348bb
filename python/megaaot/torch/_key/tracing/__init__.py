"""Makes a read list, by tracing a call instruction by instruction. Only a recording imports this.

`observe` runs the trace. `tracer` and `stack` give it the code that runs, and `compiled` the code
that a compiler reads instead. `instructions` and `calls` say what each instruction reads and
writes, which goes into the `access_log` and the `journal`. `conclude` turns those into the list.

Invariants:
- An instruction that isn't understood is taken to use all of its operands.
- No object that the call made is kept alive, since that would keep its activations too.
"""
