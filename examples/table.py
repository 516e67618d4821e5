"""Grow an MLP on a table of letters, and see whether that was worth its compute.

It reads tables/letter.csv in the folder $ESPER_DATA: David J. Slate's Letter Recognition set,
from the UCI repository, with the letter in the column `lettr`.
"""

import os
from pathlib import Path

import pandas as pd
import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset

import esper

table = pd.read_csv(Path(os.environ["ESPER_DATA"], "tables/letter.csv"))
labels = torch.tensor(table.pop("lettr").astype("category").cat.codes.to_numpy()).long()
rows = torch.tensor(table.to_numpy()).float()

# The last 4,000 rows are the set's test split, on which the verdict is made.
train, val, test = slice(14_000), slice(14_000, 16_000), slice(16_000, None)
rows = (rows - rows[train].mean(0)) / rows[train].std(0)
dataset = TensorDataset(rows[train], labels[train])
batches = BatchSampler(RandomSampler(dataset), 256, drop_last=False)  # faster than row by row
train_loader = DataLoader(dataset, batch_size=None, sampler=batches)
val_loader, test_loader = [(rows[val], labels[val])], [(rows[test], labels[test])]

torch.manual_seed(0)
model = nn.Sequential(
    nn.Sequential(nn.Linear(16, 16), nn.ReLU()),
    nn.Sequential(nn.Linear(16, 16), nn.ReLU()),
    nn.Linear(16, 26),
)

# With compare=True, it ends by printing its verdict.
result = esper.grow(
    model, train_loader, val_loader, test_loader=test_loader, epochs=50, compare=True
)
