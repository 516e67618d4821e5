"""This module calls the C++ kernels of modules that can be added to a CNN, such as group norm."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, int64, nn

from esper.kasmina.kernels.convolution import RUNNING, BatchNorm, checked_norm, norm_inputs
from esper.kasmina.kernels.layout import in_lanes, new_in_lanes
from esper.kasmina.kernels.operators import checked, dense, differentiable, launch, maps, operator


def squeeze_excite(x: Tensor, norm: BatchNorm, squeeze: nn.Linear, expand: nn.Linear) -> Tensor:
    """Compute `x * 2 * sigmoid(expand(relu(squeeze(norm(channel_means(x))))))`."""
    return _squeeze_excite(
        x, squeeze.weight, squeeze.bias, expand.weight, expand.bias, *norm_inputs(norm)
    )


def _squeeze_excite_gradients(
    _wanted: Sequence[bool], d_y: Tensor, kept: Tensor, *inputs: Any
) -> list[Tensor]:
    x, *parameters, _, _, batches, _, eps = inputs
    return _squeeze_excite_backward(d_y, x, parameters, kept, batches is not None, eps)


@differentiable(_squeeze_excite_gradients, tensors=7, mutates=RUNNING)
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


def _group_norm_gradients(
    _wanted: Sequence[bool], d_y: Tensor, kept: Tensor, *inputs: Any
) -> Sequence[Tensor]:
    x, scale, _, _ = inputs
    return _group_norm_backward(d_y, x, scale, kept)


@differentiable(_group_norm_gradients, tensors=3)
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


def grid_dense(x: Tensor, cells: int, read: nn.Linear, norm: BatchNorm, write: nn.Linear) -> Tensor:
    """Return `x` plus per-channel offsets, which two linear layers compute from `x` average-pooled.

    That is `x + write(norm(read(cell_means(x))))`; `read` and `norm` have no bias or scale.
    """
    _, _, mean, variance, batches, momentum, eps = norm_inputs(norm)
    assert mean is not None and variance is not None
    weights = read.weight, write.weight, write.bias
    return _grid_dense(x, *weights, cells, mean, variance, batches, momentum, eps)


def _grid_dense_gradients(
    _wanted: Sequence[bool], d_y: Tensor, kept: Tensor, *inputs: Any
) -> list[Tensor]:
    _, read, write, _, cells, _, _, batches, _, eps = inputs
    return _grid_dense_backward(d_y, read, write, kept, cells, batches is not None, eps)


@differentiable(_grid_dense_gradients, tensors=4, mutates=RUNNING)
def _grid_dense(
    x: Tensor,
    read: Tensor,
    write: Tensor,
    write_bias: Tensor,
    cells: int,
    mean: Tensor,
    variance: Tensor,
    batches: Tensor | None,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor]:
    batch, channels, _, _ = shape = x.shape
    hidden, means = read.size(0), cells**2 * channels
    found = new_in_lanes(x, shape), x.new_empty(batch * means + 2 * hidden)
    launch(
        "grid_dense",
        (*shape, cells, hidden, momentum, eps),
        maps(x, shape),
        dense(read, hidden, means),
        dense(write, channels, hidden),
        dense(write_bias, channels),
        dense(mean, hidden),
        dense(variance, hidden),
        None if batches is None else checked(batches, (), int64),
        *found,
    )
    return found


@operator
def _grid_dense_backward(
    d_y: Tensor, read: Tensor, write: Tensor, kept: Tensor, cells: int, measured: bool, eps: float
) -> list[Tensor]:
    shape, sizes = d_y.shape, (read.shape, write.shape, write.shape[:1])
    found = [new_in_lanes(d_y, shape), *[d_y.new_empty(each) for each in sizes]]
    given = in_lanes(d_y), read.contiguous(), write.contiguous(), kept
    launch("grid_dense_backward", (*shape, cells, read.size(0), measured, eps), *given, *found)
    return found


def _gated_blend_gradients(
    _wanted: Sequence[bool], d_y: Tensor, kept: Tensor, *inputs: Any
) -> Sequence[Tensor]:
    h, s, weight, _, alpha = inputs
    return _gated_blend_backward(d_y, h, s, weight, kept, alpha)


@differentiable(_gated_blend_gradients, tensors=4)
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
