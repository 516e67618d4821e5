"""How a seed's output joins the host's features."""

from typing import Any

import torch
from torch import Tensor, nn

from esper.kasmina.pooling import channel_means
from esper.leyline.actions import BlendStyle


class SampleGate(nn.Module):
    """This gate gives a learned weight from 0 to 1 for each image, or else for each position."""

    def __init__(self, channels: int, axis: int = -1) -> None:
        """Build a gate for features whose channels are on `axis`."""
        super().__init__()
        self.axis = axis
        self.score = nn.Linear(channels, 1)
        nn.init.zeros_(self.score.weight)
        nn.init.constant_(self.score.bias, 1.0)

    def forward(self, h: Tensor) -> Tensor:
        if h.dim() != 4:  # pooling over a sequence would read its padding, and its later positions
            return torch.sigmoid(self.score(h.movedim(self.axis, -1))).movedim(-1, self.axis)
        return torch.sigmoid(self.score(channel_means(h)))[:, :, None, None]  # (B, 1, 1, 1)


def blend(style: BlendStyle, h: Tensor, s: Tensor, alpha: float, gate: nn.Module | None) -> Tensor:
    """Mix a seed's output `s` into the host's features `h`, with the weight `alpha`."""
    s = s.to(h.dtype)  # under autocast, a norm returns float32
    if style is BlendStyle.LINEAR_MULTIPLY:
        return torch.addcmul(h, h, torch.tanh(s - h), value=alpha)
    if style is BlendStyle.GATED_GATE:
        assert gate is not None
        return torch.addcmul(h, gate(h), s - h, value=alpha)
    return s if alpha == 1 else torch.lerp(h, s, alpha)


class _StraightThrough(torch.autograd.Function):
    """This passes on its first input, and gives the gradient to both inputs."""

    # `h + (x - x.detach())` would pass a diverged seed's NaN on to the host.
    @staticmethod
    def forward(ctx: Any, h: Tensor, unseen: Tensor) -> Tensor:
        return h.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, gradient


def straight_through(h: Tensor, unseen: Tensor) -> Tensor:
    """Return `h` unchanged, and give `unseen` the same gradient as `h` in the backward pass."""
    output: Tensor = _StraightThrough.apply(h, unseen)
    return output
