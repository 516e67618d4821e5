"""This module samples random MLP, transformer and RNN architectures, and builds them."""

import math
import random
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import torch
from torch import Tensor, nn

from esper.kasmina.hosts.layers import Residual
from esper.tasks.assorted.convnets import Backbone, ConvNet, Shape


@dataclass(frozen=True)
class Perceptron:
    """This describes an MLP, with or without norms and residual connections."""

    widths: tuple[int, ...]
    residual: bool
    norm: bool
    dropout: float

    @classmethod
    def drawn(cls, draw: random.Random, large: bool) -> Self:
        """Draw an MLP's architecture at random, a wider and deeper one if `large`."""
        width = draw.choice((64, 96, 128) if large else (8, 12, 16, 24, 32, 48))
        taper = draw.choice((1, 1, 0.5))
        depth = draw.choice((2, 3, 4) if large else (1, 2, 2, 3, 4))
        widths = tuple(max(round(width * taper**block), 4 + 28 * large) for block in range(depth))
        return cls(widths, draw.random() < 0.25, draw.random() < 0.4, draw.choice((0, 0, 0.1)))

    def build(self, shape: Shape, outputs: int) -> nn.Sequential:
        """Build a new network of this architecture, for inputs of `shape` and `outputs` outputs."""
        sizes = math.prod(shape), *self.widths
        blocks = [nn.Sequential(nn.Flatten(), *self._unit(*sizes[:2]))]
        for inputs, width in pairwise(self.widths):
            kind = Residual if self.residual and inputs == width else nn.Sequential
            blocks.append(kind(*self._unit(inputs, width)))
        return nn.Sequential(*blocks, nn.Linear(sizes[-1], outputs))

    def _unit(self, inputs: int, width: int) -> list[nn.Module]:
        norm = [nn.BatchNorm1d(width)] if self.norm else []
        return [nn.Linear(inputs, width), *norm, nn.ReLU(), nn.Dropout(self.dropout)]


@dataclass(frozen=True)
class Encoder:
    """This describes a transformer encoder that reads a signal as eight tokens."""

    width: int
    depth: int
    mlp_ratio: int
    starts_small: bool  # its weights start small, as in the transformers library

    @classmethod
    def drawn(cls, draw: random.Random, large: bool) -> Self:
        """Draw a transformer encoder's architecture at random, a bigger one if `large`."""
        width = draw.choice((32, 40, 48) if large else (8, 12, 16, 24, 32))
        depth = draw.choice((2, 3) if large else (1, 2, 3))
        return cls(width, depth, draw.choice((1, 2, 4)), draw.random() < 0.7)

    def build(self, shape: Shape, outputs: int) -> nn.Sequential:
        """Build a new network of this architecture, for inputs of `shape` and `outputs` outputs."""
        sizes = self.width, 2, self.mlp_ratio * self.width
        blocks = [
            nn.TransformerEncoderLayer(*sizes, dropout=0, batch_first=True, norm_first=True)
            for _ in range(self.depth)
        ]
        head = nn.Sequential(nn.LayerNorm(self.width), _TokenMean(), nn.Linear(self.width, outputs))
        net = nn.Sequential(_Tokens(math.prod(shape), self.width), *blocks, head)
        for name, each in net.named_parameters() if self.starts_small else ():
            if each.dim() > 1 or name.endswith("bias"):
                nn.init.normal_(each, std=0.02)
        return net


@dataclass(frozen=True)
class Recurrent:
    """This describes an LSTM or a plain RNN that predicts from its mean hidden state."""

    width: int
    depth: int
    cell: type[nn.LSTM | nn.RNN]
    norm: bool

    @classmethod
    def drawn(cls, draw: random.Random, large: bool) -> Self:
        """Draw a recurrent network's architecture at random, a wider one if `large`."""
        width = draw.choice((32, 48) if large else (8, 12, 16, 24, 32))
        cell = draw.choice((nn.LSTM, nn.LSTM, nn.RNN))
        return cls(width, draw.choice((1, 1, 2)), cell, norm=large)

    def build(self, shape: Shape, outputs: int) -> nn.Sequential:
        """Build a new network of this architecture, for inputs of `shape` and `outputs` outputs."""
        width = self.width
        blocks = [_States(self.cell(width, width, batch_first=True)) for _ in range(self.depth)]
        norm = [nn.LayerNorm(width)] if self.norm else []
        head = nn.Sequential(*norm, _TokenMean(), nn.Linear(width, outputs))
        return nn.Sequential(_Tokens(math.prod(shape), width), *blocks, head)


class _States(nn.Module):
    """This wraps a recurrent layer, and returns only its output at each position."""

    def __init__(self, cells: nn.RNNBase) -> None:
        super().__init__()
        self.cells = cells

    def forward(self, tokens: Tensor) -> Tensor:
        """Return the recurrent layer's output at each position, without its final state."""
        states: Tensor = self.cells(tokens)[0]
        return states


class _Tokens(nn.Module):
    """This cuts a signal into tokens, embeds them, and adds position embeddings."""

    COUNT = 8

    def __init__(self, values: int, width: int) -> None:
        super().__init__()
        self.embed = nn.Linear(values // self.COUNT, width)
        self.places = nn.Parameter(0.1 * torch.randn(self.COUNT, width))

    def forward(self, signal: Tensor) -> Tensor:
        """Return a batch of signals as embedded tokens, (B, T, width)."""
        tokens: Tensor = self.embed(signal.mT.reshape(len(signal), self.COUNT, -1))  # (B, T, width)
        return tokens + self.places


class _TokenMean(nn.Module):
    """This layer averages a sequence of token vectors into one vector per example."""

    def forward(self, tokens: Tensor) -> Tensor:
        """Return the mean of each example's token vectors."""
        return tokens.mean(1)


Model = ConvNet | Backbone | Perceptron | Encoder | Recurrent
