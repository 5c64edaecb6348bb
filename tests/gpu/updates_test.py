"""Optimizers on a GPU: the cases of tests/python, and what only CUDA can show."""

import importlib
import sys
from pathlib import Path

import pytest
import torch

sys.path.insert(0, str(Path("tests/python").absolute()))
pytest.register_assert_rewrite("update_cases")
from update_cases import *  # noqa: E402, F403

USES = {
    "mul": lambda x, y, z, s: s * x,
    "add": lambda x, y, z, s: x.add_(s),
    "rsub": lambda x, y, z, s: s - x,
    "alpha": lambda x, y, z, s: x.sub_(y, alpha=s),
    "mixed": lambda x, y, z, s: x.add(y.bfloat16().t(), alpha=-s),
    "div": lambda x, y, z, s: x / s,
    "rdiv": lambda x, y, z, s: s / z,
    "lerp": lambda x, y, z, s: x.lerp_(y, 1 - s),
    "addcmul": lambda x, y, z, s: x.addcmul_(y, z, value=s),
    "addcdiv": lambda x, y, z, s: x.addcdiv_(y, z, value=-s),
    "clamp": lambda x, y, z, s: x.clamp_(-s, s),
    "each_mul": lambda x, y, z, s: torch._foreach_mul_([x, y], s)[0],
    "each_alpha": lambda x, y, z, s: torch._foreach_add([x], [y], alpha=s)[0],
    "each_div": lambda x, y, z, s: torch._foreach_div([x], s)[0],
    "each_div_by_its_own": lambda x, y, z, s: torch._foreach_div([x], [s])[0],
    "each_lerp": lambda x, y, z, s: torch._foreach_lerp([x], [y], s)[0],
    "each_addcdiv": lambda x, y, z, s: torch._foreach_addcdiv([x], [y], [z], [s])[0],
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", USES)
def test_an_operator_rounds_a_setting_as_it_does_a_number(adapter, name, dtype):
    operators, settings = (
        importlib.import_module(f"megaaot.torch._optim.recording.{module}")
        for module in ("operators", "settings")
    )
    torch.manual_seed(0)
    tensors = (torch.rand(3, 256, 256, device="cuda") + 0.1).to(dtype)
    for value in (0.9371, 0.0123457, 0.3333):
        tape = settings.Tape(tensors.device, None, operators.dispatch)
        results = [USES[name](*tensors.clone(), one) for one in (value, tape.constant(value))]
        torch.testing.assert_close(*results, rtol=0, atol=0)
        assert tape.slots and not tape.baked
