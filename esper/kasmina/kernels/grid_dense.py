"""Adds to every position what a small network makes of the means of a grid of cells."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, int64, nn

from esper.kasmina.kernels.batch_norm import RUNNING, BatchNorm, norm_inputs
from esper.kasmina.kernels.layout import in_lanes, new_in_lanes
from esper.kasmina.kernels.operators import checked, dense, differentiable, launch, maps, operator


def grid_dense(x: Tensor, cells: int, read: nn.Linear, norm: BatchNorm, write: nn.Linear) -> Tensor:
    """Compute `x + write(norm(read(cell_means(x))))`; `read` and `norm` have no bias or scale."""
    _, _, mean, variance, batches, momentum, eps = norm_inputs(norm)
    assert mean is not None and variance is not None
    weights = read.weight, write.weight, write.bias
    return _grid_dense(x, *weights, cells, mean, variance, batches, momentum, eps)


def _gradients(_wanted: Sequence[bool], d_y: Tensor, kept: Tensor, *inputs: Any) -> list[Tensor]:
    _, read, write, _, cells, _, _, batches, _, eps = inputs
    return _grid_dense_backward(d_y, read, write, kept, cells, batches is not None, eps)


@differentiable(_gradients, tensors=4, mutates=RUNNING)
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
