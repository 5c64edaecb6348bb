"""What the integrations with Hugging Face's Trainer and with Lightning have in common.

The framework's own loop goes on running, with its counters, callbacks and checkpoints. Only its
work on the GPU is taken from recordings, as four steps: a micro-batch's forward and backward
passes, clipping, the update, and evaluation.

`recordings` makes those steps, and `batches` gives one its padded `text`. `sameness` shows by a
`trial` that the padding changes nothing. `foresight` finds the batches that a job will meet, by
reading its data `apart`. A hook that is called ahead of time is left `untouched`. `ranks` has DDP
average the gradients. `trainer` and `lightning` fit all that to each framework.

Invariants:
- It uses only the public API of `megaaot.torch`, and is traced as a user's code is.
- Importing it imports neither framework.
"""
