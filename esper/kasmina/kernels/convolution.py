"""This module runs a convolution, max pooling, batch norm, ReLU and a residual as one kernel."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, int64, nn

from esper.kasmina.kernels.layout import in_lanes, is_fused, new_in_lanes
from esper.kasmina.kernels.operators import checked, dense, differentiable, launch, maps, operator

BatchNorm = nn.modules.batchnorm._BatchNorm
# The shift, the scale, the running mean and variance, the count of batches, momentum and epsilon.
NormInputs = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None, float, float]
RUNNING = ("mean", "variance", "batches")
# Beyond these sizes, PyTorch is at least as fast, as measured on AVX2.
MOST_CHANNEL_PAIRS = 256 * 256
MOST_POINTWISE_WORK = 2**20  # pairs of channels × pixels
MOST_DEPTHWISE_WORK = 2**16  # likewise, since it runs as a full convolution


def norm_inputs(norm: BatchNorm) -> NormInputs:
    """Return a batch norm's tensors and settings, as arguments for a fused kernel.

    In evaluation mode the count of batches is None, so the operator only reads the statistics.
    """
    batches = norm.num_batches_tracked if norm.training else None
    assert norm.momentum is not None
    return (
        norm.bias,
        norm.weight,
        norm.running_mean,
        norm.running_var,
        batches,
        norm.momentum,
        norm.eps,
    )


def bias_inputs(bias: Tensor) -> NormInputs:
    """Return the arguments that make a fused kernel add a bias in place of a batch norm."""
    return bias, None, None, None, None, 0.0, 0.0


def checked_norm(
    channels: int,
    shift: Tensor,
    scale: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    batches: Tensor | None,
) -> list[Tensor | None]:
    """Check the shapes of a batch norm's tensors, and return them contiguous."""
    if scale is None or mean is None or variance is None:
        return [dense(shift, channels), None, None, None, None]
    values = [dense(each, channels) for each in (shift, scale, mean, variance)]
    return [*values, None if batches is None else checked(batches, (), int64)]


def serves(x: Tensor, *convs: nn.Conv2d) -> bool:
    """Tell whether the fused C++ kernel should run these convolutions on `x`, instead of PyTorch.

    It goes by shapes and not by timings, so that runs repeat.
    """
    return is_fused(x) and all(_suits(x, conv) for conv in convs)


def _suits(x: Tensor, conv: nn.Conv2d) -> bool:
    if conv._forward_hooks or conv._forward_pre_hooks:  # which a fused call would skip
        return False
    pairs, (_, _, height, width) = conv.in_channels * conv.out_channels, x.shape
    if conv.groups > 1:
        return pairs * height * width <= MOST_DEPTHWISE_WORK
    if conv.kernel_size == (1, 1):
        return pairs * height * width <= MOST_POINTWISE_WORK
    return pairs <= MOST_CHANNEL_PAIRS


def conv_unit(
    x: Tensor, weight: Tensor, norm: NormInputs, pools: bool = False, residual: Tensor | None = None
) -> Tensor:
    """Compute `residual + relu(norm(max_pool(conv(x))))`, with padding that keeps the size."""
    return _conv_unit(x, weight, residual, *norm, pools, torch.is_grad_enabled())


def _gradients(wanted: Sequence[bool], d_y: Tensor, kept: Tensor, *inputs: Any) -> Sequence[Tensor]:
    x, weight, _, shift, scale, _, _, batches, _, eps, pools, _ = inputs
    d_x, d_weight, d_shift, d_scale = _conv_unit_backward(
        d_y, x, weight, shift, scale, kept, pools, batches is not None, eps, wanted[0], wanted[1]
    )
    return d_x, d_weight, d_y, d_shift, d_scale


@differentiable(_gradients, tensors=5, mutates=RUNNING)
def _conv_unit(
    x: Tensor,
    weight: Tensor,
    residual: Tensor | None,
    shift: Tensor,
    scale: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    batches: Tensor | None,
    momentum: float,
    eps: float,
    pools: bool,
    keep: bool,  # what a backward pass needs
) -> tuple[Tensor, Tensor]:
    batch, inputs, height, width = given = x.shape
    outputs, _, side, _ = weight.shape
    shape = (batch, outputs, height // 2, width // 2) if pools else (batch, outputs, height, width)
    if 0 in shape or not inputs:
        raise RuntimeError(f"An input of shape {tuple(given)} is too small.")
    y = new_in_lanes(x, shape)
    kept = x.new_empty(y.numel() * (2 if pools else 1) + 2 * outputs if keep else 0)
    launch(
        "conv_unit",
        (*given, outputs, side, pools, momentum, eps),
        maps(x, given),
        _filters(checked(weight, (outputs, inputs, side | 1, side | 1))),
        None if residual is None else maps(residual, shape),
        *checked_norm(outputs, shift, scale, mean, variance, batches),
        y,
        kept,
    )
    return y, kept


@operator
def _conv_unit_backward(
    d_y: Tensor,
    x: Tensor,
    weight: Tensor,
    shift: Tensor,
    scale: Tensor | None,
    kept: Tensor,
    pools: bool,
    measured: bool,
    eps: float,
    for_x: bool,
    for_weight: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    if not kept.numel():
        raise RuntimeError("The forward pass kept nothing for a backward pass.")
    shape, (outputs, _, side, _), filters = x.shape, weight.shape, _filters(weight)
    d_x = new_in_lanes(x, shape) if for_x else x.new_empty(0)
    d_weight = torch.empty_like(filters) if for_weight else x.new_empty(0)
    found = d_x, d_weight, x.new_empty(outputs), x.new_empty(outputs)
    affine = shift.contiguous(), None if scale is None else scale.contiguous()
    numbers = *shape, outputs, side, pools, measured, eps
    launch(
        "conv_unit_backward", numbers, in_lanes(d_y), in_lanes(x), filters, *affine, kept, *found
    )
    return found


def _filters(weight: Tensor) -> Tensor:
    return weight.contiguous(memory_format=torch.channels_last)
