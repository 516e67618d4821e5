"""Scales each channel by what a small network makes of all the channels' means."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from esper.kasmina.kernels.batch_norm import RUNNING, BatchNorm, checked_norm, norm_inputs
from esper.kasmina.kernels.layout import in_lanes, new_in_lanes
from esper.kasmina.kernels.operators import dense, differentiable, launch, maps, operator


def squeeze_excite(x: Tensor, norm: BatchNorm, squeeze: nn.Linear, expand: nn.Linear) -> Tensor:
    """Compute `x * 2 * sigmoid(expand(relu(squeeze(norm(channel_means(x))))))`."""
    return _squeeze_excite(
        x, squeeze.weight, squeeze.bias, expand.weight, expand.bias, *norm_inputs(norm)
    )


def _gradients(_wanted: Sequence[bool], d_y: Tensor, kept: Tensor, *inputs: Any) -> list[Tensor]:
    x, *parameters, _, _, batches, _, eps = inputs
    return _squeeze_excite_backward(d_y, x, parameters, kept, batches is not None, eps)


@differentiable(_gradients, tensors=7, mutates=RUNNING)
def _squeeze_excite(
    x: Tensor,
    squeeze: Tensor,
    squeeze_bias: Tensor,
    expand: Tensor,
    expand_bias: Tensor,
    shift: Tensor,
    scale: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    batches: Tensor | None,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor]:
    if scale is None or mean is None or variance is None:
        raise RuntimeError("The norm needs a scale and running statistics.")
    batch, channels, _, _ = shape = x.shape
    hidden = squeeze.size(0)
    found = new_in_lanes(x, shape), x.new_empty((batch + 2) * channels)
    launch(
        "squeeze_excite",
        (*shape, hidden, momentum, eps),
        maps(x, shape),
        dense(squeeze, hidden, channels),
        dense(squeeze_bias, hidden),
        dense(expand, channels, hidden),
        dense(expand_bias, channels),
        *checked_norm(channels, shift, scale, mean, variance, batches),
        *found,
    )
    return found


@operator
def _squeeze_excite_backward(
    d_y: Tensor, x: Tensor, parameters: list[Tensor], kept: Tensor, measured: bool, eps: float
) -> list[Tensor]:
    found = [new_in_lanes(x, x.shape), *[x.new_empty(each.shape) for each in parameters]]
    given = in_lanes(d_y), in_lanes(x), *[each.contiguous() for each in parameters], kept
    numbers = *x.shape, parameters[0].size(0), measured, eps
    launch("squeeze_excite_backward", numbers, *given, *found)
    return found
