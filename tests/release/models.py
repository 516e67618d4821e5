"""The models and data of the stored files. Like all of this folder, it never changes."""

import torch
from sklearn.datasets import load_digits
from torch import nn


def cnn(in_channels=1, num_classes=10, width=4):
    blocks = [
        nn.Sequential(nn.Conv2d(inputs, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU())
        for inputs in (in_channels, width, width)
    ]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, num_classes)
    return nn.Sequential(*blocks, *head)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(17, 8)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.GELU()) for _ in range(3))
        self.head = nn.Linear(8, 17)

    def forward(self, tokens):
        h = self.embed(tokens)
        for block in self.blocks:
            h = h + block(h)
        return self.head(h)


def images():
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    return pixels[:32].float().view(-1, 1, 8, 8) / 16, labels[:32]


def tokens():
    rows = torch.tensor(load_digits().data[:8, :9]).long()
    return rows[:, :-1], rows[:, 1:]


GROWN = {"cnn": (cnn, images), "transformer": (Transformer, tokens)}
