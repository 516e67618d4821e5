"""The blend whose weight is learned for each example, with its gate."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from esper.kasmina.kernels.layout import in_lanes, new_in_lanes
from esper.kasmina.kernels.operators import dense, differentiable, launch, maps, operator


def _gradients(
    _wanted: Sequence[bool], d_y: Tensor, kept: Tensor, *inputs: Any
) -> Sequence[Tensor]:
    h, s, weight, _, alpha = inputs
    return _gated_blend_backward(d_y, h, s, weight, kept, alpha)


@differentiable(_gradients, tensors=4)
def gated_blend(
    h: Tensor, s: Tensor, weight: Tensor, bias: Tensor, alpha: float
) -> tuple[Tensor, Tensor]:
    """Compute `h + alpha * sigmoid(linear(channel_means(h))) * (s - h)`."""
    batch, channels, _, _ = shape = h.shape
    found = new_in_lanes(h, shape), h.new_empty(channels + 1, batch)
    given = maps(h, shape), maps(s, shape), dense(weight, 1, channels), dense(bias, 1)
    launch("gated_blend", (*shape, alpha), *given, *found)
    return found


@operator
def _gated_blend_backward(
    d_y: Tensor, h: Tensor, s: Tensor, weight: Tensor, kept: Tensor, alpha: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    shape = h.shape
    d_h, d_s = new_in_lanes(h, shape), new_in_lanes(h, shape)
    found = d_h, d_s, h.new_empty(weight.shape), h.new_empty(1)
    given = in_lanes(d_y), in_lanes(h), in_lanes(s), weight.contiguous(), kept
    launch("gated_blend_backward", (*shape, alpha), *given, *found)
    return found
