"""Records a PyTorch training step once, and from then on starts it with no compile.

    state = {"model": model, "optimizer": optimizer}
    step = megaaot.torch.step(train_step, name="gpt", state=state)
    for ids, targets in batches:
        loss = step(ids, targets)

Import this before any GPU work: a kernel can be recorded only if its module was seen to load.
docs/pytorch.md is the manual.
"""

from megaaot.torch._settings import start_watching, stop_watching
from megaaot.torch._step import Step, step

__all__ = ["Step", "step", "stop_watching"]

start_watching()
