"""The built-in seeds for features, (B, width)."""

from functools import partial

from torch import nn

from esper.kasmina.layers import Blueprint, Residual, mlp, silent_at_first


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
