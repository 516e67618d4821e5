"""This module has the layers that both policy networks use, initialised as is usual for PPO."""

import math

import torch
from torch import Tensor, nn

from esper.tamiyo.features import SIZE_FEATURES
from esper.tamiyo.heads import PRIVILEGED_FEATURES


def linear(inputs: int, outputs: int, gain: float = math.sqrt(2)) -> nn.Linear:
    """Build a linear layer with orthogonal weights and a zero bias."""
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def lstm(size: int) -> nn.LSTM:
    """Build an LSTM with orthogonal weights and a forget-gate bias of 1."""
    layer = nn.LSTM(size, size, batch_first=True)
    weights = dict(layer.named_parameters())
    for name, weight in weights.items():
        (nn.init.orthogonal_ if name.startswith("weight") else nn.init.zeros_)(weight)
    nn.init.ones_(weights["bias_ih_l0"][size : 2 * size])  # the forget gate
    return layer


def value_head(size: int) -> nn.Sequential:
    """Build the critic's MLP, which maps `size` features and critic-only inputs to a value."""
    return nn.Sequential(linear(size + PRIVILEGED_FEATURES, size), nn.Tanh(), linear(size, 1, 1.0))


CLIP = 5.0
MIN_VARIANCE = 0.01  # so that a feature that has hardly varied is not blown up when it does


class RunningMeanStd(nn.Module):
    """This layer standardises each feature by its running mean and variance, and clips it."""

    mean: Tensor
    var: Tensor
    count: Tensor

    def __init__(self, size: int, has_offers: bool = False) -> None:
        super().__init__()
        self._has_offers = has_offers
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("var", torch.ones(size))
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))

    @property
    def spread(self) -> Tensor:
        """This is each input's running standard deviation, kept above 0, used to standardise it."""
        return (self.var + MIN_VARIANCE).sqrt()

    def forward(self, x: Tensor) -> Tensor:
        """Standardise and clip `x`, without updating the statistics."""
        scaled = ((x - self.mean) * (self.var + MIN_VARIANCE).rsqrt()).clamp(-CLIP, CLIP)
        if not self._has_offers:
            return scaled
        # An offer's zeros for what it has not measured would drown out the sizes that it shows.
        is_unmeasured = torch.arange(x.size(-1)) >= len(SIZE_FEATURES)
        return scaled.masked_fill(is_unmeasured & (x[..., :1] > 0), 0)

    def update(self, batch: Tensor) -> None:
        """Update the running mean and variance in place, from a batch of shape (N, size)."""
        self.count += len(batch)
        share = len(batch) / self.count
        shift = batch.mean(0) - self.mean
        self.var.lerp_(batch.var(0, correction=0), share).add_(share * (1 - share) * shift**2)
        self.mean += share * shift
