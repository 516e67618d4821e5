"""The built-in seeds for tokens, (B, T, width). None lets a token see a later one."""

import math
from functools import partial

from torch import nn

from esper.kasmina.layers import Blueprint, CausalAttention, Residual, mlp


def _silent_at_first(*layers: nn.Module) -> nn.Module:
    """A residual branch whose last linear map is zero, so that it starts as the identity."""
    branch = Residual(*layers)
    *_, last = (module for module in branch.modules() if isinstance(module, nn.Linear))
    for parameter in last.parameters():
        nn.init.zeros_(parameter)
    return branch


def lora(width: int, rank: int) -> nn.Module:
    return _silent_at_first(
        nn.LayerNorm(width, elementwise_affine=False),  # a residual stream may have any scale
        nn.Linear(width, rank, bias=False),
        nn.Linear(rank, width, bias=False),
    )


def attention(width: int) -> nn.Module:
    return _silent_at_first(nn.LayerNorm(width), CausalAttention(width, math.gcd(width, 4)))


def feed_forward(width: int, factor: int) -> nn.Module:
    return _silent_at_first(nn.LayerNorm(width), *mlp(width, factor * width))


TRANSFORMER_BLUEPRINTS: dict[str, Blueprint] = {
    "norm": nn.LayerNorm,
    "lora": partial(lora, rank=8),
    "lora_large": partial(lora, rank=32),
    "attention": attention,
    "mlp_small": partial(feed_forward, factor=2),
    "mlp": partial(feed_forward, factor=4),
}
