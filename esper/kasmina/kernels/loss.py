"""A classifier's loss and its score, each in one call. No target is ignored."""

from collections.abc import Sequence

import torch
from torch import Tensor

from esper.kasmina.kernels.operators import checked, dense, differentiable, launch, operator


def _gradients(_wanted: Sequence[bool], d_y: Tensor, d_logits: Tensor, *_: Tensor) -> list[Tensor]:
    return [d_logits * d_y]


@differentiable(_gradients, tensors=1)
def cross_entropy(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Compute the mean cross-entropy of logits and class numbers, none of which is ignored."""
    found = logits.new_empty(()), logits.new_empty(logits.shape)
    launch("cross_entropy", logits.shape, *_inputs(logits, targets), *found)
    return found


@operator
def tally(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the summed loss, 100 for each right prediction, and the number of examples."""
    sums = logits.new_empty(3, dtype=torch.float64)
    launch("tally", logits.shape, *_inputs(logits, targets), sums)
    return sums


def _inputs(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    batch, classes = logits.shape
    return dense(logits, batch, classes), checked(targets, (batch,), torch.int64).contiguous()
