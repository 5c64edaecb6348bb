"""One kind of change: a trainer's files, as they are before it (variant a) and after it (b)."""

import textwrap
from dataclasses import dataclass, field
from pathlib import Path

_TRAINER = """\
import subject
import torch
from torch import nn

DEVICE = {device!r}


def with_optimizer(model):
    return model.to(DEVICE), torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def draw(*shapes, seed=1):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator).to(DEVICE) for shape in shapes]


def forward(x):
    return subject.term(model(x))


def between_steps(loss):
    return loss


torch.manual_seed(0)
model, optimizer = with_optimizer(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4)))
batches, options = draw(*[(6, 4)] * 3), {{}}
{setup}
{compiling}


def train(x):
    optimizer.zero_grad()
    loss = forward(x).square().mean()
    loss.backward()
    optimizer.step()
    return loss.detach()
"""

MARK = "# refused here"


@dataclass(frozen=True)
class Way:
    """Where the subject's files lie, and whether the forward pass is compiled."""

    is_installed: bool = False
    is_compiled: bool = False

    def __str__(self):
        return f"{'installed' if self.is_installed else 'own'}-" + (
            "compiled" if self.is_compiled else "eager"
        )


OWN = (Way(),)
EAGER = (Way(), Way(is_installed=True))
COMPILED = (Way(is_compiled=True), Way(is_installed=True, is_compiled=True))


@dataclass(frozen=True)
class Kind:
    """In every text, `$v` stands for `a` or for `b`."""

    name: str
    # The module `subject`, which has `torch` imported. The trainer applies its `term` to the
    # model's output.
    code: str = "def term(x): return x"
    # Runs in the trainer, and may replace what that has defined so far.
    setup: str = ""
    a: str = "2.0"
    b: str = "3.0"
    # Runs in the trainer between two steps, and turns a running variant a into b.
    change: str = ""
    # A regular expression for what a miss or a refusal has to name.
    names: str = ""
    # If the step may be refused instead of recorded, the same for what that refusal has to name.
    may_refuse: str = ""
    # Other files, beside the subject.
    files: dict[str, str] = field(default_factory=dict)
    # For a switch that chooses a kernel beneath the dispatcher: an expression that reads it.
    switch: str = "None"
    # The ways that it makes sense in.
    ways: tuple[Way, ...] = EAGER + COMPILED
    # Modules that take long to import, so that a process is forked with them.
    imports: tuple[str, ...] = ()
    needs_gpu: bool = False

    def __str__(self):
        return self.name

    def fill(self, text, variant):
        return textwrap.dedent(text).strip("\n").replace("$v", getattr(self, variant)) + "\n"

    def subject(self, variant):
        return "import torch\n" + self.fill(self.code, variant)

    def marked_line(self):
        return self.subject("a").partition(MARK)[0].count("\n") + 1

    def write(self, folder: Path, variant, way, device):
        home = folder / "site-packages" if way.is_installed else folder
        home.mkdir(parents=True, exist_ok=True)
        (home / "subject.py").write_text(self.subject(variant))
        for name, text in self.files.items():
            (home / name).write_text(self.fill(text, variant))
        compiling = 'forward = torch.compile(forward, backend="eager")' if way.is_compiled else ""
        setup = self.fill(self.setup, variant)
        trainer = _TRAINER.format(device=device, setup=setup, compiling=compiling)
        (folder / "trainer.py").write_text(trainer)
