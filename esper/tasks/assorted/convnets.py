"""This module samples random CNN architectures of common kinds, and builds them."""

import math
import random
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import torch
from torch import nn

from esper.kasmina.hosts.layers import Residual

Shape = tuple[int, ...]  # of one example
_CONVS = {1: nn.Conv1d, 2: nn.Conv2d}
_NORMS = {1: nn.BatchNorm1d, 2: nn.BatchNorm2d}
_POOLS = {1: nn.MaxPool1d, 2: nn.MaxPool2d}
_MEANS = {1: nn.AdaptiveAvgPool1d, 2: nn.AdaptiveAvgPool2d}


@dataclass(frozen=True)
class ConvNet:
    """This describes a small CNN's architecture, and builds it for 1-D signals or 2-D images."""

    channels: tuple[int, ...]
    kernels: tuple[int, ...]
    halved: tuple[int, ...]  # the blocks that halve the map
    strided: bool  # or else pooled
    residual: bool
    norm: bool
    flattened: bool  # or else averaged
    dropout: float

    @classmethod
    def drawn(cls, draw: random.Random, large: bool) -> Self:
        """Draw a CNN's architecture at random, a wider and deeper one if `large`."""
        depth = draw.choice((3, 4, 5, 6) if large else (2, 3, 3, 4, 5))
        width = draw.choice((12, 16, 24) if large else (4, 6, 8, 12, 16))
        halved = sorted({0, draw.randint(1, 2)} if large else draw.sample(range(depth), 2))
        halved = halved[: None if large else draw.randint(1, 2)]
        growth = draw.choice((1.5, 2) if large else (1, 1.5, 2))
        stages = (sum(each < block for each in halved) for block in range(depth))
        channels = [min(round(width * growth**stage), 48) for stage in stages]
        if not large and draw.random() < 0.2:  # one block is the bottleneck
            channels[draw.randrange(depth)] = draw.randint(2, 4)
        pointwise_share = 0 if large else draw.choice((0, 0, 0.3, 0.6))
        kernels = [
            1 if draw.random() < pointwise_share else draw.choice((3, 3, 3, 5)) for _ in channels
        ]
        return cls(
            tuple(channels),
            tuple(kernels),
            tuple(halved),
            strided=draw.random() < 0.5,
            residual=draw.random() < 0.35,
            norm=large or draw.random() < 0.6,
            flattened=draw.random() < 0.4,
            dropout=draw.choice((0, 0, 0.2)),
        )

    def for_photos(self) -> Self:
        """Return a copy of this CNN design for large images: early downsampling, small kernels."""
        halved = tuple(range(min(len(self.halved) + 1, len(self.channels))))
        return replace(self, halved=halved, kernels=tuple(min(each, 3) for each in self.kernels))

    def build(self, shape: Shape, outputs: int) -> nn.Sequential:
        """Build a new network of this architecture, for inputs of `shape` and `outputs` outputs."""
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
        last = nn.Sequential(*head, nn.Linear(inputs * positions, outputs))
        return _channels_last(nn.Sequential(*blocks, last))

    def _unit(self, dims: int, inputs: int, width: int, kernel: int, step: int) -> list[nn.Module]:
        conv = _CONVS[dims](inputs, width, kernel, step, kernel // 2, bias=not self.norm)
        return [conv, *([_NORMS[dims](width)] if self.norm else []), nn.ReLU()]


@dataclass(frozen=True)
class Backbone:
    """This describes a deep, narrow CNN: a strided stem, stages of blocks, and average pooling."""

    channels: tuple[int, ...]  # of the stem and each stage
    depth: int  # blocks in a stage
    stem_kernel: int
    pools_first: bool  # or else the first stage halves the map, as each later one does
    inner: float | None  # a bottleneck's width over its block's; None for two 3×3 convolutions
    activation: type[nn.Module]
    is_preactivated: bool

    @classmethod
    def drawn(cls, draw: random.Random, large: bool) -> Self:
        """Draw a deep CNN's architecture at random, a wider one if `large`."""
        width = draw.choice((16, 24) if large else (8, 8, 12, 16))
        growth = draw.choice((1, 1.5, 2, 2))
        stages = (min(round(width * growth**n), 48) for n in range(draw.choice((2, 2, 3))))
        return cls(
            channels=(width, *stages),
            depth=draw.choice((1, 1, 2)),
            stem_kernel=draw.choice((3, 3, 5)),
            pools_first=draw.random() < 0.5,
            inner=draw.choice((None, 0.25, 0.5, 1)),
            activation=draw.choice((nn.ReLU, nn.ReLU, nn.SiLU)),
            is_preactivated=draw.random() < 0.35,
        )

    def build(self, shape: Shape, outputs: int) -> nn.Sequential:
        """Build a new network of this architecture, for inputs of `shape` and `outputs` outputs."""
        pool = [nn.MaxPool2d(2)] if self.pools_first else []
        blocks = [
            nn.Sequential(*self._unit(shape[0], self.channels[0], self.stem_kernel, 2), *pool)
        ]
        for number, (inputs, width) in enumerate(pairwise(self.channels)):
            first = self._block(inputs, width, 2 if number or not self.pools_first else 1)
            others = (self._block(width, width, 1) for _ in range(self.depth - 1))
            blocks.append(nn.Sequential(first, *others))
        head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(self.channels[-1], outputs)
        return _channels_last(nn.Sequential(*blocks, nn.Sequential(self.activation(), *head)))

    def _block(self, inputs: int, width: int, stride: int) -> nn.Sequential:
        inner = max(round(width * (self.inner or 1)), 4)
        if self.inner:
            units = [(inputs, inner, 1, 1), (inner, inner, 3, stride), (inner, width, 1, 1)]
        else:
            units = [(inputs, width, 3, stride), (width, width, 3, 1)]
        layers = [layer for unit in units for layer in self._unit(*unit)][:-1]
        if self.is_preactivated:
            layers = [nn.BatchNorm2d(inputs), self.activation(), *layers]
        block = Residual(*layers) if (inputs, stride) == (width, 1) else nn.Sequential(*layers)
        return block if self.is_preactivated else nn.Sequential(block, self.activation())

    def _unit(self, inputs: int, width: int, kernel: int, stride: int) -> list[nn.Module]:
        conv = nn.Conv2d(inputs, width, kernel, stride, kernel // 2, bias=False)
        return [conv, nn.BatchNorm2d(width), self.activation()]


def _channels_last(net: nn.Sequential) -> nn.Sequential:
    """Convert a CNN to channels-last memory format, unless it has a strided 1×1 convolution.

    With few channels, PyTorch's backward pass of that corrupts memory on AVX2 processors.
    """
    convs = (each for each in net.modules() if isinstance(each, nn.Conv2d))
    if any(each.kernel_size == (1, 1) and each.stride != (1, 1) for each in convs):
        return net
    return net.to(memory_format=torch.channels_last)
