"""A plain script for Hugging Face's Trainer, to which `--megaaot` adds one line.

It leaves what it logged and its last weights in `--out`.
"""

import argparse
import json
import os
from pathlib import Path

import megaaot.transformers

# isort: split
import torch
import transformers

VOCABULARY = 97
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 48}
SIZES |= {"num_hidden_layers": 1, "num_attention_heads": 2, "pad_token_id": 0}
SIZES |= {"max_position_embeddings": 128}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def make_model(kind):
    if kind == "bert":
        config = transformers.BertConfig(**SIZES, **NO_DROPOUT, num_labels=3)
        return transformers.BertForSequenceClassification(config)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))
    if kind == "lora":
        import peft

        return peft.get_peft_model(model, peft.LoraConfig(r=4, task_type="CAUSAL_LM"))
    return model


def make_examples(count, longest, kind):
    generator = torch.Generator().manual_seed(count)
    lengths = torch.randint(5, longest + 1, (count,), generator=generator).tolist()
    rows = [torch.randint(1, VOCABULARY, (n,), generator=generator).tolist() for n in lengths]
    return [{"input_ids": row, "labels": row[0] % 3 if kind == "bert" else row} for row in rows]


def collate(examples):
    def padded(rows, fill):
        tensors = list(map(torch.tensor, rows))
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=fill)

    ids, labels = padded([e["input_ids"] for e in examples], 0), [e["labels"] for e in examples]
    labels = padded(labels, -100) if isinstance(labels[0], list) else torch.tensor(labels)
    batch = {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}
    return transformers.BatchEncoding(batch)


def compute_metrics(found):
    """It depends on the logits' shape, as well as on their values."""
    return {"logits": float(abs(found.predictions).mean()), "size": found.predictions.size}


def make_trainer(
    out, kind="llama", examples=18, longest=60, kind_of_trainer=transformers.Trainer, **settings
):
    usual = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4}
    usual |= {"gradient_accumulation_steps": 2, "num_train_epochs": 2, "learning_rate": 1e-2}
    usual |= {"logging_steps": 1, "eval_strategy": "steps", "eval_steps": 2, "save_steps": 2}
    usual |= {"warmup_steps": 2, "weight_decay": 0.1, "max_grad_norm": 0.5, "adam_epsilon": 1e-4}
    usual |= {"report_to": "none", "disable_tqdm": True, "use_cpu": not torch.cuda.is_available()}
    arguments = transformers.TrainingArguments(str(out), **usual | settings)
    transformers.set_seed(arguments.seed)
    return kind_of_trainer(
        make_model(kind),
        arguments,
        data_collator=collate,
        train_dataset=make_examples(examples, longest, kind),
        eval_dataset=make_examples(8, min(longest, 60), kind),
        compute_metrics=compute_metrics,
    )


def outcome(trainer):
    """What must not depend on megaaot."""
    timed = ("runtime", "per_second", "preparation_time")
    logs = trainer.state.log_history
    return {
        "logs": [{k: float(v) for k, v in one.items() if not k.endswith(timed)} for one in logs],
        "weights": {name: one.cpu() for name, one in trainer.model.state_dict().items()},
    }


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--settings", type=json.loads, default={})
    parser.add_argument("--resume")
    parser.add_argument("--megaaot", action="store_true")
    flags = parser.parse_args()
    # On several ranks with no GPU, Trainer loads to a device that PyTorch doesn't know.
    torch.serialization.register_package(
        9, lambda _: None, lambda s, to: s if to == "cpu:0" else None
    )
    trainer = make_trainer(flags.out, **flags.settings)
    if flags.megaaot:
        megaaot.transformers.enable(trainer)
    trainer.train(flags.resume)
    torch.save(outcome(trainer), flags.out / f"outcome{os.environ.get('RANK', 0)}.pt")


if __name__ == "__main__":
    main()
