"""GroupNorm with one group."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from esper.kasmina.kernels.layout import in_lanes, new_in_lanes
from esper.kasmina.kernels.operators import dense, differentiable, launch, maps, operator


def _gradients(
    _wanted: Sequence[bool], d_y: Tensor, kept: Tensor, *inputs: Any
) -> Sequence[Tensor]:
    x, scale, _, _ = inputs
    return _group_norm_backward(d_y, x, scale, kept)


@differentiable(_gradients, tensors=3)
def group_norm(x: Tensor, scale: Tensor, shift: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Compute a group norm with one group."""
    batch, channels, _, _ = shape = x.shape
    found = new_in_lanes(x, shape), x.new_empty(2, batch)
    given = maps(x, shape), dense(scale, channels), dense(shift, channels)
    launch("group_norm", (*shape, eps), *given, *found)
    return found


@operator
def _group_norm_backward(
    d_y: Tensor, x: Tensor, scale: Tensor, kept: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    _, channels, _, _ = shape = x.shape
    found = new_in_lanes(x, shape), x.new_empty(channels), x.new_empty(channels)
    launch(
        "group_norm_backward", shape, in_lanes(d_y), in_lanes(x), scale.contiguous(), kept, *found
    )
    return found
