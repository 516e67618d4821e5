"""How a seed's output joins the host's features, and how its weight moves."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from esper.kasmina.pooling import channel_means
from esper.leyline.actions import AlphaCurve, BlendStyle


class SampleGate(nn.Module):
    """One learned number between 0 and 1 for each image, or for each token."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.score = nn.Linear(channels, 1)
        nn.init.zeros_(self.score.weight)
        nn.init.constant_(self.score.bias, 1.0)

    def forward(self, h: Tensor) -> Tensor:
        if h.dim() == 3:  # pooling over the tokens would let each see later ones
            return torch.sigmoid(self.score(h))  # (B, T, 1)
        return torch.sigmoid(self.score(channel_means(h)))[:, :, None, None]  # (B, 1, 1, 1)


def blend(style: BlendStyle, h: Tensor, s: Tensor, alpha: float, gate: nn.Module | None) -> Tensor:
    s = s.to(h.dtype)  # under autocast a norm answers in float32
    if style is BlendStyle.LINEAR_MULTIPLY:
        return torch.addcmul(h, h, torch.tanh(s - h), value=alpha)
    if style is BlendStyle.GATED_GATE:
        assert gate is not None
        return torch.addcmul(h, gate(h), s - h, value=alpha)
    return s if alpha == 1 else torch.lerp(h, s, alpha)


class _StraightThrough(torch.autograd.Function):
    # `h + (x - x.detach())` would do, until a seed overflows and passes its NaN to the host.
    @staticmethod
    def forward(ctx: Any, h: Tensor, unseen: Tensor) -> Tensor:
        return h.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, gradient


def straight_through(h: Tensor, unseen: Tensor) -> Tensor:
    """Exactly `h`, while `unseen` gets the gradient that it would get in `h`'s place."""
    output: Tensor = _StraightThrough.apply(h, unseen)
    return output


def first_curve(style: BlendStyle) -> AlphaCurve:
    return AlphaCurve.SIGMOID if style is BlendStyle.SIGMOID_ADD else AlphaCurve.LINEAR


@dataclass
class AlphaRamp:
    start: float = 0.0
    target: float = 0.0
    steps: int = 0
    curve: AlphaCurve = AlphaCurve.LINEAR
    elapsed: int = 0

    @property
    def settled(self) -> bool:
        return self.elapsed >= self.steps

    @property
    def alpha(self) -> float:
        if self.settled:
            return self.target
        return self.start + (self.target - self.start) * _ease(
            self.curve, self.elapsed / self.steps
        )


def _ease(curve: AlphaCurve, progress: float) -> float:
    if curve is AlphaCurve.COSINE:
        return (1 - math.cos(math.pi * progress)) / 2
    if curve is AlphaCurve.SIGMOID:  # a logistic curve, stretched to run from 0 to 1
        return (1 + math.tanh(6 * progress - 3) / math.tanh(3)) / 2
    return progress
