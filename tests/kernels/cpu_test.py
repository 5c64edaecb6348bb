"""The library's own source, run on the CPU, gives the reference's results.

This checks indexing, barriers and arithmetic. Only tests/gpu checks the PTX and the machine code.
"""

import subprocess

import numpy as np
import pytest
from cases import CASES, attention_of_64, grouped_and_masked_attention_of_64
from on_cpu import compile_in
from trial import STORED, Tensor, Trial


def program(trial):
    def written(argument):
        if isinstance(argument, Tensor):
            return argument.name
        return argument.split()[1] if argument else "nullptr"

    lines = [f'#include "{source}"' for source in sorted({one.source for one in trial.launches})]
    lines.append("int main() {")
    lines += [f'cpu::Tensor {t.name}("{t.name}", {t.stored().nbytes});' for t in trial.tensors]
    for one in trial.launches:
        call = f"auto kernel = &{one.entry}; kernel({', '.join(map(written, one.arguments))})"
        lines.append(
            f"cpu::launch({{{one.grid[0]}, {one.grid[1]}}}, {one.block}, [&] {{ {call}; }});"
        )
    return "\n".join([*lines, "}"])


def run(trial, directory, *options):
    executable = compile_in(directory, program(trial), *options)
    for tensor in trial.tensors:
        tensor.stored().tofile(directory / tensor.name)
    return subprocess.run(executable, cwd=directory, stderr=subprocess.PIPE, text=True)


def check(trial, directory, *options):
    result = run(trial, directory, *options)
    assert result.returncode == 0, result.stderr
    trial.check(lambda tensor: np.fromfile(directory / tensor.name, STORED[tensor.type]))


@pytest.mark.parametrize("case", CASES)
def test_a_kernel_agrees_with_its_reference(case, tmp_path):
    check(Trial(case), tmp_path)


@pytest.mark.parametrize("case", [attention_of_64, grouped_and_masked_attention_of_64])
def test_attention_as_it_is_for_sm_90a(case, tmp_path):
    check(Trial(case), tmp_path, "-D__CUDA_ARCH_FEAT_SM90_ALL")


def test_a_grid_that_misses_columns_traps(tmp_path):
    def too_narrow(trial):
        dy, partials = trial.random("bf16", 1, 264), trial.scratch(1, 264)
        trial.launch("bias", "bias_backward<264>", dy, partials, "i32 1", grid=1)

    assert "trap" in run(Trial(too_narrow), tmp_path).stderr
