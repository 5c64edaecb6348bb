"""Changes that leave the dispatched operators alone, and so must leave the key alone."""

from changes.kind import EAGER, OWN, Kind

NOTHING = Kind("hash_seed", "def term(x): return x * len({'a', 'b', 'c'} & {'c', 'b', 'z'})")

KINDS = [
    NOTHING,
    Kind(
        "hash_seed_and_a_set_of_names",
        """
        features = {"bias", "norm", "soft", "tied", "wide"}
        def term(x): return x.tanh() if "soft" in features and "a" in {"a", "b", "c"} else x
        """,
    ),
    Kind(
        "lambda_that_did_not_run",
        "acts = [lambda x: x.sin(), lambda x: x.$v()]\ndef term(x): return acts[0](x)",
        a="cos",
        b="tan",
    ),
    Kind(
        "unread_item_of_a_dict_with_attributes",
        """
        class Settings(dict):
            __getattr__ = dict.__getitem__
        settings = Settings(weight=2.0, folder="$v")
        def term(x): return x * settings.weight
        """,
        ways=OWN,
    ),
    Kind(
        "addresses_of_parameters",
        "def term(x): return x * len(frozen) * scales[id(first)]",
        setup="""
        spacing = [nn.Linear(1, 1) for _ in range($v)]
        model, optimizer = with_optimizer(nn.Sequential(*(nn.Linear(4, 4) for _ in range(5))))
        subject.frozen, subject.first = set(model.parameters()), model[0].weight
        subject.scales = {id(one): 0.1 for one in model.parameters()}
        """,
        a="1",
        b="77",
        ways=OWN,
    ),
    Kind(
        "comment",
        """
        $v
        def term(x):
            $v
            return x * 2
        """,
        a="",
        b="# Doubles it.\n    # Nothing more.",
    ),
    Kind(
        "formatting",
        "def term(x):$v",
        a=" return torch.add(x, x, alpha=2)",
        b="\n\n\n    return torch.add(\n        x,\n        x,\n        alpha = 2,\n    )",
    ),
    Kind(
        "docstring",
        """
        def term(x):
            "$v"
            return x * 2
        """,
        a="Doubles it.",
        b="Returns twice its argument.",
    ),
    Kind("first_docstring", "def term(x):\n    $v\n    return x * 2", a="", b="'Doubles it.'"),
    Kind("annotation", "def term(x$v): return x * 2", a="", b=": torch.Tensor"),
    Kind(
        "function_that_is_never_named",
        """
        def evaluate(x): return x * $v
        def term(x): return x * 2
        """,
        change="subject.evaluate = None",
    ),
    Kind(
        "function_on_a_branch_not_taken",
        """
        def debug(x): return x * $v
        def term(x): return debug(x) if x.dim() == 5 else x * 2
        """,
    ),
    Kind(
        "method_that_does_not_run",
        """
        class Scale(torch.nn.Module):
            def forward(self, x): return x * 2
            def generate(self, x): return x * $v
        def term(x): return x
        """,
        setup="model.append(subject.Scale())",
    ),
    Kind(
        "unread_global",
        """
        EPOCHS, WEIGHT = $v, 2.0
        def term(x): return x * WEIGHT
        """,
        change="subject.EPOCHS = $v",
    ),
    Kind(
        "unread_flag",
        """
        import argparse
        flags = argparse.Namespace(weight=2.0, output="$v")
        def term(x): return x * flags.weight
        """,
        change="subject.flags.output = '$v'",
    ),
    Kind(
        "unread_dict_entry",
        """
        settings = {"weight": 2.0, "epochs": $v}
        def term(x): return x * settings["weight"]
        """,
        change="subject.settings.update(epochs=$v, resumed=True)",
    ),
    Kind(
        "unread_environment_variable",
        """
        import os
        def term(x): return x * float(os.environ.get("LOSS_WEIGHT", 2))
        """,
        setup="import os; os.environ['JOB_NUMBER'] = '$v'",
        change="os.environ['JOB_NUMBER'] = '$v'",
    ),
    Kind(
        "other_weights_and_data",
        setup="""
        torch.manual_seed($v)
        model[0].reset_parameters()
        batches = draw(*[(6, 4)] * 3, seed=$v)
        """,
        a="5",
        b="6",
        ways=OWN,
    ),
    Kind(
        "another_module_imported",
        setup="$v",
        a="",
        b="import fractions, torch.utils.data, torch.utils.flop_counter",
        change="$v",
        ways=OWN,
    ),
    Kind(
        "another_model_made_earlier",
        setup="""
        for _ in range($v):
            earlier = nn.Linear(4, 4).to(DEVICE)
            earlier.register_forward_hook(lambda *_: None)
            torch.compile(earlier, backend="eager")(batches[0]).sum().backward()
        model[0].register_forward_hook(lambda module, args, output: output * 2)
        """,
        a="0",
        b="1",
    ),
    Kind(
        "logging",
        """
        import logging
        log = logging.getLogger("subject")
        def term(x):
            log.info("a batch of %d", len(x))
            return x * 2
        """,
        setup="import logging; logging.basicConfig(level='$v', filename='$v.log')",
        a="WARNING",
        b="INFO",
        change="subject.log.setLevel('$v')",
        ways=EAGER,
    ),
]

# The plain optimizer's scalars differ, but a recording reads its rate from a tensor.
SCHEDULER = Kind(
    "scheduler",
    setup="""
    scheduler = $v
    def between_steps(loss):
        if scheduler:
            scheduler.step()
        return loss
    """,
    a="None",
    b="torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)",
    ways=OWN,
)
