"""Small models of many kinds, written as their owners would, and batches that they can learn."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torchvision.models.convnext import CNBlockConfig, ConvNeXt

import esper
from esper.config import HeuristicConfig, PolicyConfig
from esper.tasks.loaders import adamw
from tests.support import germinate, write_recipe

CLASSES, WORDS = 3, 12
GROWS_AT_ONCE = {"plateau_threshold": 1000, "stable_threshold": 1}
KEEPS_ALL = {"min_contribution": -1000, "ransomware_margin": 1000}
EAGER = PolicyConfig("heuristic", heuristic=HeuristicConfig(**GROWS_AT_ONCE, **KEEPS_ALL))


def mlp():
    hidden = (part for n in (5, 8, 8) for part in (nn.Linear(n, 8), nn.ReLU()))
    return nn.Sequential(*hidden, nn.Linear(8, CLASSES))


def conv_net(dims, wrap=lambda conv: conv):
    conv, pool = (getattr(nn, f"{name}{dims}d") for name in ("Conv", "AdaptiveAvgPool"))
    blocks = (nn.Sequential(wrap(conv(n, 4, 3, padding=1)), nn.ReLU()) for n in (1, 4, 4))
    return nn.Sequential(*blocks, pool(1), nn.Flatten(), nn.Linear(4, CLASSES))


def convnext():
    return ConvNeXt([CNBlockConfig(4, 8, 1), CNBlockConfig(8, None, 1)], num_classes=CLASSES)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.middle, self.up = (
            nn.Sequential(nn.Conv2d(n, 4, 3, padding=1), nn.ReLU()) for n in (1, 4, 8)
        )
        self.head = nn.Conv2d(4, CLASSES, 1)

    def forward(self, x):
        skip = self.down(x)
        low = F.interpolate(self.middle(F.max_pool2d(skip, 2)), size=skip.shape[2:])
        return self.head(self.up(torch.cat([skip, low], 1)))


class Recurrent(nn.Module):
    def __init__(self, batch_first=True):
        super().__init__()
        self.rnn, self.head = nn.LSTM(5, 8, batch_first=batch_first), nn.Linear(8, CLASSES)

    def forward(self, x):
        if self.rnn.batch_first:
            return self.head(self.rnn(x)[0][:, -1])
        return self.head(self.rnn(x.transpose(0, 1))[0][-1])


class Packed(Recurrent):
    def forward(self, x, lengths):
        packed, _ = self.rnn(pack_padded_sequence(x, lengths, batch_first=True))
        return self.head(pad_packed_sequence(packed, batch_first=True)[0].sum(1))


class Encoder(nn.Module):
    """A class for each token. Token 0 is padding."""

    def __init__(self, batch_first=True, causal=False):
        super().__init__()
        self.batch_first, self.causal = batch_first, causal
        self.embed, self.head = nn.Embedding(WORDS, 8), nn.Linear(8, WORDS)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=batch_first) for _ in range(3)
        )

    def forward(self, tokens):
        h, length = self.embed(tokens), tokens.size(1)
        later = torch.ones(length, length, dtype=torch.bool).triu(1) if self.causal else None
        h = h if self.batch_first else h.transpose(0, 1)
        for block in self.blocks:
            h = block(h, later, tokens == 0)
        return self.head(h if self.batch_first else h.transpose(0, 1))


class CausalConvs(nn.Module):
    """Its convolutions pad both ends, and the later end is then cut off."""

    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv1d(n, 4, 3, padding=2) for n in (1, 4, 4))
        self.head = nn.Conv1d(4, CLASSES, 1)

    def forward(self, x):
        for conv in self.convs:
            x = conv(x)[..., :-2].tanh()
        return self.head(x)


def examples(*shape, count=6):
    labels = torch.arange(count) % CLASSES
    return torch.randn(count, *shape) + labels.view(-1, *[1] * len(shape)), labels


def pixels(*shape):
    x, _ = examples(*shape)
    return x, x[:, 0].round().long().clamp(0, CLASSES - 1)


def tokens(length=7):
    x = torch.randint(1, WORDS, (4, length))
    return x, x.roll(1, 1)


def grow(model, batch, policy="never", **options):
    options = {"episode_length": 5, "batches_per_step": 2, "quiet": True} | options
    options = {"budget": "batches", "restore_best": False, "optimizer": adamw(3e-3)} | options
    return esper.grow(model, [batch], [batch], policy=policy, **options)


def grow_by_recipe(model, batch, folder, blueprint, on=("late",), **options):
    recipe = write_recipe(folder / "recipe.yaml", *(germinate(slot, blueprint) for slot in on))
    return grow(model, batch, recipe, **options)


def awake(module):
    """Seeds and gates start at zero, where they could not show a leak."""
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.5)
    return module
