"""Grow a LightningModule, and see whether that was worth its compute."""

import lightning
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import esper
from esper.integrations.lightning import GrowthCallback

pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
images = pixels.float().view(-1, 1, 8, 8) / 16
train_loader = DataLoader(TensorDataset(images[:1300], labels[:1300]), 65, shuffle=True)
val_loader = DataLoader(TensorDataset(images[1300:], labels[1300:]), 500)


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(
            *(nn.Sequential(nn.Conv2d(n, 8, 3), nn.BatchNorm2d(8), nn.ReLU()) for n in (1, 8, 8))
        )
        self.head = nn.Linear(8, 10)

    def forward(self, x):
        return self.head(self.blocks(x).mean((2, 3)))

    def training_step(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, self.trainer.max_steps)
        return [optimizer], [{"scheduler": decay, "interval": "step"}]


def trained(updates, *callbacks):
    torch.manual_seed(0)
    module = Classifier()
    silent = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_steps=updates, devices=1, callbacks=list(callbacks), **silent)
    trainer.fit(module, train_loader, val_loader)
    return module


growth = GrowthCallback(policy="heuristic")
grown = trained(300, growth)

# The ungrown model gets as many more updates as the seeds have cost.
last = growth.result().history[-1]
updates = round(300 * last.train_flops / last.twin_flops)
flops = last.train_flops, last.twin_flops * updates / 300
print(esper.compare(grown, trained(updates), val_loader, train_flops=flops))
