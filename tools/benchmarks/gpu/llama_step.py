"""A step of a Llama from transformers, at the shapes of Llama 3.2 1B and of Llama 3 8B."""

import sys
from typing import Any, NamedTuple

import torch
import transformers
from gpt_step import Compiler, Workload

# On the simulated GPU, every tensor is the CPU's.
DEVICE = "cpu" if "simulated_gpu" in sys.modules else "cuda"


class Size(NamedTuple):
    layers: int
    heads: int
    key_heads: int
    width: int
    inner_width: int
    vocabulary: int
    batch: tuple[int, int]
    # A large one has weights in bf16 and an untied head. Its layers are checkpointed, and are
    # compiled one by one.
    is_large: bool


SIZES = {
    "llama-1b": Size(16, 32, 8, 2048, 8192, 128256, (2, 2048), False),
    "llama-8b": Size(32, 32, 8, 4096, 14336, 128256, (1, 2048), True),
}


def make_model(size: Size) -> Any:
    config = transformers.LlamaConfig(
        num_hidden_layers=size.layers,
        num_attention_heads=size.heads,
        num_key_value_heads=size.key_heads,
        hidden_size=size.width,
        intermediate_size=size.inner_width,
        vocab_size=size.vocabulary,
        tie_word_embeddings=not size.is_large,
        use_cache=False,
    )
    models: Any = transformers.AutoModelForCausalLM
    model = models.from_config(config, dtype=torch.bfloat16 if size.is_large else torch.float32)
    if size.is_large:
        # It has no dropout, and a capture can't read the generator's state.
        model.gradient_checkpointing_enable({"use_reentrant": False, "preserve_rng_state": False})
    return model


def make(name: str, compiler: Compiler | None) -> Workload:
    size = SIZES[name]
    torch.manual_seed(0)
    with torch.device(DEVICE):
        forward = model = make_model(size)
        ids, targets = torch.randint(size.vocabulary, (2, *size.batch)).unbind()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True, capturable=DEVICE == "cuda")
    if compiler and size.is_large:
        # A layer's call holds its checkpoint, which stays outside the compiled code.
        for layer in model.model.layers:
            layer.forward = compiler(layer.forward)
    elif compiler:
        forward = compiler(model)

    def train_step(ids: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad(set_to_none=True)
        with torch.autocast(DEVICE, torch.bfloat16, cache_enabled=False):
            # PyTorch's aot_compile can return a tuple, but not transformers' own class.
            loss: torch.Tensor = forward(ids, labels=targets, return_dict=False)[0]
        loss.backward()
        optimizer.step()
        return loss.detach()

    torch.cuda.synchronize()
    return Workload(train_step, {"model": model, "optimizer": optimizer}, (ids, targets))
