"""A loader over plain tensors is read in whole batches, which are those that it would give."""

from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader, RandomSampler, Subset, TensorDataset, default_collate

from esper.seeding import seeded
from esper.tasks.loader_batches import Batches

DATA = TensorDataset(torch.arange(66.0).view(11, 2, 3), torch.arange(11))


class Doubled(TensorDataset):
    def __getitem__(self, index):
        return 2 * self.tensors[0][index], self.tensors[1][index]


@pytest.mark.parametrize(
    ("loader", "is_gathered"),
    [
        (DataLoader(DATA, 4), True),
        (DataLoader(DATA, 4, shuffle=True, drop_last=True), True),
        (DataLoader(Subset(Subset(DATA, range(2, 11)), [7, 0, 3, 5]), 3, shuffle=True), True),
        (DataLoader(Subset(DATA, [-1, 2]), 2), False),
        (DataLoader(DATA, 4, sampler=RandomSampler(DATA, True, 10**12)), False),
        (DataLoader(DATA, 4, collate_fn=lambda rows: default_collate(rows[::-1])), False),
        (DataLoader(Doubled(*DATA.tensors), 4), False),
    ],
)
def test_the_batches_are_the_loaders_own(loader, is_gathered, monkeypatch):
    with seeded(0):
        expected = list(islice(loader, 4))
    if is_gathered:
        monkeypatch.delattr(TensorDataset, "__getitem__")
    with seeded(0):
        found = list(islice(Batches(loader, "", torch.device("cpu"), torch.ones_like), 4))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
