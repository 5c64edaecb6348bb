"""The training runs that survey.py compares: plain ones, and ones through megaaot.torch.step."""

import dataclasses
import random
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from survey_architectures import ARCHITECTURES
from survey_verdicts import CALLED, Result, Values
from torch import Tensor, nn

# On the simulated GPU, every tensor is the CPU's.
DEVICE = "cpu" if "simulated_gpu" in sys.modules else "cuda"
# Whether each batch has padding.
PADDING = (False, True, True, False, True, False)
OPTIMIZER_STEPS = 8
# Both are powers of two, so SGD's products are exact, however a graph comes to hold them.
RATE, MOMENTUM = 0.125, 0.5

Batch = dict[str, Tensor]
# Given a weight after an update, and its value before, changes the weight.
Disturbance = Callable[[Tensor, Tensor], object]


@dataclasses.dataclass
class Training:
    model: nn.Module
    optimizers: list[torch.optim.Optimizer]
    function: Callable[[Batch], Tensor]
    batches: list[Batch]
    schedule: Callable[[int], None] = lambda number: None


def seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def on_device(batch: dict[str, Any]) -> Batch:
    return {name: torch.from_numpy(array).to(DEVICE) for name, array in batch.items()}


def architecture_training(name: str) -> Training:
    architecture = ARCHITECTURES[name]
    model = architecture.build().to(DEVICE)
    forward, keywords = model, architecture.keywords
    if "compile" in architecture.extras:
        forward = torch.compile(model, backend="inductor" if DEVICE == "cuda" else "aot_eager")
    has_autocast = "autocast" in architecture.extras
    trained = [one for one in model.parameters() if one.requires_grad]
    optimizer = torch.optim.SGD(trained, lr=RATE, momentum=MOMENTUM)

    def train(batch: Batch) -> Tensor:
        print(CALLED)
        with torch.autocast(DEVICE, torch.bfloat16, enabled=has_autocast):
            loss: Tensor = forward(**batch, **keywords).loss
        loss.backward()
        nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    source = np.random.default_rng(0)
    batches = [on_device(architecture.batch(model.config, source, one)) for one in PADDING]
    return Training(model, [optimizer], train, batches)


def optimizer_cases() -> dict[str, Any]:
    """Imported on demand, so that architectures can be tried without the optimizers' packages."""
    from optimizer_cases import CASES

    return dict(CASES)


def optimizer_training(name: str) -> Training:
    layers = [nn.Linear(32, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 48), nn.Tanh()]
    model = nn.Sequential(*layers, nn.Linear(48, 32)).to(DEVICE)
    optimizers, schedule = optimizer_cases()[name](model)

    def train(batch: Batch) -> Tensor:
        print(CALLED)
        loss = nn.functional.mse_loss(model(batch["x"]), batch["x"].flip(1))
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()
        return loss.detach()

    inputs = np.random.default_rng(0).standard_normal((OPTIMIZER_STEPS, 128, 32), dtype=np.float32)
    return Training(model, optimizers, train, [on_device({"x": x}) for x in inputs], schedule)


def make(name: str, seed: int) -> Training:
    """`seed` chooses the weights. The batches and the draws are the same for any seed."""
    torch.backends.cudnn.deterministic = True
    seed_all(seed)
    training = architecture_training(name) if name in ARCHITECTURES else optimizer_training(name)
    seed_all(0)
    return training


def as_values(tensors: dict[str, Tensor]) -> Values:
    """Copies on the host. NumPy has no bf16, so that becomes f32, which holds it exactly."""
    return {
        name: (one.float() if one.is_floating_point() else one).detach().cpu().numpy().copy()
        for name, one in tensors.items()
    }


def next_draws() -> Values:
    """Shows where each generator stands."""
    draws = [random.random(), np.random.random(), torch.rand(()).item()]
    draws += torch.rand(2, device=DEVICE).tolist()
    return {"the generators' next draws": (np.array(draws) * 2**24).astype(np.int64)}


def run(
    training: Training, step: Callable[[Batch], Tensor], disturb: Disturbance | None = None
) -> Result:
    start, losses = as_values(training.model.state_dict()), []
    for number, batch in enumerate(training.batches):
        training.schedule(number)
        before = [one.detach().clone() for one in training.model.parameters() if disturb]
        losses.append(step(batch))
        if disturb:
            for weight, old in zip(training.model.parameters(), before, strict=True):
                disturb(weight.detach(), old)
    final = as_values(training.model.state_dict() | {"the losses": torch.stack(losses)})
    return Result(start, final | next_draws())


def run_plainly(name: str, seed: int, rounding: int = 0, stretch: float = 0) -> Result:
    """`rounding` seeds a change of each weight's last bit after each update, as arithmetic in
    another order would make. `stretch` is a fault: each update of a matrix is longer by that share.
    The other weights are spared, so that a second optimizer for those can't give the fault away."""
    source = np.random.default_rng(rounding)

    def disturb(weight: Tensor, old: Tensor) -> None:
        if weight.dim() > 1:
            weight += stretch * (weight - old)
        if rounding:
            sides = torch.from_numpy(source.choice([-np.inf, np.inf], weight.shape))
            weight.copy_(weight.nextafter(sides.to(weight)))

    training = make(name, seed)
    return run(training, training.function, disturb if rounding or stretch else None)


def run_recorded(name: str, seed: int) -> Result:
    # Imported here, after the fork: it attaches to the driver.
    import megaaot.torch

    training, keys = make(name, seed), []
    state = {"model": training.model, "optimizers": training.optimizers}
    step = megaaot.torch.step(training.function, name="survey", state=state)

    def call(batch: Batch) -> Tensor:
        loss = step(batch)
        keys.append(step.key)
        return loss

    result = run(training, call)
    result.plain_calls = keys.count(None)
    result.compiled_graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    return result
