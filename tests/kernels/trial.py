"""Launches of library kernels with the results that they must give, for a GPU or for the CPU."""

import json
from dataclasses import dataclass

import numpy as np

STORED = {"f32": np.float32, "bf16": np.uint16, "i32": np.int32, "u64": np.uint64}

# What rounding a result may cost, as a fraction of it.
ROUNDING = {"f32": 2.0**-22, "bf16": 2.0**-8, "i32": 0, "u64": 0}

# Every tensor is followed by this many elements of ones, which are NaN to a kernel that reads them.
GUARD = 256


def encode(values, type):
    if type != "bf16":
        return np.asarray(values).astype(STORED[type])
    bits = np.asarray(values, np.float32).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def decode(stored, type):
    if type == "bf16":
        stored = (stored.astype(np.uint32) << 16).view(np.float32)
    return stored.astype(np.float64) if stored.dtype == np.float32 else stored


def rounded(values, type):
    return decode(encode(values, type), type)


@dataclass
class Tensor:
    name: str
    type: str
    value: np.ndarray
    # Unless a case says otherwise, it must stay as it is. None: it may hold anything.
    expected: np.ndarray | None
    slack: np.ndarray | float = 0
    last_launch: str = ""

    def expect(self, values, noise=1e-5, floor=0.0):
        """Beyond its rounding, an element may be off by `noise` of the typical one, and `floor`."""
        self.expected = np.reshape(values, self.value.shape)
        finite = self.expected[np.isfinite(self.expected)]
        self.slack = noise * np.linalg.norm(finite) / np.sqrt(max(finite.size, 1)) + floor

    def stored(self):
        guard = np.full(GUARD, -1).astype(f"i{STORED[self.type]().itemsize}")
        return np.append(encode(self.value.ravel(), self.type), guard.view(STORED[self.type]))

    def complaint(self, stored):
        if stored[-GUARD:].tobytes() != self.stored()[-GUARD:].tobytes():
            return "was written past its end"
        if self.expected is None:
            return None
        got, want = decode(stored[:-GUARD], self.type).reshape(self.value.shape), self.expected
        with np.errstate(invalid="ignore"):
            close = np.abs(got - want) - ROUNDING[self.type] * np.abs(want) <= self.slack
        wrong = np.argwhere(~(close | (got == want) | (np.isnan(got) & np.isnan(want))))
        if not len(wrong):
            return None
        some = [tuple(map(int, place)) for place in wrong[:: max(1, len(wrong) // 3)]]
        examples = "; ".join(f"{at} is {got[at]:.6g}, not {want[at]:.6g}" for at in some)
        return f"has {len(wrong)} of {got.size} wrong: {examples}"


@dataclass
class Launch:
    source: str
    entry: str
    # Each a Tensor, None for null, or a type and a value, such as "i32 7".
    arguments: tuple
    grid: tuple
    block: int


class Trial:
    def __init__(self, case):
        self.name, self.tensors, self.launches = case.__name__, [], []
        self.generator = np.random.default_rng(7)
        case(self)

    def given(self, type, values):
        value = rounded(np.atleast_1d(values), type)
        self.tensors.append(Tensor(f"t{len(self.tensors)}", type, value, value))
        return self.tensors[-1]

    def random(self, type, *shape, deviation=1, mean=0):
        return self.given(type, self.generator.normal(mean, deviation, shape))

    def blank(self, type, *shape):
        return self.given(type, np.full(shape, np.nan))

    def scratch(self, *shape):
        tensor = self.blank("f32", *shape)
        tensor.expected = None
        return tensor

    def launch(self, source, entry, *arguments, grid, block=256):
        grid = grid if isinstance(grid, tuple) else (grid, 1)
        self.launches.append(Launch(f"{source}.cu", entry, arguments, grid, block))
        words = [str(a) for a in arguments if isinstance(a, str)]
        for place, tensor in enumerate(arguments):
            if isinstance(tensor, Tensor):
                tensor.last_launch = f"argument {place} of {entry}({', '.join(words)}) on {grid}"

    def write_manifest(self, directory):
        def written(argument):
            return f"inout {argument.name}" if isinstance(argument, Tensor) else argument or "null"

        kernels, steps = {}, []
        for i, launch in enumerate(self.launches):
            kernels[f"k{i}"] = {"source": f"megaaot/{launch.source}", "entry": launch.entry}
            call = f"k{i}({', '.join(map(written, launch.arguments))})"
            steps.append({"launch": call, "grid": launch.grid, "block": launch.block})
        state = {t.name: f"{t.type}[{t.value.size + GUARD}]" for t in self.tensors}
        manifest = {"name": self.name, "kernels": kernels, "buffers": {"state": state}}
        path = directory / f"{self.name}.json"
        path.write_text(json.dumps(manifest | {"graphs": {"step": steps}}))
        return path

    def check(self, read):
        """`read` gives what a tensor held afterwards, as it is stored."""
        found = [(tensor, tensor.complaint(read(tensor))) for tensor in self.tensors]
        complaints = [f"{t.last_launch}: {t.value.shape} {text}" for t, text in found if text]
        assert not complaints, "\n".join(complaints)
