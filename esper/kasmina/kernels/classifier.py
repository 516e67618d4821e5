"""This module calls the C++ kernels for image batching, a classifier's head and cross-entropy."""

from collections.abc import Sequence

import torch
from torch import Tensor

from esper.kasmina.kernels.layout import new_in_lanes
from esper.kasmina.kernels.operators import checked, dense, differentiable, launch, maps, operator

KERNELS = {torch.uint8: "gather_bytes", torch.float32: "gather_floats"}


def _head_gradients(
    _wanted: Sequence[bool], d_y: Tensor, means: Tensor, x: Tensor, weight: Tensor, _bias: Tensor
) -> Sequence[Tensor]:
    return _head_backward(d_y, x, weight, means)


@differentiable(_head_gradients, tensors=3)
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


def _loss_gradients(
    _wanted: Sequence[bool], d_y: Tensor, d_logits: Tensor, *_: Tensor
) -> list[Tensor]:
    return [d_logits * d_y]


@differentiable(_loss_gradients, tensors=1)
def cross_entropy(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean cross-entropy loss of logits against class labels, using a C++ kernel."""
    found = logits.new_empty(()), logits.new_empty(logits.shape)
    launch("cross_entropy", logits.shape, *_inputs(logits, targets), *found)
    return found


@operator
def tally(logits: Tensor, targets: Tensor) -> Tensor:
    """Return a batch's summed cross-entropy, 100 × its count of right predictions, and its size."""
    sums = logits.new_empty(3, dtype=torch.float64)
    launch("tally", logits.shape, *_inputs(logits, targets), sums)
    return sums


def _inputs(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    batch, classes = logits.shape
    return dense(logits, batch, classes), checked(targets, (batch,), torch.int64).contiguous()


@operator
def gather(
    pixels: Tensor, index: Tensor, offsets: Tensor, mirrored: Tensor, mean: float, std: float
) -> Tensor:
    """Return a batch of the images at `index`, shifted, mirrored and normalised for training.

    `pixels` is (N, H, W, C), `index` and `mirrored` are (B,), and `offsets` is (B, 2).
    """
    (count, height, width, channels), batch = pixels.shape, index.size(0)
    shape = batch, channels, height, width
    images = new_in_lanes(index, shape)
    checked(index, (batch,), torch.int64)
    checked(offsets, (batch, 2), torch.int64)
    checked(mirrored, (batch,), torch.bool)
    given = [each.contiguous() for each in (pixels, index, offsets, mirrored)]
    launch(KERNELS[pixels.dtype], (*shape, count, mean, 1 / std), *given, images)
    return images
