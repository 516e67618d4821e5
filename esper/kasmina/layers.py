"""Layers that hosts and seeds share."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor, nn

Blueprint = Callable[[int], nn.Module]  # from a slot's width, a module that keeps its input's shape


class Residual(nn.Sequential):
    def forward(self, h: Tensor) -> Tensor:
        added = h
        for layer in self:
            added = layer(added)
        return h + added


class CausalAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, h: Tensor) -> Tensor:
        qkv = self.qkv(h).unflatten(2, (3, self.heads, -1))  # (B, T, 3, heads, width / heads)
        query, key, value = qkv.permute(2, 0, 3, 1, 4).unbind()
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        output: Tensor = self.out(mixed.transpose(1, 2).flatten(2))
        return output


def mlp(width: int, hidden: int) -> list[nn.Module]:
    return [nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width)]
