"""The built-in seeds for feature maps, (B, C, H, W)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from esper.kasmina.kernels.batch_norm import norm_inputs
from esper.kasmina.kernels.convolution import conv_unit, serves
from esper.kasmina.kernels.grid_dense import grid_dense
from esper.kasmina.kernels.group_norm import group_norm
from esper.kasmina.kernels.layout import is_fused
from esper.kasmina.kernels.squeeze_excite import squeeze_excite
from esper.kasmina.layers import Blueprint, Residual, silent_at_first
from esper.kasmina.pooling import channel_means


class BatchNorm(nn.modules.batchnorm._BatchNorm):
    """Over (B, C, ...). A loader's last batch may hold one value, which has no statistics."""

    def forward(self, h: Tensor) -> Tensor:
        if self.training and h.numel() == self.num_features:
            return F.batch_norm(h, self.running_mean, self.running_var, self.weight, self.bias)
        return super().forward(h)

    def _check_input_dim(self, h: Tensor) -> None:
        pass


class SqueezeExcite(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden = max(channels // 2, 8)
        self.excite = nn.Sequential(
            BatchNorm(channels),  # channel means differ too little between images to learn from
            nn.Linear(channels, hidden),
            nn.ReLU(),
            nn.Linear(hidden, channels),
        )

    def forward(self, h: Tensor) -> Tensor:
        if is_fused(h):
            layers: list[Any] = list(self.excite)
            return squeeze_excite(h, layers[0], layers[1], layers[3])
        scale: Tensor = 2 * self.excite(channel_means(h)).sigmoid()  # (B, C), near 1 at first
        return h * scale[:, :, None, None]


class SampleNorm(nn.GroupNorm):
    """Normalises each example, over all its channels together."""

    def __init__(self, channels: int) -> None:
        super().__init__(1, channels)

    def forward(self, h: Tensor) -> Tensor:
        if torch.is_grad_enabled() and not h.requires_grad and not is_fused(h):
            h = h.contiguous()  # with channels last, PyTorch 2.9 would crash in the backward pass
        return (
            group_norm(h, self.weight, self.bias, self.eps) if is_fused(h) else super().forward(h)
        )


class ConvResidual(Residual):
    """Of layers in threes, as `_conv` makes them."""

    def forward(self, h: Tensor) -> Tensor:
        layers: list[Any] = list(self)
        convs, norms, added = layers[::3], layers[1::3], h
        if not serves(h, *convs):
            return super().forward(h)
        for conv, norm in zip(convs, norms, strict=True):
            residual = h if conv is convs[-1] else None
            added = conv_unit(added, conv.weight, norm_inputs(norm), residual=residual)
        return added


class Depthwise(Residual):
    """A 3×3 filter for each channel, and then a 1×1 convolution."""

    def __init__(self, channels: int) -> None:
        spatial = nn.Conv2d(channels, channels, 3, padding=1, groups=channels, bias=False)
        super().__init__(spatial, *_conv(channels, channels, 1))

    def forward(self, h: Tensor) -> Tensor:
        layers: list[Any] = list(self)
        spatial, mixing, norm, _ = layers
        if not serves(h, spatial, mixing):
            return super().forward(h)
        merged = mixing.weight * spatial.weight.transpose(0, 1)  # the two as one 3×3 convolution
        return conv_unit(h, merged, norm_inputs(norm), residual=h)


class GridDense(nn.Module):
    """Tells every position what lies where, which convolutions and a global average lose.

    It reads the means of a grid of cells, so it costs next to nothing, and takes any size of map.
    """

    CELLS = 4  # along each side

    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden = max(channels // 2, 8)
        self.dense = nn.Sequential(
            nn.Linear(self.CELLS**2 * channels, hidden, bias=False),
            BatchNorm(hidden, affine=False),  # while unseen, a scale here would grow without bound
            nn.Linear(hidden, channels),
        )
        silent_at_first(self.dense)

    def forward(self, h: Tensor) -> Tensor:
        if is_fused(h):
            layers: list[Any] = list(self.dense)
            return grid_dense(h, self.CELLS, *layers)
        # Products, since adaptive pooling is neither deterministic on a GPU nor exported to ONNX.
        rows, columns = (self._cell_means(h, axis) for axis in (2, 3))
        means = (rows[:, None, :, None] * columns[:, None]).reshape(self.CELLS**2, -1)
        cells = means @ h.permute(2, 3, 1, 0).flatten(2).flatten(0, 1)
        added: Tensor = self.dense(cells.view(-1, h.size(0)).T)  # (B, C)
        return h + added[:, :, None, None]

    def _cell_means(self, h: Tensor, axis: int) -> Tensor:
        """(CELLS, the length of that axis). A cell that is left empty reads 0."""
        cell = torch.arange(h.size(axis), device=h.device) * self.CELLS // h.size(axis)
        inside = (cell == torch.arange(self.CELLS, device=h.device)[:, None]).to(h.dtype)
        return inside / inside.sum(1, keepdim=True).clamp(min=1)


def _conv(inputs: int, outputs: int, kernel: int) -> list[nn.Module]:
    # Not zero-initialised: behind a norm and a ReLU, zeros would never get a gradient.
    return [
        nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False),
        BatchNorm(outputs),
        nn.ReLU(inplace=True),
    ]


def norm(channels: int) -> nn.Module:
    return SampleNorm(channels)


def bottleneck(channels: int) -> nn.Module:
    narrow = max(channels // 4, 4)
    return ConvResidual(
        *_conv(channels, narrow, 1), *_conv(narrow, narrow, 3), *_conv(narrow, channels, 1)
    )


def conv_small(channels: int) -> nn.Module:
    return ConvResidual(*_conv(channels, channels, 1))


def conv_light(channels: int) -> nn.Module:
    return ConvResidual(*_conv(channels, channels, 3))


def conv_heavy(channels: int) -> nn.Module:
    return ConvResidual(*_conv(channels, channels, 3), *_conv(channels, channels, 3))


CNN_BLUEPRINTS: dict[str, Blueprint] = {
    "norm": norm,
    "attention": SqueezeExcite,
    "depthwise": Depthwise,
    "bottleneck": bottleneck,
    "conv_small": conv_small,
    "conv_light": conv_light,
    "conv_heavy": conv_heavy,
    "grid_dense": GridDense,
}
