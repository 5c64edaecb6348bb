"""Trains a model from timm with Lightning, to tell in which quarter of an image a square lies.

    python train_lightning.py [--model resnet18] [--epochs 3]

The two lines that name megaaot are all that it adds. docs/guide/lightning.md explains them.
"""

import argparse
from typing import Any

import megaaot.lightning

# isort: split
import lightning
import timm
import torch
import torch.nn.functional as F
import torchmetrics
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

SIDE = 64


def make_images(count: int) -> TensorDataset:
    images, quarters = torch.randn(count, 3, SIDE, SIDE), torch.randint(4, (count,))
    for image, quarter in zip(images, quarters.tolist(), strict=True):
        top, left = (place * SIDE // 2 for place in divmod(quarter, 2))
        image[:, top : top + SIDE // 2, left : left + SIDE // 2] += 1
    return TensorDataset(images, quarters)


class Classifier(lightning.LightningModule):
    def __init__(self, model: str) -> None:
        super().__init__()
        self.network = timm.create_model(model, num_classes=4)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=4)

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        loss = F.cross_entropy(self.network(batch[0]), batch[1])
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: list[Tensor], batch_idx: int) -> None:
        self.accuracy.update(self.network(batch[0]), batch[1])
        self.log("accuracy", self.accuracy, prog_bar=True)

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters())
        steps = int(self.trainer.estimated_stepping_batches)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


parser = argparse.ArgumentParser(description="Trains a model from timm with Lightning.")
parser.add_argument("--model", default="resnet18")
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--images", type=int, default=2048)
flags = parser.parse_args()
lightning.seed_everything(0)
training = DataLoader(make_images(flags.images), 32, shuffle=True)
held_out = DataLoader(make_images(64), 32)
trainer = lightning.Trainer(
    max_epochs=flags.epochs, gradient_clip_val=1.0, callbacks=[megaaot.lightning.Callback()]
)
trainer.fit(Classifier(flags.model), training, held_out)
print(f"held out: accuracy {trainer.callback_metrics['accuracy']:.4f}")
