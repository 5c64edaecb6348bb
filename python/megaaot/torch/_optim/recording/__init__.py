"""Records optimizers' steps, and checks them. A hit imports none of this.

`recorder` leads, and `stepping` runs them in each call. `updates` and `check` are for the stock
ones, and `pauses` for the paused. A held one is `followed`: its numbers become `settings` and its
CPU tensors `scalars`, `operators` read those from the GPU, and `check_held` checks the outcome.
"""
