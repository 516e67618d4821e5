"""This module has the built-in kinds of module (blueprints) to add to transformers and MLPs."""

import math
from functools import partial

from torch import nn

from esper.kasmina.hosts.layers import (
    Attention,
    Blueprint,
    MixingResidual,
    Residual,
    mlp,
    silent_at_first,
)


def lora(width: int, rank: int) -> nn.Module:
    """Build a residual low-rank linear map, after a layer norm."""
    norm = nn.LayerNorm(width, elementwise_affine=False)  # a residual stream may have any scale
    maps = nn.Linear(width, rank, bias=False), nn.Linear(rank, width, bias=False)
    return silent_at_first(Residual(norm, *maps))


def attention(width: int) -> nn.Module:
    """Build a residual self-attention layer, after a layer norm."""
    heads = math.gcd(width, 4)
    return silent_at_first(MixingResidual(nn.LayerNorm(width), Attention(width, heads)))


def feed_forward(width: int, factor: int) -> nn.Module:
    """Build a residual MLP that is `factor` times as wide as its input, after a layer norm."""
    return silent_at_first(Residual(nn.LayerNorm(width), *mlp(width, factor * width)))


TRANSFORMER_BLUEPRINTS: dict[str, Blueprint] = {
    "norm": nn.LayerNorm,
    "lora": partial(lora, rank=8),
    "lora_large": partial(lora, rank=32),
    "attention": attention,
    "mlp_small": partial(feed_forward, factor=2),
    "mlp": partial(feed_forward, factor=4),
}


def hidden_layer(width: int, factor: float) -> nn.Module:
    """Build a residual MLP whose hidden layer is `factor` times as wide as its input."""
    # It has no norm, since the mean and scale of a few features carry much of their information.
    return silent_at_first(Residual(*mlp(width, max(int(factor * width), 4))))


MLP_BLUEPRINTS: dict[str, Blueprint] = {
    "norm": nn.LayerNorm,
    "bottleneck": partial(hidden_layer, factor=0.25),
    "mlp_small": partial(hidden_layer, factor=2),
    "mlp": partial(hidden_layer, factor=4),
}
