"""A classifier's head: the mean of each channel, then a linear layer."""

from collections.abc import Sequence

from torch import Tensor

from esper.kasmina.kernels.layout import new_in_lanes
from esper.kasmina.kernels.operators import dense, differentiable, launch, maps, operator


def _gradients(
    _wanted: Sequence[bool], d_y: Tensor, means: Tensor, x: Tensor, weight: Tensor, _bias: Tensor
) -> Sequence[Tensor]:
    return _head_backward(d_y, x, weight, means)


@differentiable(_gradients, tensors=3)
def head(x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Compute a classifier's logits: the mean of each channel, and then a linear layer."""
    batch, channels, _, _ = shape = x.shape
    classes = weight.size(0)
    found = x.new_empty(batch, classes), x.new_empty(channels, batch)
    given = maps(x, shape), dense(weight, classes, channels), dense(bias, classes)
    launch("head", (*shape, classes), *given, *found)
    return found


@operator
def _head_backward(
    d_y: Tensor, x: Tensor, weight: Tensor, means: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    shape, classes = x.shape, weight.size(0)
    found = new_in_lanes(x, shape), x.new_empty(weight.shape), x.new_empty(classes)
    launch("head_backward", (*shape, classes), d_y.contiguous(), means, weight.contiguous(), *found)
    return found
