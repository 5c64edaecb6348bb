"""What survey.py's runs give, and the rule by which one is equal to the plain runs."""

import dataclasses
import itertools
import re
import statistics
from typing import Any

import numpy as np

# The step function prints this, which shows in a log whether it was called.
CALLED = "the step function was called"
OPTIMIZER = "optimizer"  # the family of the cases that aren't architectures
WORKS, REFUSED, WRONG, FAILED = "works", "refused", "WRONG", "failed"

GAPS = 3
# Where the plain runs differ at all, any float may be a few units in the last place away.
LAST_PLACES = 4 * 2.0**-23
# A graph may work out an optimizer's factors in another precision. That may change this share of
# the whole update, as in the check that each recording makes.
UPDATE_SHARE = 1e-3

Array = np.ndarray[Any, Any]
Values = dict[str, Array]


@dataclasses.dataclass
class Result:
    start: Values  # the model's tensors
    final: Values  # those, the losses, and where the generators stand
    plain_calls: int = 0
    compiled_graphs: int = 0


class Stopped(Exception):
    """Why a run gave no result."""

    def __init__(self, message: str, is_refusal: bool = False) -> None:
        super().__init__(message)
        self.message, self.is_refusal = message, is_refusal


@dataclasses.dataclass
class Verdict:
    name: str
    family: str
    word: str = FAILED
    cause: str = ""  # of any word but WORKS
    line: str = ""  # that a refusal names
    recordings: int = 0
    plain_calls: int = 0
    is_exact: bool = False
    place: str = ""  # where an optimizer's update ran
    seconds: float = 0


def distance(one: Array, other: Array | float) -> float:
    """Infinite if either has a NaN, so that no bound admits it."""
    apart = np.where(one == other, 0, one.astype(np.float64) - other)
    return float(np.nan_to_num(np.linalg.norm(apart.ravel()), nan=np.inf, posinf=np.inf))


def has_overflowed(result: Result) -> bool:
    return not all(np.isfinite(value).all() for value in result.final.values())


def is_exact(result: Result, plain: Result) -> bool:
    return all(np.array_equal(result.final[name], value) for name, value in plain.final.items())


def bounds(plains: list[Result], update_share: float) -> dict[str, float]:
    """How far each tensor may be from the nearest plain run's."""
    first, pairs = plains[0], list(itertools.combinations(plains, 2))
    floats = [name for name, value in first.final.items() if value.dtype.kind == "f"]
    gaps = {name: max(distance(a.final[name], b.final[name]) for a, b in pairs) for name in floats}
    allowed = dict.fromkeys(first.final, 0.0)
    if not any(gaps.values()):
        return allowed
    norms = {name: distance(first.final[name], 0) for name in floats}
    usual = statistics.median(gaps[name] / norms[name] for name in floats if norms[name])
    for name in floats:
        # The losses have no value from before training, so the first one stands for it.
        moved = distance(first.final[name], first.start.get(name, first.final[name].flat[0]))
        gap = max(gaps[name], usual * norms[name])
        allowed[name] = max(GAPS * gap, LAST_PLACES * norms[name], update_share * moved)
    return allowed


def difference(result: Result, plains: list[Result], update_share: float = 0) -> str | None:
    """Says which tensor is farthest beyond its bound, if any is."""
    beyond = []
    for name, bound in bounds(plains, update_share).items():
        away = min(distance(result.final[name], plain.final[name]) for plain in plains)
        if away > bound:
            beyond.append((away - bound, f"{name}: {away:.3g} away, where {bound:.3g} is allowed"))
    return max(beyond)[1] if beyond else None


def named_line(message: str) -> str:
    """The first line of source that a refusal names, without the folder of the installed package
    or of the survey. Empty if it names none."""
    found = re.search(r"([^\s`'\"(]+\.py):(\d+)", message)
    return f"{without_folders(found[1])}:{found[2]}" if found else ""


def without_folders(text: str) -> str:
    return re.sub(r"/\S*/(?:site-packages|dist-packages|benchmarks/gpu)/", "", text)
