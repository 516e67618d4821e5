"""Pooling of features, (B, C, H, W), in the forms that are quickest when channels come last."""

import torch
import torch.nn.functional as F
from torch import Tensor


def max_pool(h: Tensor) -> Tensor:
    """Halve the height and the width of (B, C, H, W) by max pooling."""
    if torch.is_grad_enabled() or torch.compiler.is_exporting() or h.size(2) % 2 or h.size(3) % 2:
        return F.max_pool2d(h, 2)
    # The same values several times faster, by not noting where each came from.
    rows = torch.maximum(h[:, :, ::2], h[:, :, 1::2])
    return torch.maximum(rows[..., ::2], rows[..., 1::2])


def channel_means(h: Tensor) -> Tensor:
    """Average (B, C, H, W) to (B, C), in a way that keeps the gradient channels-last."""
    return h.permute(0, 2, 3, 1).mean((1, 2))
