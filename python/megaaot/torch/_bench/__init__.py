"""Times a training step, for `megaaot compare`. The library writes the receipt.

Only the timed steps count: the warm-up leaves the state as it was, and what was requested is
observed rather than assumed.
"""
