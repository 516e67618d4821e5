"""Keeps each feature near mean 0 and spread 1."""

import torch
from torch import Tensor, nn

CLIP = 5.0
MIN_VARIANCE = 0.01  # so that a feature that has hardly varied is not blown up when it does


class RunningMeanStd(nn.Module):
    mean: Tensor
    var: Tensor
    count: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("var", torch.ones(size))
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))

    @property
    def spread(self) -> Tensor:
        return (self.var + MIN_VARIANCE).sqrt()

    def forward(self, x: Tensor) -> Tensor:
        return ((x - self.mean) * (self.var + MIN_VARIANCE).rsqrt()).clamp(-CLIP, CLIP)

    def update(self, batch: Tensor) -> None:
        """Take in `batch`, (N, size)."""
        self.count += len(batch)
        share = len(batch) / self.count
        shift = batch.mean(0) - self.mean
        self.var.lerp_(batch.var(0, correction=0), share).add_(share * (1 - share) * shift**2)
        self.mean += share * shift
