"""Features in lanes: (B, C, H, W) as ever, but strided so that memory is (H, W, C, B).

A module runs its fused kernel when its input is laid out so. There is no other switch.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from esper.kasmina.kernels.library import why_unavailable

SMALLEST_BATCH = 16  # with fewer examples, so many lanes are empty that PyTorch is as quick
FULL_BATCH = 32  # its multiples need no padding, on any machine


def new_in_lanes(like: Tensor, shape: Sequence[int]) -> Tensor:
    return like.new_empty_strided(shape, _strides(*shape), dtype=torch.float32)


def in_lanes(h: Tensor) -> Tensor:
    """`h` itself if it is laid out so, or else a copy, through which gradients pass."""
    return h if h.stride() == _strides(*h.shape) else new_in_lanes(h, h.shape).copy_(h)


def is_fused(h: Tensor) -> bool:
    """Whether `h` is for the kernels. Whatever traces, casts or counts operators gets PyTorch's."""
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
