"""These models take sequences with their lengths, which some need on the CPU and some do not."""

from functools import partial

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import esper


class Packing(nn.Module):
    """It packs by `n_steps`, and counts on a sequence that fills the padded length."""

    def __init__(self):
        super().__init__()
        self.embed, self.rnn = nn.Linear(4, 8), nn.GRU(8, 8, batch_first=True)
        self.mix, self.head = nn.Sequential(nn.Linear(8, 8), nn.ReLU()), nn.Linear(8, 2)

    def pooled(self, x, n_steps):
        h = self.embed(x)
        packed = pack_padded_sequence(h, n_steps, batch_first=True, enforce_sorted=False)
        assert len(packed.batch_sizes) == x.size(1)  # as a mask over the unpacked output needs
        return self.rnn(packed)[1][0]

    def forward(self, x, n_steps):
        return self.head(self.mix(self.pooled(x, n_steps)))


class Masking(Packing):
    """It needs `lengths` on its device."""

    def forward(self, x, lengths):
        mask = torch.arange(x.size(1), device=x.device) < lengths[:, None]
        return self.head(self.mix((self.embed(x) * mask[..., None]).sum(1)))


class Pair(Packing):
    """It needs two sizes on the CPU, and `lengths` on its device."""

    def forward(self, sizes, x, lengths, labels=None):
        both = self.pooled(x, sizes["left"]) + self.pooled(x, sizes["right"])
        return self.head(self.mix(both / lengths[:, None]))


class Prepacked(Packing):
    def __init__(self):
        super().__init__()
        self.embed, self.rnn = None, nn.GRU(4, 8, batch_first=True)

    def forward(self, packed, state=None):
        return self.head(self.mix(self.rnn(packed, state)[1][0]))


class Unpacking(Prepacked):
    """Its slot has the positions first, and the examples second."""

    def forward(self, packed):
        return self.head(self.mix(pad_packed_sequence(self.rnn(packed)[0])[0]).mean(0))


def _packed(x, n, y):
    return pack_padded_sequence(x, n, batch_first=True, enforce_sorted=False), y


def _pair(x, n, y):
    return {"sizes": {"left": n, "right": n.clone()}, "x": x, "lengths": n.clone(), "labels": y}


COLLATE = {
    Packing: lambda *batch: batch,
    Masking: lambda *batch: batch,
    Pair: _pair,
    Prepacked: _packed,
    Unpacking: _packed,
}


def grown(kind, device):
    """A short run, beside its twin, in which a policy acts at random."""
    model, loader = model_and_batches(kind)
    options = {"episode_length": 6, "batches_per_step": 8, "policy": "random", "quiet": True}
    adam = partial(torch.optim.Adam, lr=0.02)
    return esper.grow(model.to(device), loader, loader, optimizer=adam, compare=True, **options)


def model_and_batches(kind):
    """The label is the sign of the first feature. Only a batch's last sequence has no padding."""
    torch.manual_seed(0)
    batches = []
    for _ in range(4):
        n, y = torch.randint(2, 6, (12,)), torch.randint(2, (12,))
        n[-1] = 7
        x = torch.randn(12, 7, 4) / 2
        x[..., 0] += 2 * y[:, None] - 1
        batches.append(COLLATE[kind](x * (torch.arange(7) < n[:, None])[..., None], n, y))
    return kind(), batches
