"""Models for the recording tests. `trainers.py MODEL MODE FILE` trains one and saves the outcome.

MODE is `plain` (twice over, which gives the run-to-run gap), `miss` or `hit`.
"""

import os
import sys

import megaaot.torch

# isort: split
import gpt
import torch
import torch.nn.functional as F
from torch import nn

STEPS = 50


def language_model(size, compiled):
    layers, heads, width, batch, seq = gpt.SIZES[size]
    model = gpt.GPT(layers, heads, width, seq)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True, capturable=True)
    forward = torch.compile(model) if compiled else model

    def train_step(ids, targets):
        optimizer.zero_grad(set_to_none=True)
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            loss = forward(ids, targets)
        loss.backward()
        optimizer.step()
        return loss.detach()

    batches = [torch.randint(gpt.VOCAB, (2, batch, seq)).unbind() for _ in range(STEPS)]
    return train_step, model, optimizer, batches


def convolutional():
    """BatchNorm, a frozen layer, clipping, SGD, nested values, and a short batch now and then."""
    layers = [nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)]
    layers += [nn.Conv2d(32, 64, 3, bias=False), nn.BatchNorm2d(64), nn.ReLU()]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))
    model = model.to(memory_format=torch.channels_last)
    model[0].requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=1e-4)
    weights = torch.linspace(0.5, 1.5, 10)

    def train_step(batch):
        logits = model(batch["images"])
        loss = F.cross_entropy(logits, batch["labels"], weights)
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.2)
        optimizer.step()
        optimizer.zero_grad()
        return {"loss": loss.detach(), "more": (norm, logits.detach())}

    sizes = [24 if i % 3 == 2 else 64 for i in range(STEPS)]
    batches = [
        ({"images": torch.randn(n, 3, 32, 32), "labels": torch.randint(10, (n,))},) for n in sizes
    ]
    return train_step, model, optimizer, batches


class Transformer(nn.Module):
    """Dropout, tied weights, and a table that it makes at its first call."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(1000, 128), nn.Linear(128, 1000, bias=False)
        layer = nn.TransformerEncoderLayer(128, 4, 256, dropout=0.2, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, 2)
        self.head.weight = self.embed.weight
        self.table = None

    def forward(self, ids):
        if self.table is None:
            self.table = torch.arange(64 * 128, device=ids.device).view(64, 128).sin()
        return self.head(self.layers(self.embed(ids) + self.table))


def transformer():
    model = Transformer()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    def train_step(ids, targets):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = F.cross_entropy(model(ids).flatten(0, 1), targets.flatten())
        loss.backward()
        optimizer.step()
        return loss.detach()

    text = [torch.randint(1000, (16, 65)) for _ in range(STEPS)]
    return train_step, model, optimizer, [(rows[:, :-1], rows[:, 1:]) for rows in text]


MODELS = {
    "gpt-eager": lambda: language_model("124m", False),
    "gpt-compiled": lambda: language_model("124m", True),
    "convolutional": convolutional,
    "transformer": transformer,
}


def train(name, mode):
    torch.manual_seed(0)
    with torch.device("cuda"):
        function, model, optimizer, batches = MODELS[name]()
    step, calls = function, []
    if mode != "plain":
        step = megaaot.torch.step(
            function, name=name, state={"model": model, "optimizer": optimizer}
        )
    if mode == "hit":
        sys.setprofile(lambda frame, *_: frame.f_code is function.__code__ and calls.append(1))
    # Not the seed that it was recorded with.
    torch.manual_seed(1234)
    results = [step(*batch) for batch in batches]
    sys.setprofile(None)
    losses = torch.stack([one["loss"] if isinstance(one, dict) else one for one in results])
    state = [t for held in optimizer.state.values() for t in held.values()]
    groups = {"losses": [losses], "model": model.state_dict().values(), "optimizer": state}
    if mode != "plain":
        # A plain optimizer has its state in the order of the parameters too.
        groups["optimizer"] = [
            t for p in model.parameters() for t in optimizer.state.get(p, {}).values()
        ]
    outcome = {k: torch.cat([t.flatten().float().cpu() for t in v]) for k, v in groups.items()}
    return outcome | {"calls": len(calls), "offset": torch.cuda.default_generators[0].get_offset()}


if __name__ == "__main__":
    name, mode, file = sys.argv[1:]
    torch.save([train(name, mode) for _ in range(2 if mode == "plain" else 1)], file)
    assert mode != "hit" or not os.listdir(os.environ["TORCHINDUCTOR_CACHE_DIR"])
