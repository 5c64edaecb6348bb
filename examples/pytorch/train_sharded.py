"""Trains a Llama from transformers on the bytes of a text, under FSDP2 and tensor parallelism.

    megaaot record --ranks 8 -- python train_sharded.py book.txt --tensor 2 --steps 2   # on one GPU
    MEGAAOT_ON_MISS=error torchrun --nproc-per-node 8 train_sharded.py book.txt --tensor 2

All that it has of megaaot is the import and the decorator.
"""

import argparse
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import megaaot.torch
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)
from transformers import LlamaConfig, LlamaForCausalLM

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def split_tensors(model: Any, mesh: DeviceMesh) -> None:
    """Splits the matrices over the mesh, and between them the sequence. The logits stay split."""
    by_sequence: dict[str, Any] = {"output_layouts": Shard(1), "use_local_output": False}
    plan: dict[str, Any] = {
        "model.embed_tokens": RowwiseParallel(input_layouts=Replicate(), **by_sequence),
        "model.norm": SequenceParallel(),
        "lm_head": ColwiseParallel(input_layouts=Shard(1), use_local_output=False),
    }
    parallelize_module(model, mesh, plan)
    for layer in model.model.layers:
        plan = {
            "*_layernorm": SequenceParallel(),
            "self_attn": PrepareModuleInput(
                input_kwarg_layouts={"hidden_states": Shard(1)},
                desired_input_kwarg_layouts={"hidden_states": Replicate()},
            ),
            "self_attn.[qkv]_proj": ColwiseParallel(),
            "self_attn.o_proj": RowwiseParallel(**by_sequence),
            "mlp": PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate()),
            "mlp.gate_proj": ColwiseParallel(),
            "mlp.up_proj": ColwiseParallel(),
            "mlp.down_proj": RowwiseParallel(**by_sequence),
        }
        parallelize_module(layer, mesh, plan)


def shard(model: Any, mesh: DeviceMesh, **options: Any) -> None:
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh, **options)
    fully_shard(model, mesh=mesh, **options)


def make_step(model: Any, optimizer: torch.optim.Optimizer) -> Callable[..., torch.Tensor]:
    @megaaot.torch.step
    def train(ids: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        with loss_parallel():
            logits = model(ids, use_cache=False).logits.flatten(0, 1).float()
            loss: Any = torch.nn.functional.cross_entropy(logits, targets.flatten())
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        mean: torch.Tensor = getattr(loss, "full_tensor", loss.clone)().detach()
        dist.all_reduce(mean)
        return mean / dist.get_world_size()

    return train


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("text", type=Path)
    parser.add_argument("--checkpoint", type=Path, help="resumed from, and saved at the end")
    sizes = {"tensor": 1, "layers": 4, "width": 256, "length": 128, "batch": 4, "steps": 100}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()

    if DEVICE == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
    shape = dist.get_world_size() // options.tensor, options.tensor
    mesh = init_device_mesh(DEVICE, shape, mesh_dim_names=("data", "tensor"))
    torch.manual_seed(0)
    config: Any = {"vocab_size": 256, "num_attention_heads": 8, "attention_dropout": 0.1}
    config |= {"hidden_size": options.width, "intermediate_size": 3 * options.width}
    config = LlamaConfig(num_hidden_layers=options.layers, **config)
    with torch.device(DEVICE):
        model: Any = LlamaForCausalLM(config)  # type: ignore[no-untyped-call]
    if options.tensor > 1:
        split_tensors(model, mesh["tensor"])
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    shard(model, mesh["data"], mp_policy=policy)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    train = make_step(model, optimizer)

    def checkpoint() -> dict[str, Any]:
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    if options.checkpoint and options.checkpoint.exists():
        load(saved := checkpoint(), checkpoint_id=options.checkpoint)
        set_state_dict(
            model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
        )

    data = torch.tensor(list(options.text.read_bytes()))
    # The ranks that split a tensor take one batch.
    picker = torch.Generator().manual_seed(mesh["data"].get_local_rank())
    for number in range(options.steps):
        starts = torch.randint(len(data) - options.length, (options.batch, 1), generator=picker)
        rows = data[starts + torch.arange(options.length + 1)].to(DEVICE)
        loss = train(rows[:, :-1].contiguous(), rows[:, 1:].contiguous())
        if dist.get_rank() == 0 and (number % 10 == 0 or number == options.steps - 1):
            print(f"step {number} loss {loss.item():.4f}")
    if options.checkpoint:
        save(checkpoint(), checkpoint_id=options.checkpoint)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
