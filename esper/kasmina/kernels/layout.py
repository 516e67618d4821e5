"""This module lays tensors out with the batch axis innermost in memory, for the SIMD kernels.

A tensor *in lanes* has the shape (B, C, H, W), with strides that order its memory as (H, W, C, B).
A fused module runs its kernel only on such an input.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from esper.kasmina.kernels.library import why_unavailable

SMALLEST_BATCH = 16  # with fewer examples, so many lanes are empty that PyTorch is as quick
FULL_BATCH = 32  # its multiples need no padding, on any machine


def new_in_lanes(like: Tensor, shape: Sequence[int]) -> Tensor:
    """Allocate an uninitialised float32 (B, C, H, W) tensor with the batch innermost in memory."""
    return like.new_empty_strided(shape, _strides(*shape), dtype=torch.float32)


def in_lanes(h: Tensor) -> Tensor:
    """Return `h` with the batch innermost in memory, as the kernels need, copying if necessary."""
    return h if h.stride() == _strides(*h.shape) else new_in_lanes(h, h.shape).copy_(h)


def is_fused(h: Tensor) -> bool:
    """Tell whether the fused CPU kernels can run on this tensor, here and now.

    They cannot under a tracer, autocast or a FLOP counter.
    """
    return (
        not torch.compiler.is_compiling()
        and type(h) is Tensor
        and len(shape := h.shape) == 4
        and h.stride() == _strides(*shape)
        and shape[0] >= SMALLEST_BATCH
        and h.dtype is torch.float32
        and h.is_cpu
        and not torch.is_autocast_enabled("cpu")
        and not torch._C._is_tracing()
        and not torch._C._len_torch_dispatch_stack()
        and why_unavailable() is None
    )


def _strides(batch: int, channels: int, _height: int, width: int) -> tuple[int, ...]:
    return 1, batch, width * channels * batch, channels * batch
