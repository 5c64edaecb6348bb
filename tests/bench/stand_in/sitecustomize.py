"""Python runs this at its start. It gives the benchmarks' trainer a small model and no GPU."""

import sys

if any(word.endswith("/trainer.py") for word in sys.orig_argv):
    sys.path.append("/".join(sys.orig_argv[1].split("/")[:-1]))
    import gpt
    import gpt_step
    import no_gpu
    import torch

    no_gpu.install()
    gpt.SIZES["small"], gpt.VOCAB = (1, 1, 8, 4, 128), 16
    gpt_step.torch = no_gpu.Torch()
    torch.cuda.synchronize = lambda: None
    torch.set_num_threads(1)
