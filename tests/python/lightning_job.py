"""A plain script for Lightning, to which `--megaaot` adds one line.

It leaves what it logged and its last weights in `--out`.
"""

import argparse
import json
from pathlib import Path

import megaaot.lightning

# isort: split
import lightning
import torch
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
from torch import nn

CLASSES = 5
# Otherwise two plain runs differ, and Adam and the batch norms make much of that.
torch.backends.cudnn.deterministic = True


def make_network(kind):
    if kind == "small":
        layers = [nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(0.2)]
        return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, CLASSES))
    import timm

    return timm.create_model(kind, num_classes=CLASSES)


def halve_gradient(parameter):
    parameter.grad /= 2


class Classifier(lightning.LightningModule):
    def __init__(self, kind="small"):
        super().__init__()
        self.network = make_network(kind)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=CLASSES)
        self.held_out_accuracy = torchmetrics.Accuracy("multiclass", num_classes=CLASSES)
        self.losses = []
        # Under DDP it must still run once for each backward pass.
        next(self.parameters()).register_post_accumulate_grad_hook(halve_gradient)

    def training_step(self, batch, batch_idx):
        logits = self.network(batch[0])
        loss = F.cross_entropy(logits, batch[1])
        self.log("loss", loss, on_epoch=True)
        self.log("accuracy", self.accuracy(logits, batch[1]))
        return loss

    def validation_step(self, batch, batch_idx):
        logits = self.network(batch[0])
        self.losses.append(F.cross_entropy(logits, batch[1]))
        self.held_out_accuracy.update(logits, batch[1])
        self.log_dict({"held_out": self.losses_of(logits, batch), "right": self.held_out_accuracy})

    def losses_of(self, logits, batch):
        return F.cross_entropy(logits, batch[1])

    def on_validation_epoch_end(self):
        self.log("worst", torch.stack(self.losses).max())
        self.losses.clear()

    def on_before_optimizer_step(self, optimizer):
        self.log("norm", nn.utils.get_total_norm([one.grad for one in self.parameters()]))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), eps=1e-4)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=100)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Memory(lightning.pytorch.loggers.Logger):
    name, version = "memory", 0

    def __init__(self):
        super().__init__()
        self.logs = []

    def log_hyperparams(self, *_):
        pass

    def log_metrics(self, metrics, step=None):
        self.logs.append({**metrics, "step": step})


def make_loader(count, side=8, **options):
    generator = torch.Generator().manual_seed(count)
    images = torch.randn(count, 3, side, side, generator=generator)
    labels = torch.randint(CLASSES, (count,), generator=generator)
    return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(images, labels), 4, **options)


def make_trainer(out, callbacks=(), **settings):
    usual = {"max_epochs": 2, "accumulate_grad_batches": 2, "gradient_clip_val": 0.5}
    usual |= {"log_every_n_steps": 1, "enable_progress_bar": False, "enable_model_summary": False}
    usual |= {"devices": 1, "default_root_dir": out, "logger": Memory()}
    saver = ModelCheckpoint(out, "{epoch}", save_top_k=-1)
    return lightning.Trainer(
        callbacks=[saver, LearningRateMonitor(), *callbacks], **usual | settings
    )


def outcome(trainer):
    """What must not depend on megaaot."""
    weights = trainer.lightning_module.state_dict()
    return {"logs": trainer.logger.logs, "weights": weights, "steps": trainer.global_step}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--settings", type=json.loads, default={})
    parser.add_argument("--resume")
    parser.add_argument("--megaaot", action="store_true")
    flags = parser.parse_args()
    kind, seed = flags.settings.pop("kind", "small"), flags.settings.pop("seed", 0)
    lightning.seed_everything(seed)
    callbacks = [megaaot.lightning.Callback()] if flags.megaaot else []
    trainer = make_trainer(flags.out, callbacks, **flags.settings)
    side = 8 if kind == "small" else 64
    loaders = make_loader(22, side, shuffle=True), make_loader(10, side)
    trainer.fit(Classifier(kind), *loaders, ckpt_path=flags.resume)
    torch.save(outcome(trainer), flags.out / f"outcome{trainer.global_rank}.pt")


if __name__ == "__main__":
    main()
