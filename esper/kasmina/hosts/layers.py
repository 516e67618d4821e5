"""This module has residual, attention and pooling layers, the building blocks of Esper's models."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import handle_torch_function

from esper.kasmina.hosts.attention import CAUSAL, AttentionContext

M = TypeVar("M", bound=nn.Module)
P = ParamSpec("P")
Blueprint = Callable[[int], nn.Module]  # from a slot's width, a module that keeps its input's shape


class Residual(nn.Sequential):
    """This runs its layers in turn, and adds their result to its input."""

    def forward(self, h: Tensor) -> Tensor:
        """Return the input plus the result of running the layers on it."""
        added = h
        for layer in self:
            added = layer(added)
        return h + added


class MixesPositions(nn.Module):
    """This is the base class of layers that mix tokens, and so take attention masks and a cache."""


class MixingResidual(Residual, MixesPositions):
    """This residual branch passes attention masks and a cache on to the layers that take them."""

    def forward(self, h: Tensor, context: AttentionContext = CAUSAL) -> Tensor:
        """Return the input plus the layers' result, passing masks to the layers that take them."""
        added = h
        for layer in self:
            added = layer(added, context) if isinstance(layer, MixesPositions) else layer(added)
        return h + added


class Attention(MixesPositions):
    """This is multi-head self-attention, with optional masks and a key-value cache."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, h: Tensor, context: AttentionContext = CAUSAL) -> Tensor:
        """Return self-attention over (B, T, width) tokens, under the context's masks and cache."""
        qkv = self.qkv(h).unflatten(2, (3, self.heads, -1))  # (B, T, 3, heads, width / heads)
        query, key, value = qkv.permute(2, 0, 3, 1, 4).unbind()
        if context.masks or context.past:
            key, value, visible = context.keys(key, value)
            mixed = F.scaled_dot_product_attention(query, key, value, visible)
        else:
            mixed = F.scaled_dot_product_attention(query, key, value, is_causal=context.causal)
        output: Tensor = self.out(mixed.transpose(1, 2).flatten(2))
        return output


def mlp(width: int, hidden: int) -> list[nn.Module]:
    """Return the layers of an MLP with one hidden layer."""
    return [nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width)]


def silent_at_first(branch: M) -> M:
    """Zero a residual branch's last linear layer, so that the branch starts as the identity."""
    *_, last = (module for module in branch.modules() if isinstance(module, nn.Linear))
    for parameter in last.parameters():
        nn.init.zeros_(parameter)
    return branch


def overridable(function: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """Let the fused kernels serve a function in their own way, if it is called on their maps.

    Tracers and other tensor subclasses still see the operators that it is made of.
    """

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> Tensor:
        if hasattr(type(args[0]), "serves_layers"):
            return handle_torch_function(call, args[:1], *args, **kwargs)
        return function(*args, **kwargs)

    return call


@overridable
def max_pool(h: Tensor) -> Tensor:
    """Halve the height and the width of (B, C, H, W) by max pooling."""
    if torch.is_grad_enabled() or torch.compiler.is_exporting() or h.size(2) % 2 or h.size(3) % 2:
        return F.max_pool2d(h, 2)
    # The same values several times faster, by not noting where each came from.
    rows = torch.maximum(h[:, :, ::2], h[:, :, 1::2])
    return torch.maximum(rows[..., ::2], rows[..., 1::2])


@overridable
def channel_means(h: Tensor) -> Tensor:
    """Average (B, C, H, W) to (B, C), in a way that keeps the gradient channels-last."""
    return h.permute(0, 2, 3, 1).mean((1, 2))


@overridable
def cell_means(h: Tensor, cells: int) -> Tensor:
    """Average (B, C, H, W) over a grid of `cells` × `cells`, to (B, cells × cells × C)."""
    # Products, since adaptive pooling is neither deterministic on a GPU nor exported to ONNX.
    rows, columns = (_averaging_matrix(h, axis, cells) for axis in (2, 3))
    means = (rows[:, None, :, None] * columns[:, None]).reshape(cells**2, -1)
    return (means @ h.permute(2, 3, 1, 0).flatten(2).flatten(0, 1)).view(-1, h.size(0)).T


def _averaging_matrix(h: Tensor, axis: int, cells: int) -> Tensor:
    """Return the matrix that average-pools one spatial axis of `h` down to `cells` values."""
    cell = torch.arange(h.size(axis), device=h.device) * cells // h.size(axis)
    inside = (cell == torch.arange(cells, device=h.device)[:, None]).to(h.dtype)
    return inside / inside.sum(1, keepdim=True).clamp(min=1)
