"""The kinds of model that people write. Each is a row of blocks, which are its possible slots."""

import math
import random
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import torch
from torch import Tensor, nn

from esper.kasmina.layers import Residual

Shape = tuple[int, ...]  # of one example
_CONVS = {1: nn.Conv1d, 2: nn.Conv2d}
_NORMS = {1: nn.BatchNorm1d, 2: nn.BatchNorm2d}
_POOLS = {1: nn.MaxPool1d, 2: nn.MaxPool2d}
_MEANS = {1: nn.AdaptiveAvgPool1d, 2: nn.AdaptiveAvgPool2d}


@dataclass(frozen=True)
class ConvNet:
    """Of one dimension or two, as its data is."""

    channels: tuple[int, ...]
    kernels: tuple[int, ...]
    halved: tuple[int, ...]  # the blocks that halve the map
    strided: bool  # or else pooled
    residual: bool
    norm: bool
    flattened: bool  # or else averaged
    dropout: float

    @classmethod
    def drawn(cls, draw: random.Random, sound: bool) -> Self:
        depth = draw.choice((3, 4, 5, 6) if sound else (2, 3, 3, 4, 5))
        width = draw.choice((12, 16, 24) if sound else (4, 6, 8, 12, 16))
        halved = sorted({0, draw.randint(1, 2)} if sound else draw.sample(range(depth), 2))
        halved = halved[: None if sound else draw.randint(1, 2)]
        growth = draw.choice((1.5, 2) if sound else (1, 1.5, 2))
        stages = (sum(each < block for each in halved) for block in range(depth))
        channels = [min(round(width * growth**stage), 48) for stage in stages]
        if not sound and draw.random() < 0.2:  # one block is the bottleneck
            channels[draw.randrange(depth)] = draw.randint(2, 4)
        blind = 0 if sound else draw.choice((0, 0, 0.3, 0.6))
        kernels = [1 if draw.random() < blind else draw.choice((3, 3, 3, 5)) for _ in channels]
        return cls(
            tuple(channels),
            tuple(kernels),
            tuple(halved),
            strided=draw.random() < 0.5,
            residual=draw.random() < 0.35,
            norm=sound or draw.random() < 0.6,
            flattened=draw.random() < 0.4,
            dropout=draw.choice((0, 0, 0.2)),
        )

    def for_photos(self) -> Self:
        """As is usual on large maps, it halves them early and has no kernel above 3×3."""
        halved = tuple(range(min(len(self.halved) + 1, len(self.channels))))
        return replace(self, halved=halved, kernels=tuple(min(each, 3) for each in self.kernels))

    def build(self, shape: Shape, outputs: int) -> nn.Sequential:
        (inputs, *sides), blocks = shape, []
        dims = len(sides)
        for number, (width, kernel) in enumerate(zip(self.channels, self.kernels, strict=True)):
            halves = number in self.halved
            layers = self._unit(dims, inputs, width, kernel, 2 if halves and self.strided else 1)
            if halves and not self.strided:
                layers.append(_POOLS[dims](2))
            if self.residual and number:
                layers.append(Residual(*self._unit(dims, width, width, kernel, 1)))
            blocks.append(nn.Sequential(*layers))
            inputs = width
        pooling = [] if self.flattened else [_MEANS[dims](1)]
        positions = math.prod(side >> len(self.halved) for side in sides) if self.flattened else 1
        head = *pooling, nn.Flatten(), nn.Dropout(self.dropout)
        net = nn.Sequential(*blocks, nn.Sequential(*head, nn.Linear(inputs * positions, outputs)))
        return net.to(memory_format=torch.channels_last)  # type: ignore[call-overload, no-any-return]

    def _unit(self, dims: int, inputs: int, width: int, kernel: int, step: int) -> list[nn.Module]:
        conv = _CONVS[dims](inputs, width, kernel, step, kernel // 2, bias=not self.norm)
        return [conv, *([_NORMS[dims](width)] if self.norm else []), nn.ReLU()]


@dataclass(frozen=True)
class Perceptron:
    widths: tuple[int, ...]
    residual: bool
    norm: bool
    dropout: float

    @classmethod
    def drawn(cls, draw: random.Random, sound: bool) -> Self:
        width = draw.choice((64, 96, 128) if sound else (8, 12, 16, 24, 32, 48))
        taper = draw.choice((1, 1, 0.5))
        depth = draw.choice((2, 3, 4) if sound else (1, 2, 2, 3, 4))
        widths = tuple(max(round(width * taper**block), 4 + 28 * sound) for block in range(depth))
        return cls(widths, draw.random() < 0.25, draw.random() < 0.4, draw.choice((0, 0, 0.1)))

    def build(self, shape: Shape, outputs: int) -> nn.Sequential:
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
    """A transformer that classifies a signal."""

    width: int
    depth: int
    mlp_ratio: int

    @classmethod
    def drawn(cls, draw: random.Random, sound: bool) -> Self:
        width = draw.choice((32, 40, 48) if sound else (8, 12, 16, 24, 32))
        return cls(width, draw.choice((2, 3) if sound else (1, 2, 3)), draw.choice((1, 2, 4)))

    def build(self, shape: Shape, outputs: int) -> nn.Sequential:
        sizes = self.width, 2, self.mlp_ratio * self.width
        blocks = [
            nn.TransformerEncoderLayer(*sizes, dropout=0, batch_first=True, norm_first=True)
            for _ in range(self.depth)
        ]
        head = nn.Sequential(nn.LayerNorm(self.width), _TokenMean(), nn.Linear(self.width, outputs))
        return nn.Sequential(_Tokens(math.prod(shape), self.width), *blocks, head)


@dataclass(frozen=True)
class Recurrent:
    """It classifies a signal by its mean state."""

    width: int
    depth: int
    cell: type[nn.RNNBase]
    norm: bool

    @classmethod
    def drawn(cls, draw: random.Random, sound: bool) -> Self:
        width = draw.choice((32, 48) if sound else (8, 12, 16, 24, 32))
        cell = draw.choice((nn.LSTM, nn.LSTM, nn.RNN))
        return cls(width, draw.choice((1, 1, 2)), cell, norm=sound)

    def build(self, shape: Shape, outputs: int) -> nn.Sequential:
        width = self.width
        blocks = [_States(self.cell(width, width, batch_first=True)) for _ in range(self.depth)]
        norm = [nn.LayerNorm(width)] if self.norm else []
        head = nn.Sequential(*norm, _TokenMean(), nn.Linear(width, outputs))
        return nn.Sequential(_Tokens(math.prod(shape), width), *blocks, head)


class _States(nn.Module):
    def __init__(self, cells: nn.RNNBase) -> None:
        super().__init__()
        self.cells = cells

    def forward(self, tokens: Tensor) -> Tensor:
        states: Tensor = self.cells(tokens)[0]
        return states


class _Tokens(nn.Module):
    COUNT = 8

    def __init__(self, values: int, width: int) -> None:
        super().__init__()
        self.embed = nn.Linear(values // self.COUNT, width)
        self.places = nn.Parameter(0.1 * torch.randn(self.COUNT, width))

    def forward(self, signal: Tensor) -> Tensor:
        tokens: Tensor = self.embed(signal.mT.reshape(len(signal), self.COUNT, -1))  # (B, T, width)
        return tokens + self.places


class _TokenMean(nn.Module):
    def forward(self, tokens: Tensor) -> Tensor:
        return tokens.mean(1)


Model = ConvNet | Perceptron | Encoder | Recurrent
