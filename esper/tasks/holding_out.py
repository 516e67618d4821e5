"""Cutting a validation or a test split from labelled examples."""

import torch
from torch import Tensor

from esper.errors import ConfigError

HELD_OUT_SHARE, MOST_HELD_OUT = 0.15, 5000


def held_out_size(count: int) -> int:
    return min(max(1, round(HELD_OUT_SHARE * count)), MOST_HELD_OUT)


def stratified(labels: Tensor, size: int, split: str) -> Tensor:
    """A mask of about `size` of the shuffled labels: each class's share, but never all of one."""
    if size >= len(labels):
        raise ConfigError(f"task.val_size must be under {len(labels):,}; got {size:,}.")
    held = torch.zeros(len(labels), dtype=torch.bool)
    for members in labels.argsort(stable=True).split(labels.bincount().tolist()):
        share = max(1, round(len(members) * size / len(labels)))
        held[members[: min(share, len(members) - 1)]] = True
    if not held.any():
        raise ConfigError(f"There are too few examples for a {split} split. A class needs three.")
    return held
