"""Trains a small Llama on a text file's paragraphs, with Hugging Face's Trainer.

    python train_transformers.py --text FILE --output_dir out [any other of TrainingArguments]

The two lines that name megaaot are all that it adds. docs/guide/transformers.md explains them.
"""

import dataclasses
from pathlib import Path

import megaaot.transformers

# isort: split
import torch
import transformers

PAD, LONGEST = 256, 256  # a token is a byte


@dataclasses.dataclass
class Flags:
    text: Path = dataclasses.field(metadata={"help": "the file to train on"})
    width: int = 256
    layers: int = 4


def collate(rows: list[bytes]) -> dict[str, torch.Tensor]:
    """Pads to the longest row, as a tokenizer does."""
    longest = max(map(len, rows))
    ids = torch.tensor([[*row] + [PAD] * (longest - len(row)) for row in rows])
    mask = ids != PAD
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


parser = transformers.HfArgumentParser([Flags, transformers.TrainingArguments])  # type: ignore[list-item]
flags, arguments = parser.parse_args_into_dataclasses()
paragraphs = [one[:LONGEST] for one in flags.text.read_bytes().split(b"\n\n") if len(one) > 1]
transformers.set_seed(arguments.seed)
config = transformers.LlamaConfig(
    vocab_size=PAD + 1,
    pad_token_id=PAD,
    hidden_size=flags.width,
    intermediate_size=3 * flags.width,
    num_hidden_layers=flags.layers,
    num_attention_heads=4,
)
trainer = transformers.Trainer(
    transformers.LlamaForCausalLM(config),  # type: ignore[no-untyped-call]
    arguments,
    data_collator=collate,
    train_dataset=[one for index, one in enumerate(paragraphs) if index % 8],
    eval_dataset=paragraphs[::8],
)
megaaot.transformers.enable(trainer)
trainer.train(arguments.resume_from_checkpoint)
