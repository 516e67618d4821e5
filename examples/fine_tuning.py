"""Grow a frozen, pretrained body under a new head, and see whether that was worth its compute.

The body learns the digits 0 to 4 here, so that nothing is downloaded. The new task has all ten.
"""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import esper

pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
images = pixels.float().view(-1, 1, 8, 8) / 16
train, validation = TensorDataset(images[:1300], labels[:1300]), (images[1300:], labels[1300:])


def block(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3), nn.BatchNorm2d(outputs), nn.ReLU())


torch.manual_seed(0)
body = nn.Sequential(
    block(1, 8), block(8, 16), block(16, 16), nn.AdaptiveAvgPool2d(1), nn.Flatten()
)
pretrained = nn.Sequential(body, nn.Linear(16, 5))
optimizer = torch.optim.AdamW(pretrained.parameters(), lr=0.01)
for _ in range(3):
    for x, y in DataLoader([pair for pair in train if pair[1] < 5], 32, shuffle=True):
        optimizer.zero_grad()
        nn.functional.cross_entropy(pretrained(x), y).backward()
        optimizer.step()

model = nn.Sequential(body.requires_grad_(False), nn.Linear(16, 10))

# With compare=True, it ends by printing its verdict.
result = esper.grow(model, DataLoader(train, 32, shuffle=True), [validation], compare=True)
