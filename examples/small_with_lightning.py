"""Train the part of a LightningModule that suits a short budget, and compare it with the whole."""

import lightning
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import esper

pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
images = pixels.float().view(-1, 1, 8, 8) / 16
train_loader = DataLoader(TensorDataset(images[:1300], labels[:1300]), 65, shuffle=True)
test_loader = DataLoader(TensorDataset(images[1300:], labels[1300:]), 500)
UPDATES = 40  # of the whole model


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        blocks = (nn.Sequential(nn.Conv2d(n, 128, 3), nn.ReLU()) for n in (1, 128, 128))
        self.layers = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(128 * 4, 10))

    def forward(self, x):
        return self.layers(x)

    def training_step(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.003)
        decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, self.trainer.max_steps)
        return [optimizer], [{"scheduler": decay, "interval": "step"}]


def train(module, updates):
    silent = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(max_steps=round(updates), devices=1, **silent).fit(module, train_loader)


torch.manual_seed(0)
whole = Classifier()
chosen = esper.subnetwork(whole, images[:65], train_examples=65 * UPDATES, dataset_size=1300)
train(chosen.model, UPDATES / chosen.flops_ratio)  # the same compute
train(whole, UPDATES)

Classifier().load_state_dict(chosen.to_full().state_dict())  # it is a plain Classifier again
print(esper.compare(chosen.model, whole, test_loader))
