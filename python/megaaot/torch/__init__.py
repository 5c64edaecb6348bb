"""Records a PyTorch training step once, and from then on starts it with no compile.

    step = megaaot.torch.step(train_step)
    for ids, targets in batches:
        loss = step(ids, targets)

`block` does the same for one module at a time, where hooks must run in between, as FSDP's do.
`pad` pads batches to a few lengths, since each shape needs a recording.
`compile` is torch.compile, of which nothing is done on a hit.

Import this before any GPU work: a kernel can be recorded only if its module was seen to load.
docs/guide/pytorch.md and docs/guide/blocks.md are the manual.
"""

from megaaot.torch._bench.bench import bench
from megaaot.torch._block.forward import block
from megaaot.torch._compat.patches import check_sharing, follow_registrations
from megaaot.torch._compiled import compile
from megaaot.torch._engine.watching import start_watching, stop_watching
from megaaot.torch._key.ambient import kernels
from megaaot.torch._memory import memory_allocated
from megaaot.torch._padding import pad
from megaaot.torch._settings import is_disabled, played_rank_folder
from megaaot.torch._step.step import Step, step
from megaaot.torch._tensors import refuse_sharing

__all__ = [
    "Step",
    "bench",
    "block",
    "compile",
    "is_disabled",
    "memory_allocated",
    "pad",
    "step",
    "stop_watching",
]

start_watching()
follow_registrations(kernels)
if not is_disabled():
    check_sharing(refuse_sharing)
if _folder := played_rank_folder():
    from megaaot.torch._distributed.alone import play as _play

    _play(_folder)
