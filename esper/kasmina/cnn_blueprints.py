"""The built-in seeds for feature maps, (B, C, H, W)."""

import torch.nn.functional as F
from torch import Tensor, nn

from esper.kasmina.layers import Blueprint, Residual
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
        scale: Tensor = 2 * self.excite(channel_means(h)).sigmoid()  # (B, C), near 1 at first
        return h * scale[:, :, None, None]


def _conv(inputs: int, outputs: int, kernel: int) -> list[nn.Module]:
    # Not zero-initialised: behind a norm and a ReLU, zeros would never get a gradient.
    return [
        nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False),
        BatchNorm(outputs),
        nn.ReLU(inplace=True),
    ]


def norm(channels: int) -> nn.Module:
    return nn.GroupNorm(1, channels)


def depthwise(channels: int) -> nn.Module:
    spatial = nn.Conv2d(channels, channels, 3, padding=1, groups=channels, bias=False)
    return Residual(spatial, *_conv(channels, channels, 1))


def bottleneck(channels: int) -> nn.Module:
    narrow = max(channels // 4, 4)
    return Residual(
        *_conv(channels, narrow, 1), *_conv(narrow, narrow, 3), *_conv(narrow, channels, 1)
    )


def conv_small(channels: int) -> nn.Module:
    return Residual(*_conv(channels, channels, 1))


def conv_light(channels: int) -> nn.Module:
    return Residual(*_conv(channels, channels, 3))


def conv_heavy(channels: int) -> nn.Module:
    return Residual(*_conv(channels, channels, 3), *_conv(channels, channels, 3))


CNN_BLUEPRINTS: dict[str, Blueprint] = {
    "norm": norm,
    "attention": SqueezeExcite,
    "depthwise": depthwise,
    "bottleneck": bottleneck,
    "conv_small": conv_small,
    "conv_light": conv_light,
    "conv_heavy": conv_heavy,
}
