"""Changes to a Triton kernel of the user's own. Nothing of it is dispatched, and it never runs as
Python, so these are judged by their losses, on a GPU."""

from changes.kind import OWN, Kind

_SUBJECT = """
import triton
import triton.language as tl
from helpers import squash

SHIFT = tl.constexpr({shift})

@triton.autotune([triton.Config({{"GAIN": {gain}, "BLOCK": n}}) for n in (32, 64)], key=["count"])
@triton.heuristics({{"POWER": lambda arguments: {power}}})
@triton.jit
def target(x, y, count, third: {kind}, GAIN: tl.constexpr,
           POWER: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    value = squash(tl.load(x + at, at < count)) * GAIN * POWER + SHIFT
    # This is 0 in single precision, and about 1 in double.
    lost = ((third + 1e-9) - third) * 1e9
    tl.store(y + at, value * {factor} + lost, at < count)

def term(x):
    y = torch.empty_like(x)
    target[(1,)](x.detach(), y, x.numel(), 1 / 3)
    return x - y
"""
_HELPERS = """
import triton
@triton.jit
def squash(x): return x / {divisor}
"""
_USUAL = {"shift": 0.5, "gain": 0.5, "power": 0.5, "kind": "tl.float32", "factor": 0.5}


def _kind(name, part, names, **options):
    parts = _USUAL | {"divisor": 2.0, part: "$v"}
    files = {"helpers.py": _HELPERS.format(**parts)}
    return Kind(name, _SUBJECT.format(**parts), files=files, names=names, ways=OWN, **options)


KINDS = [
    _kind("body", "factor", r"subject\.target"),
    _kind("helper_in_another_file", "divisor", r"helpers\.squash"),
    _kind("constant", "shift", r"subject\.SHIFT"),
    _kind("argument_of_a_config", "gain", r"subject\.target"),
    _kind("heuristic", "power", r"subject\.target"),
    _kind("annotation", "kind", r"subject\.target", a="tl.float32", b="tl.float64"),
    _kind(
        "under_inductor", "divisor", r"helpers\.squash", setup="forward = torch.compile(forward)"
    ),
]
