"""Layers with the initial weights that PPO does best from."""

import math

from torch import nn

from esper.tamiyo.heads import PRIVILEGED_FEATURES


def linear(inputs: int, outputs: int, gain: float = math.sqrt(2)) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def lstm(size: int) -> nn.LSTM:
    layer = nn.LSTM(size, size, batch_first=True)
    weights = dict(layer.named_parameters())
    for name, weight in weights.items():
        (nn.init.orthogonal_ if name.startswith("weight") else nn.init.zeros_)(weight)
    nn.init.ones_(weights["bias_ih_l0"][size : 2 * size])  # the forget gate
    return layer


def value_head(size: int) -> nn.Sequential:
    return nn.Sequential(linear(size + PRIVILEGED_FEATURES, size), nn.Tanh(), linear(size, 1, 1.0))
