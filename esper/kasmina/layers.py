"""Layers that hosts and seeds share."""

from collections.abc import Callable
from typing import TypeVar

import torch.nn.functional as F
from torch import Tensor, nn

from esper.kasmina.sight import CAUSAL, Sight

M = TypeVar("M", bound=nn.Module)
Blueprint = Callable[[int], nn.Module]  # from a slot's width, a module that keeps its input's shape


class Residual(nn.Sequential):
    def forward(self, h: Tensor) -> Tensor:
        added = h
        for layer in self:
            added = layer(added)
        return h + added


class Sighted(nn.Module):
    """It mixes the positions of a sequence, so its `forward` also takes a `Sight`."""


class SightedResidual(Residual, Sighted):
    def forward(self, h: Tensor, sight: Sight = CAUSAL) -> Tensor:
        added = h
        for layer in self:
            added = layer(added, sight) if isinstance(layer, Sighted) else layer(added)
        return h + added


class Attention(Sighted):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, h: Tensor, sight: Sight = CAUSAL) -> Tensor:
        qkv = self.qkv(h).unflatten(2, (3, self.heads, -1))  # (B, T, 3, heads, width / heads)
        query, key, value = qkv.permute(2, 0, 3, 1, 4).unbind()
        if sight.masks or sight.past:
            key, value, visible = sight.keys(key, value)
            mixed = F.scaled_dot_product_attention(query, key, value, visible)
        else:
            mixed = F.scaled_dot_product_attention(query, key, value, is_causal=sight.causal)
        output: Tensor = self.out(mixed.transpose(1, 2).flatten(2))
        return output


def mlp(width: int, hidden: int) -> list[nn.Module]:
    return [nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width)]


def silent_at_first(branch: M) -> M:
    """Zero its last linear map, so that it starts as the identity."""
    *_, last = (module for module in branch.modules() if isinstance(module, nn.Linear))
    for parameter in last.parameters():
        nn.init.zeros_(parameter)
    return branch
