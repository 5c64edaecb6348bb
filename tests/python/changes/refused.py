"""Steps that read what no key can hold, since it is new at each call. Each must be refused."""

from changes.kind import EAGER, MARK, Kind


def _kind(name, before, value, names, **more):
    """`value` is drawn and leaves the result as it is, so verification alone would pass it."""
    code = f"{before}\ndef term(x):\n    is_rare = {value} < -1  {MARK}\n"
    return Kind(name, code + "    return x * 0 if is_rare else x", names=names, **more)


def _draw(name, before, value, names, **more):
    """A draw that is only compared is a coin, which a launch tosses again. This one goes to C."""
    return _kind(name, before, f"abs({value})", names, **more)


CLOCK = _kind("clock", "import time", "time.time()", r"time\.time")

KINDS = [
    CLOCK,
    _kind("clock_by_another_name", "from time import monotonic as now", "now()", "monotonic"),
    # Dynamo can't compile this one.
    _kind("date", "import datetime", "datetime.datetime.now().hour", r"datetime\.now", ways=EAGER),
    _kind("version_of_a_tensor", "kept = torch.ones(1)", "kept._version", "_version", ways=EAGER),
    _kind("subclasses", "class Base: pass", "len(Base.__subclasses__())", "subclasses", ways=EAGER),
    _kind("entropy", "import os", "os.urandom(1)[0]", "urandom"),
    _kind(
        "python_generator", "counts = (n for n in range(999))", "next(counts)", "counts|generator"
    ),
    _kind(
        "iterator_of_c",
        "import itertools\ncounts = itertools.count()",
        "next(counts)",
        "count",
        ways=EAGER,
    ),
    _draw("python_random", "import random", "random.random()", "random"),
    _draw(
        "own_python_random",
        "import random\ncoin = random.Random(1)",
        "coin.random()",
        "coin|Random",
    ),
    _draw(
        "python_random_behind_its_method",
        "import random\ntoss = random.Random(1).random",
        "toss()",
        "toss|[Rr]andom",
        ways=EAGER,
    ),
    _draw(
        "numpy_random", "import numpy.random", "numpy.random.rand()", "(?i)numpy|rand", ways=EAGER
    ),
    _draw(
        "numpy_generator_in_a_container",
        "import numpy\ncoins = {'drop': [numpy.random.default_rng(1)]}",
        "coins['drop'][0].random()",
        "coins|Generator",
    ),
    _draw(
        "numpy_state_on_a_class",
        "import numpy\nclass Noise: coin = numpy.random.RandomState(1)",
        "Noise.coin.rand()",
        "coin|RandomState",
        ways=EAGER,
    ),
    _draw("pytorch_host_generator", "", "torch.rand(()).item()", "(?i)generator|rand", ways=EAGER),
    _draw(
        "own_pytorch_host_generator",
        "coin = torch.Generator().manual_seed(1)",
        "torch.rand((), generator=coin).item()",
        "coin|[Gg]enerator",
        ways=EAGER,
    ),
]
