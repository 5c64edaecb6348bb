"""Trains a small compiled Llama from transformers, saves a checkpoint and trains on.

usage: llama_trainer.py DEVICE BACKEND FOLDER [rotary]. It prints its losses and keys as JSON. The
weights come from FOLDER, and `rotary` replaces the library's rotary function.
"""

import json
import sys
from pathlib import Path

import megaaot.torch

# isort: split
import torch
import transformers
from transformers.models.llama import modeling_llama


def unrotated(q, k, cos, sin, unsqueeze_dim=1):
    return q, k


def main(device, backend, folder, *changes):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=128,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.2,
        use_cache=False,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(Path(folder, "start"))
    model = transformers.LlamaForCausalLM.from_pretrained(Path(folder, "start")).to(device).train()
    # As if it had been made here, so that saving sets these.
    model.config.architectures = model.config.dtype = None
    if "rotary" in changes:
        modeling_llama.apply_rotary_pos_emb = unrotated
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    forward = torch.compile(model, backend=backend)

    def train_step(ids):
        optimizer.zero_grad()
        loss = forward(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        return loss.detach()

    state = {"model": model, "optimizer": optimizer}
    step = megaaot.torch.step(train_step, name="llama", state=state)
    data, losses, keys = torch.Generator().manual_seed(1), [], set()
    for index in range(6):
        losses.append(step(torch.randint(128, (2, 32), generator=data).to(device)).item())
        keys.add(step.key)
        if index == 2:
            model.save_pretrained(Path(folder, "checkpoint"))
            assert model.config.architectures and model.config.dtype
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    print(json.dumps({"losses": losses, "keys": list(keys), "graphs": graphs}))


if __name__ == "__main__":
    main(*sys.argv[1:])
