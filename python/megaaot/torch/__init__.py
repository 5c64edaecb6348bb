"""Records a PyTorch training step once, and from then on starts it with no compile.

    state = {"model": model, "optimizer": optimizer}
    step = megaaot.torch.step(train_step, name="gpt", state=state)
    for ids, targets in batches:
        loss = step(ids, targets)

`block` does the same for one module at a time, where hooks must run in between, as FSDP's do.
`pad` pads batches to a few lengths, since each shape needs a recording.

Import this before any GPU work: a kernel can be recorded only if its module was seen to load.
docs/guide/pytorch.md and docs/guide/blocks.md are the manual.
"""

from megaaot.torch._bench.bench import bench
from megaaot.torch._block.forward import block
from megaaot.torch._compat.patches import follow_registrations
from megaaot.torch._engine.watching import start_watching, stop_watching
from megaaot.torch._key.ambient import kernels
from megaaot.torch._padding import pad
from megaaot.torch._step.step import Step, step

__all__ = ["Step", "bench", "block", "pad", "step", "stop_watching"]

start_watching()
follow_registrations(kernels)
