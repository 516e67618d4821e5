"""This module tells trained weights from newly initialised ones, by their values alone.

Initialisers draw a layer's weights independently, and give a norm's weights one value. Training
leaves marks on both within a few batches. An unusual initialiser may look trained too, which costs
only the gain of starting small.
"""

import torch
from torch import Tensor, nn

from esper.kasmina.subnetwork.parts import axes_of

SPECTRAL_MARGIN = 3.0  # in standard deviations of one weight; chance exceeds it once in a million
ORTHOGONAL_SLACK = 1.02  # for rounding
POWER_STEPS = 12
UNIFORM_KURTOSIS = 2.1  # a uniform distribution has 1.8, and a truncated normal one 2.4
EDGE = 30  # how many of the largest weights show whether a uniform distribution's edge is sharp
FEWEST_WEIGHTS = 200  # fewer show nothing


def trained_layer(model: nn.Module) -> str | None:
    """Return the name of a trainable layer whose weights look trained, or None if none does.

    Embeddings do not count, since trained word vectors often feed a new model.
    """
    for name, module in model.named_modules():
        is_norm = "norm" in type(module).__name__.lower()
        is_layer = axes_of(module) or isinstance(module, nn.MultiheadAttention | nn.RNNBase)
        for weight in module.parameters(recurse=False):
            if not (weight.requires_grad and weight.is_floating_point() and weight.numel()):
                continue
            if is_norm and weight.dim() == 1 and weight.min() != weight.max():
                return name
            if is_layer and weight.dim() > 1 and _looks_trained(weight.detach().float().flatten(1)):
                return name
    return None


def _looks_trained(matrix: Tensor) -> bool:
    if matrix.numel() < FEWEST_WEIGHTS or matrix.min() == matrix.max():
        return False
    matrix = (matrix - matrix.mean()) / matrix.std()
    return _has_blurred_edge(matrix.flatten()) or _has_outlying_direction(matrix)


def _has_outlying_direction(matrix: Tensor) -> bool:
    """Tell whether a standardised matrix's top singular value suits no random or orthogonal one."""
    direction = matrix[matrix.norm(dim=1).argmax()]
    for _ in range(POWER_STEPS):
        direction = nn.functional.normalize(matrix @ direction @ matrix, dim=0)
    largest, (short, long) = (matrix @ direction).norm(), sorted(side**0.5 for side in matrix.shape)
    # It is `long` if the matrix is orthogonal, and about `long + short` if its entries are random.
    is_between = long * ORTHOGONAL_SLACK < largest < long + short / 2 - SPECTRAL_MARGIN
    return bool(is_between or largest > long + short + SPECTRAL_MARGIN)


def _has_blurred_edge(values: Tensor) -> bool:
    """Tell whether standardised weights began uniform, and the largest have since strayed.

    The `EDGE` largest of n uniform values lie within about `EDGE / n` of their bound.
    """
    if values.pow(4).mean() > UNIFORM_KURTOSIS:
        return False
    largest = values.topk(EDGE).values
    rounding = torch.finfo(torch.bfloat16).eps
    return bool(largest[0] - largest[-1] > 2 * 3**0.5 * (3 * EDGE / len(values) + rounding))
