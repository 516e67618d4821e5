"""This module has the built-in kinds of module (blueprints) that can be added to a 2-D CNN."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from esper.kasmina.hosts.layers import (
    Blueprint,
    Residual,
    cell_means,
    channel_means,
    silent_at_first,
)

_IS_OLD_TORCH = torch.__version__ < "2.14"


class BatchNorm(nn.modules.batchnorm._BatchNorm):
    """This is a batch norm for inputs of any rank, which also trains on one value per channel."""

    def forward(self, h: Tensor) -> Tensor:
        """Normalise the batch, by the running statistics if it has only one value per channel."""
        if self.training and h.numel() == self.num_features:
            return F.batch_norm(h, self.running_mean, self.running_var, self.weight, self.bias)
        return super().forward(h)

    def _check_input_dim(self, h: Tensor) -> None:
        pass


class SqueezeExcite(nn.Module):
    """This module scales each channel by a gate that it computes from all the channels' means."""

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
        """Return the feature maps with each channel scaled by a learned gate from 0 to 2."""
        scale: Tensor = 2 * self.excite(channel_means(h)).sigmoid()  # (B, C), near 1 at first
        return h * scale[:, :, None, None]


class SampleNorm(nn.GroupNorm):
    """This module normalises each example over all of its channels and positions together."""

    def __init__(self, channels: int) -> None:
        super().__init__(1, channels)

    def forward(self, h: Tensor) -> Tensor:
        """Normalise each example over all of its channels and positions."""
        return super().forward(safe_for_group_norm(h))


def safe_for_group_norm(h: Tensor) -> Tensor:
    """Return `h`, made contiguous where an older PyTorch's group norm would crash in backward."""
    may_crash = _IS_OLD_TORCH and torch.is_grad_enabled() and not h.requires_grad
    return h.contiguous() if may_crash else h


class ConvResidual(Residual):
    """This block adds to its input the result of convolution, batch norm and ReLU layers."""


class Depthwise(Residual):
    """This residual branch has a 3×3 filter for each channel, and then a 1×1 convolution."""

    def __init__(self, channels: int) -> None:
        spatial = nn.Conv2d(channels, channels, 3, padding=1, groups=channels, bias=False)
        super().__init__(spatial, *_conv(channels, channels, 1))


class GridDense(nn.Module):
    """This average-pools feature maps to 4×4, and adds a per-channel offset computed from that.

    That restores the spatial layout, which convolutions and a global average lose. It costs very
    little, and takes maps of any size.
    """

    CELLS = 4  # along each side

    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden = max(channels // 2, 8)
        self.dense = nn.Sequential(
            nn.Linear(self.CELLS**2 * channels, hidden, bias=False),
            BatchNorm(hidden, affine=False),  # at alpha 0, a scale would grow without bound
            nn.Linear(hidden, channels),
        )
        silent_at_first(self.dense)

    def forward(self, h: Tensor) -> Tensor:
        """Return the feature maps plus per-channel offsets, computed from a 4×4 average pool."""
        added: Tensor = self.dense(cell_means(h, self.CELLS))  # (B, C)
        return h + added[:, :, None, None]


def _conv(inputs: int, outputs: int, kernel: int) -> list[nn.Module]:
    # Not zero-initialised: behind a norm and a ReLU, zeros would never get a gradient.
    return [
        nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False),
        BatchNorm(outputs),
        nn.ReLU(inplace=True),
    ]


def bottleneck(channels: int) -> nn.Module:
    """Build a residual branch that narrows to a quarter of the channels for a 3×3 convolution."""
    narrow = max(channels // 4, 4)
    return ConvResidual(
        *_conv(channels, narrow, 1), *_conv(narrow, narrow, 3), *_conv(narrow, channels, 1)
    )


def conv_small(channels: int) -> nn.Module:
    """Build a residual branch of one 1×1 convolution."""
    return ConvResidual(*_conv(channels, channels, 1))


def conv_light(channels: int) -> nn.Module:
    """Build a residual branch of one 3×3 convolution."""
    return ConvResidual(*_conv(channels, channels, 3))


def conv_heavy(channels: int) -> nn.Module:
    """Build a residual branch of two 3×3 convolutions."""
    return ConvResidual(*_conv(channels, channels, 3), *_conv(channels, channels, 3))


CNN_BLUEPRINTS: dict[str, Blueprint] = {
    "norm": SampleNorm,
    "attention": SqueezeExcite,
    "depthwise": Depthwise,
    "bottleneck": bottleneck,
    "conv_small": conv_small,
    "conv_light": conv_light,
    "conv_heavy": conv_heavy,
    "grid_dense": GridDense,
}
