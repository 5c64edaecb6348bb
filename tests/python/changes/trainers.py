"""Ordinary trainers that a recording could get wrong with no error.

A job of variant a fills the cache, and one of variant b follows it.
"""

from changes.kind import OWN, Kind, Way

_INSTALLED = (Way(is_installed=True),)
_AS_A_LAYER = "model, optimizer = with_optimizer(nn.Sequential(subject.Layer(), model))\n"

SAME = [
    Kind(
        "functions_of_numpy",
        """
        import numpy as np
        def term(x): return x / float(np.prod(x.shape) * np.linspace(0, $v, 3).clip(1).mean())
        """,
        ways=OWN,
    ),
    Kind(
        "combination_of_flags",
        """
        import enum
        class Part(enum.Flag): BIAS, NORM = 1, 2
        def term(x): return x * ($v if Part.BIAS & (Part.BIAS | Part.NORM) else 1)
        """,
        ways=OWN,
    ),
    Kind(
        "pruned_layer",
        setup="from torch.nn.utils import prune\nprune.l1_unstructured(model[0], 'weight', $v/10)",
        # Pruning leaves a tensor with a history, whose autograd nodes belong to the default stream.
        may_refuse="legacy stream",
        ways=OWN,
    ),
    Kind(
        "cache_that_is_filled_under_autocast",
        """
        import functools
        @functools.cache
        def table(device):
            column = torch.arange(4.0, device=device)[:, None] * 1.2345
            return column @ column.t()
        def term(x):
            with torch.autocast(x.device.type, torch.bfloat16):
                made = table(x.device)
            return (x @ made.float()).sin() * $v
        """,
        ways=OWN,
    ),
    Kind(
        "lambda_before_a_graph_break",
        """
        def term(x):
            x.register_hook(lambda gradient: gradient * $v)
            return x
        """,
        ways=(Way(is_compiled=True),),
    ),
    Kind(
        "helper_of_a_loss_chosen_by_name",
        """
        import penalties
        choice = "smooth"
        def term(x): return getattr(penalties, choice + "_penalty")(x)
        """,
        files={
            "penalties.py": "from scales import scale\ndef smooth_penalty(x): return x * scale()",
            "scales.py": "def scale(): return $v",
        },
        ways=OWN,
    ),
    Kind(
        "operator_in_another_file",
        """
        import kernels
        def term(x): return x - torch.ops.team.target(x.detach())
        """,
        files={
            "kernels.py": """
            import torch
            @torch.library.custom_op("team::target", mutates_args=())
            def target(x: torch.Tensor) -> torch.Tensor: return x.sign() / $v
            """
        },
        ways=OWN,
    ),
    Kind(
        "sweep_through_the_environment",
        """
        import os
        def term(x): return x / float(os.environ["TEMPERATURE"])
        """,
        setup="import os; os.environ['TEMPERATURE'] = '$v'",
        ways=OWN,
    ),
    Kind(
        "mean_of_the_first_batch",
        """
    class Layer(torch.nn.Module):
        mean = None
        def forward(self, x):
            if self.mean is None:
                self.mean = x.mean(0)
            return x - self.mean
    def term(x): return x
    """,
        setup=_AS_A_LAYER + "batches = draw(*[(6, 4)] * 6, seed=$v)",
        a="1",
        b="2",
        may_refuse="mean",
        ways=OWN,
    ),
    Kind(
        "cached_copy_of_frozen_weights",
        """
        class Layer(torch.nn.Module):
            def __init__(self):
                super().__init__()
                values = torch.randn(4, 4, generator=torch.Generator().manual_seed(SEED))
                self.frozen, self.packed = torch.nn.Parameter(values, requires_grad=False), None
            def forward(self, x):
                if self.packed is None:
                    self.packed = self.frozen.t().contiguous()
                return x @ self.packed
        def term(x): return x
        """,
        setup="subject.SEED = $v\n" + _AS_A_LAYER,
        a="1",
        b="2",
        ways=OWN,
    ),
    Kind(
        "installed_package_edited_with_no_new_version",
        """
        __version__ = "1.0"
        def term(x): return x.$v()
        """,
        a="tanh",
        b="cos",
        ways=_INSTALLED,
    ),
    Kind(
        "flag_of_an_installed_package",
        """
        GAIN = 1.0
        def term(x): return x * GAIN
        """,
        setup="subject.GAIN = $v",
        ways=_INSTALLED,
    ),
    Kind(
        "settings_from_an_ini_file",
        """
        import configparser
        settings = configparser.ConfigParser()
        settings.read("job.ini")
        def term(x): return x * settings.getfloat("head", "gain")
        """,
        files={"job.ini": "[head]\ngain = $v"},
        ways=OWN,
    ),
    Kind(
        "temperature_in_a_context_variable",
        """
        import contextvars
        temperature = contextvars.ContextVar("temperature")
        def term(x): return x / temperature.get()
        """,
        setup="subject.temperature.set($v)",
        ways=OWN,
    ),
    Kind(
        "table_that_grows_with_the_longest_batch",
        """
        class Layer(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.longest, self.table = 0, None
            def forward(self, x):
                if len(x) > self.longest:
                    self.longest = len(x)
                    places = torch.arange(len(x), device=x.device)
                    self.table = (places[:, None] * 3 / len(x)).cos()
                return x * self.table[: len(x)]
        def term(x): return x
        """,
        setup=_AS_A_LAYER + "batches = draw(*[(rows, 4) for rows in (4, 4, 4, 9, 9, 4, 4)])",
        ways=OWN,
    ),
    Kind(
        "buffer_that_is_assigned_anew",
        """
        class Layer(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.register_buffer("average", torch.zeros(4))
            def forward(self, x):
                self.average = self.average.lerp(x.mean(0), 0.25)
                return x - self.average
        def term(x): return x
        """,
        setup=_AS_A_LAYER + "batches = draw(*[(6, 4)] * 6)",
        ways=OWN,
    ),
    Kind(
        "statistic_that_the_loop_reads",
        """
        class Layer(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.load = None
            def forward(self, x):
                self.load = x.detach().abs().mean()
                return x
        def term(x): return x
        """,
        setup=_AS_A_LAYER + "def between_steps(loss): return loss + model[0].load",
        ways=OWN,
    ),
    Kind(
        "rare_coin_from_numpy",
        """
        import numpy
        coin = numpy.random.default_rng(0)
        def term(x): return x * (coin.random() > 1e-6)
        """,
        ways=OWN,
    ),
    Kind(
        "lock_that_a_compiler_makes_through_a_patch",
        """
        import multiprocessing.synchronize, os, secrets
        def name(): return f"/patched-{os.getpid()}-{secrets.token_hex(4)}"
        multiprocessing.synchronize.SemLock._make_name = staticmethod(name)
        make_lock = torch.compiler.disable(multiprocessing.Lock)
        def term(x): return (make_lock(), x * $v)[1]
        """,
        ways=OWN,
    ),
]
