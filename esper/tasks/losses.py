"""This module defines the default loss functions, and picks one from a model's targets."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from esper.errors import ConfigError
from esper.kasmina.calls import Inputs, prediction_of
from esper.tasks.outputs import (
    are_in_unit_range,
    distribution_axes,
    ends_in_weights,
    gives_probabilities,
    softmax_axes,
)

Loss = Callable[[Any, Any], Tensor]  # from a model's output and the targets, a batch's mean
IGNORED = -100  # a target that cross-entropy leaves out
MARKS = IGNORED, -1, 255  # among binary labels, these may mean "no label" or a class
LEAST_PROBABILITY = 1e-30  # its logarithm, and the gradient of that, are finite


@dataclass(frozen=True)
class SoftLabels:
    """This marks a task's targets as probability distributions over classes, not class numbers."""

    axis: int  # that of the classes
    name_a_class: bool  # they are one-hot, smoothed or mixed, so that accuracy has a meaning


def cross_entropy(logits: Tensor, targets: Tensor, reduction: str = "mean") -> Tensor:
    """Return the cross-entropy for class numbers or soft labels. The classes are the last axis."""
    rows = logits.flatten(0, -2)
    if targets.shape == logits.shape:
        return F.cross_entropy(rows, targets.flatten(0, -2).float(), reduction=reduction)
    if targets.numel() != len(rows):
        raise ConfigError(
            f"Targets of shape {tuple(targets.shape)} are neither class numbers nor soft labels "
            f"for outputs of shape {tuple(logits.shape)}. Give a loss that takes them as loss=."
        )
    try:
        return F.cross_entropy(rows, targets.flatten().long(), reduction=reduction)
    except IndexError:
        too_high = targets.max() >= logits.size(-1)
        raise misfit(logits.size(-1), targets.max() if too_high else targets.min()) from None


def misfit(outputs: int, target: Tensor) -> ConfigError:
    """Return the error for a target that is outside the model's range of classes."""
    return ConfigError(
        f"The model has {outputs} outputs, from 0 on, and a target is {target}. If that stands "
        f"for no label, make it {IGNORED}, or give a loss= that ignores it."
    )


def logarithm(probabilities: Tensor) -> Tensor:
    """Return finite logarithms of probabilities, which serve cross-entropy as logits."""
    return _widened(probabilities).clamp_min(LEAST_PROBABILITY).log()


def mean_squared_error(output: Any, targets: Tensor) -> Tensor:
    """Return the mean squared error of a model's prediction."""
    return F.mse_loss(*_alike(output, targets))


def binary_cross_entropy(output: Any, targets: Tensor) -> Tensor:
    """Return the mean binary cross-entropy of a model's logits."""
    logits, labels = _alike(output, targets)
    return F.binary_cross_entropy_with_logits(logits, labels)


def binary_cross_entropy_of_probabilities(output: Any, targets: Tensor) -> Tensor:
    """Return the mean binary cross-entropy of probabilities, tolerating autocast and NaN."""
    probabilities, labels = _alike(output, targets)
    rounding = torch.finfo(prediction_of(output).dtype).eps / 4  # what an output of 1 may lack
    against = (1 - probabilities).clamp_min(rounding).log()
    return -(labels * logarithm(probabilities) + (1 - labels) * against).mean()


CHOSEN = mean_squared_error, binary_cross_entropy, binary_cross_entropy_of_probabilities


def fitting_loss(
    model: nn.Module, batch: tuple[Inputs, Tensor], output: Any, all_targets: Iterable[Tensor]
) -> tuple[Loss, Loss] | SoftLabels:
    """Choose a loss (MSE, binary or soft-label cross-entropy) for targets that are not class ids.

    `output` is the model's, for that batch. Soft labels need no loss of their own.
    """
    (inputs, targets), prediction = batch, prediction_of(output)
    shape = tuple(getattr(prediction, "shape", ()))
    about = f"Outputs of shape {shape} and {targets.dtype} targets of shape {tuple(targets.shape)}"

    def refusal(reason: str) -> ConfigError:
        return ConfigError(f"{about} {reason}. Give a loss, a function of the two, as loss=.")

    if not shape or prediction.squeeze().shape != targets.squeeze().shape:
        raise refusal("are neither class numbers nor a target for each output")
    is_binary = is_marked = name_a_class = True
    axes, floor = distribution_axes(targets), targets.float().min()
    for each in all_targets:
        if not each.isfinite().all():
            raise refusal("include targets that are NaN or infinite")
        is_binary &= bool(((each == 0) | (each == 1)).all())
        is_marked &= bool(torch.isin(each.float(), each.float().new_tensor([0, 1, *MARKS])).all())
        axes = axes and axes & distribution_axes(each)
        name_a_class &= all(_name_a_class(each, axis, floor) for axis in axes)
    squashed = gives_probabilities(model, inputs, output) if is_binary else (False, False)
    has_softmax = axes and axes & softmax_axes(prediction)
    if axes and (has_softmax or not squashed[0]):  # a sigmoid takes one-hot labels one by one
        axes = has_softmax or axes
        if len(axes) == 1 and shape == targets.shape and (has_softmax or name_a_class):
            return SoftLabels(axes.pop(), name_a_class)
        raise refusal("may be soft labels, for cross-entropy, or shares to predict as they are")
    if is_binary:
        if not squashed[0] and are_in_unit_range(prediction) and not ends_in_weights(model, inputs):
            raise refusal(
                "are labels of 0 or 1, for outputs that may be probabilities (nn.BCELoss) "
                "or logits (nn.BCEWithLogitsLoss)"
            )
        losses = binary_cross_entropy, binary_cross_entropy_of_probabilities
        return losses[squashed[0]], losses[squashed[1]]
    if is_marked:
        raise refusal("may be labels of 0 or 1, among which -100, -1 or 255 has a meaning")
    if not targets.is_floating_point():
        raise refusal("may be counts, or classes that the model has too few outputs for")
    return mean_squared_error, mean_squared_error


def _name_a_class(shares: Tensor, axis: int, floor: Tensor) -> bool:
    """Tell whether all soft labels are one-hot, smoothed, or a MixUp of two classes."""
    raised = ((shares.float() - floor).abs() > 1e-6).sum(axis)
    return bool((raised <= min(2, shares.size(axis) - 1)).all())


def _alike(output: Any, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the prediction and the targets in one shape, and in at least single precision."""
    prediction = _widened(prediction_of(output))
    return prediction, targets.to(prediction.dtype).reshape(prediction.shape)


def _widened(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))
