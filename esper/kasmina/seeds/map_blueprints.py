"""This module has the built-in kinds of module (blueprints) to add to 1-D and 3-D CNNs.

They follow those for 2-D maps, but normalise each position by itself, since a batch norm would leak
padding and later positions into it.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from esper.kasmina.hosts.attention import AttentionContext
from esper.kasmina.hosts.layers import Blueprint, MixesPositions, MixingResidual, Residual

KERNELS = {1: 5, 3: 3}  # by the number of dimensions
WHOLE = AttentionContext(causal=False)


class ChannelNorm(nn.LayerNorm):
    """This layer norm normalises over the channels of a (batch, channels, ...) tensor."""

    def forward(self, h: Tensor) -> Tensor:
        """Normalise the channels at each position, and keep the input's shape."""
        return super().forward(h.movedim(1, -1)).movedim(-1, 1)


class SequenceConv(nn.Conv1d, MixesPositions):
    """This 1-D convolution keeps a sequence's length, and reads no later step in a causal model."""

    def forward(self, h: Tensor, context: AttentionContext = WHOLE) -> Tensor:
        """Convolve a sequence and keep its length, padding only on the left if it is causal."""
        reach = self.kernel_size[0] - 1
        return super().forward(F.pad(h, (reach, 0) if context.causal else (reach // 2, reach // 2)))


class SqueezeExcite(MixesPositions):
    """This squeeze-and-excite block rescales each channel, using running means if it is causal."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden = max(channels // 2, 8)
        self.excite = nn.Sequential(
            nn.Linear(channels, hidden), nn.ReLU(), nn.Linear(hidden, channels)
        )

    def forward(self, h: Tensor, context: AttentionContext = WHOLE) -> Tensor:
        """Return the features with each channel scaled by a learned gate from 0 to 2."""
        if context.causal:
            counts = torch.arange(1, h.size(2) + 1, device=h.device)
            means = (h.cumsum(2) / counts).to(h.dtype)
        else:
            means = h.mean(tuple(range(2, h.dim())), keepdim=True)
        scale: Tensor = 2 * self.excite(means.movedim(1, -1)).sigmoid()  # near 1 at first
        return h * scale.movedim(-1, 1)


def _filter(dims: int, inputs: int, outputs: int, groups: int = 1) -> nn.Module:
    conv = SequenceConv if dims == 1 else partial(nn.Conv3d, padding=KERNELS[3] // 2)
    return conv(inputs, outputs, KERNELS[dims], groups=groups)


def _conv(dims: int, inputs: int, outputs: int, pointwise: bool = False) -> list[nn.Module]:
    plain = nn.Conv1d if dims == 1 else nn.Conv3d
    conv = plain(inputs, outputs, 1) if pointwise else _filter(dims, inputs, outputs)
    return [conv, ChannelNorm(outputs), nn.ReLU()]


def depthwise(dims: int, channels: int) -> nn.Module:
    """Build a residual branch of a filter for each channel, and then a pointwise convolution."""
    spatial = _filter(dims, channels, channels, groups=channels)
    return MixingResidual(spatial, *_conv(dims, channels, channels, pointwise=True))


def bottleneck(dims: int, channels: int) -> nn.Module:
    """Build a residual branch that narrows to a quarter of the channels for its convolution."""
    narrow = max(channels // 4, 4)
    return MixingResidual(
        *_conv(dims, channels, narrow, pointwise=True),
        *_conv(dims, narrow, narrow),
        *_conv(dims, narrow, channels, pointwise=True),
    )


def conv_small(dims: int, channels: int) -> nn.Module:
    """Build a residual branch of one pointwise convolution."""
    return Residual(*_conv(dims, channels, channels, pointwise=True))


def conv_light(dims: int, channels: int) -> nn.Module:
    """Build a residual branch of one convolution."""
    return MixingResidual(*_conv(dims, channels, channels))


def conv_heavy(dims: int, channels: int) -> nn.Module:
    """Build a residual branch of two convolutions."""
    return MixingResidual(*_conv(dims, channels, channels), *_conv(dims, channels, channels))


def map_blueprints(dims: int) -> dict[str, Blueprint]:
    """Return the constructors, by name, of the modules that can be added to a 1-D or 3-D CNN."""
    convs: list[Callable[[int, int], nn.Module]]
    convs = [depthwise, bottleneck, conv_small, conv_light, conv_heavy]
    by_name: dict[str, Blueprint] = {conv.__name__: partial(conv, dims) for conv in convs}
    return {"norm": ChannelNorm, "attention": SqueezeExcite} | by_name
