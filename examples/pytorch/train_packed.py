"""Trains a small GPT on documents of many lengths, packed so that one recording serves them all.

    python train_packed.py FILE

Each paragraph of the file is a document, and each byte a token. Every batch is one row of the same
number of tokens. Where its documents begin and end is only data: a tensor of positions, from which
the step makes a mask that keeps them apart. docs/guide/shapes.md compares this with padding.
"""

import argparse
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import megaaot.torch

# isort: split
import torch
import torch.nn.functional as F
from torch import Tensor, nn

BYTES = 256
IGNORED = -100  # a target that adds nothing to the loss


class Batch(NamedTuple):
    ids: Tensor
    targets: Tensor
    positions: Tensor  # of each token in its document


def as_batch(documents: list[bytes], tokens: int, device: str) -> Batch:
    """Each spare place is a document of one token with no target. Its attention then has one token
    to look at, itself, where a row of the mask with none could give NaNs."""
    places = [(text[at], text[at + 1], at) for text in documents for at in range(len(text) - 1)]
    places += [(0, IGNORED, 0)] * (tokens - len(places))
    return Batch(*(torch.tensor(column, device=device) for column in zip(*places, strict=True)))


def pack(documents: Iterable[bytes], tokens: int, device: str) -> Iterator[Batch]:
    """Fills each batch with documents, in order. One that is longer than a batch is cut up."""
    packed: list[bytes] = []
    room = tokens
    for document in documents:
        # A piece has one more byte than tokens, since the last byte is only a target.
        for start in range(0, len(document) - 1, tokens):
            piece = document[start : start + tokens + 1]
            if len(piece) - 1 > room:
                yield as_batch(packed, tokens, device)
                packed, room = [], tokens
            packed.append(piece)
            room -= len(piece) - 1
    if packed:
        yield as_batch(packed, tokens, device)


def document_mask(positions: Tensor) -> Tensor:
    """Lets each token see itself and the earlier tokens of its document."""
    index = torch.arange(len(positions), device=positions.device)
    distance = index[:, None] - index
    return (distance >= 0) & (distance <= positions[:, None])


class Layer(nn.Module):
    def __init__(self, heads: int, width: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.proj = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        q, k, v = self.qkv(x).view(1, len(x), 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, attn_mask=mask)
        x = x + self.proj(mixed.transpose(1, 2).reshape(x.shape))
        x = x + self.mlp(x)
        return x


class Model(nn.Module):
    def __init__(self, tokens: int, layers: int = 2, heads: int = 4, width: int = 128) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(BYTES, width), nn.Embedding(tokens, width)
        self.layers = nn.ModuleList(Layer(heads, width) for _ in range(layers))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, BYTES))

    def forward(self, batch: Batch) -> Tensor:
        x = self.tokens(batch.ids) + self.positions(batch.positions)
        mask = document_mask(batch.positions)
        for layer in self.layers:
            x = layer(x, mask)
        return F.cross_entropy(self.head(x), batch.targets, ignore_index=IGNORED)


def make_step(tokens: int, device: str) -> tuple[Callable[[Batch], Tensor], dict[str, object]]:
    """The plain step, and its state."""
    torch.manual_seed(0)
    model = Model(tokens).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    def train_step(batch: Batch) -> Tensor:
        optimizer.zero_grad()
        loss: Tensor = model(batch)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return train_step, {"model": model, "optimizer": optimizer}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Trains on a text file's paragraphs, packed.")
    parser.add_argument("text", type=Path)
    parser.add_argument("--tokens", type=int, default=1024, help="in each batch")
    parser.add_argument("--device", default="cuda")
    flags = parser.parse_args(arguments)
    function, state = make_step(flags.tokens, flags.device)
    step = megaaot.torch.step(function, name="packed", state=state)
    documents = flags.text.read_bytes().split(b"\n\n")
    for number, batch in enumerate(pack(documents, flags.tokens, flags.device), 1):
        loss = step(batch)
        count = ((batch.positions == 0) & (batch.targets != IGNORED)).sum()
        print(f"step {number}: {count} documents, loss {loss:.6f}, recording {step.key}")


if __name__ == "__main__":
    main()
