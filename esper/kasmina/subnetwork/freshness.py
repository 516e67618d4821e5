"""This module tells trained weights from newly initialised ones, by their values alone.

Initialisers draw a layer's weights independently, bound its bias, and give a norm's weights one
value. Training leaves marks on these within a few batches. An unusual initialiser may look trained
too, which costs only the gain of starting small.
"""

import torch
from torch import Tensor, nn

from esper.kasmina.subnetwork.parts import axes_of

SPECTRAL_MARGIN = 3.0  # in standard deviations of one weight; chance exceeds it once in a million
ORTHOGONAL_SLACK = 1.02  # for rounding
STRAY = 6  # standard deviations
POWER_STEPS = 12
UNIFORM_KURTOSIS = 2.1  # a uniform distribution has 1.8, and a truncated normal one 2.4
EDGE = 30  # how many of the largest weights show whether a uniform distribution's edge is sharp
ROUNDING = torch.finfo(torch.bfloat16).eps
NEARLY_CONSTANT = 2e-5  # some ViTs draw their biases at a scale of 1e-6
CHANCE = 1e-6  # that a new bias falls as far short of its bound as a trained one must
FEWEST_WEIGHTS = 200  # fewer show nothing


def trained_layer(model: nn.Module) -> str | None:
    """Return the name of a trainable layer whose weights look trained, or None if none does.

    Embeddings do not count, since trained word vectors often feed a new model.
    """
    name: str
    for name, module in model.named_modules():
        if axes_of(module) and _has_moved_bias(module):
            return name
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


def _has_moved_bias(layer: nn.Module) -> bool:
    """Tell whether a bias is neither constant nor spread evenly up to PyTorch's default bound."""
    bias = layer._parameters.get("bias")
    if bias is None or not bias.requires_grad or not bias.is_floating_point() or not bias.numel():
        return False
    if bias.max() - bias.min() < NEARLY_CONSTANT:
        return False
    bound = layer.get_parameter("weight")[0].numel() ** -0.5
    reach = float(bias.detach().abs().max()) / bound
    return not CHANCE ** (1 / len(bias)) - ROUNDING < reach <= 1 + torch.finfo(bias.dtype).eps


def _looks_trained(matrix: Tensor) -> bool:
    if matrix.numel() < FEWEST_WEIGHTS or matrix.min() == matrix.max():
        return False
    # timm's truncated normal draws a weight of a hundred standard deviations now and then.
    matrix = _standardise(_standardise(matrix.clone()).clamp_(-STRAY, STRAY))
    return _has_blurred_edge(matrix.flatten()) or _has_outlying_direction(matrix)


def _standardise(matrix: Tensor) -> Tensor:
    """Give a matrix a mean of 0 and a deviation of 1, in place and without the slow `std`."""
    norm = matrix.sub_(matrix.mean()).norm(dim=1).norm()
    return matrix.div_(norm / (matrix.numel() - 1) ** 0.5)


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
    if values.square().square_().mean() > UNIFORM_KURTOSIS:
        return False
    largest = values.topk(EDGE).values
    return bool(largest[0] - largest[-1] > 2 * 3**0.5 * (3 * EDGE / len(values) + ROUNDING))
