"""This module works out the loss that a model is trained on, and the measure that scores it."""

import math
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from esper.errors import ConfigError, users_code
from esper.kasmina.calls import Inputs, prediction_of, tensors_in
from esper.leyline.measures import POINTS_PER_NAT, Measure, Units, loss_unit
from esper.tasks.losses import (
    IGNORED,
    Loss,
    SoftLabels,
    cross_entropy,
    fitting_loss,
    logarithm,
    misfit,
)
from esper.tasks.metric import Metric
from esper.tasks.outputs import are_class_scores, gives_probabilities, softmax_axes


@dataclass(frozen=True)
class Objective:
    """This computes a model's training loss, and its score on validation batches."""

    measure: Measure
    own_loss: Loss | None = None  # None stands for cross-entropy
    class_axis: int = -1  # of the prediction; 1 where each pixel has a class
    classes: int = 0  # where that is known, and the targets are classes
    unit: float = 1.0  # the loss that a policy takes for one nat
    metric: Metric | None = None
    prediction_dims: int = 0  # soft labels have as many, and class numbers one fewer
    # Whether the scores of the classes are probabilities, in evaluation and in training.
    probabilities: tuple[bool, bool] = (False, False)
    training_loss: Loss | None = None  # in place of `own_loss`, if the outputs differ in training

    def loss(self, output: Any, targets: Tensor) -> Tensor:
        """Return the mean loss of a batch, from the output of the model in training mode."""
        if loss := self.training_loss or self.own_loss:
            return loss(output, targets)
        return cross_entropy(self._logits(output, training=True), self._classes_last(targets))

    def tally(self, output: Any, targets: Tensor) -> Tensor:
        """Return a batch's summed loss, summed score (such as accuracy) and target count."""
        wide = torch.float32 if targets.is_mps else torch.float64  # Apple's GPUs have no doubles
        if self.measure is Measure.LOSS and self.own_loss:
            count = torch.full((), len(targets), dtype=wide, device=targets.device)
        else:
            count = self.labelled(targets).sum(dtype=wide)
        if self.own_loss:
            loss = self.own_loss(output, targets).to(wide) * count
        else:
            logits = self._logits(output).float()
            loss = cross_entropy(logits, self._classes_last(targets), "sum").to(wide)
        if self.measure is Measure.ACCURACY:
            points = 100 * self.right(output, targets).sum(dtype=wide)
        else:
            points = -POINTS_PER_NAT * loss
        return torch.stack([loss, points, count])

    def right(self, output: Any, targets: Tensor) -> Tensor:
        """Return a mask of the predictions whose top class matches the target."""
        numbers = self._class_numbers(targets)
        return (self._logits(output).argmax(-1) == numbers) & self.labelled(numbers)

    def labelled(self, targets: Tensor) -> Tensor:
        """Return a mask of the targets that are scored, leaving out ignored or invalid labels."""
        targets = self._class_numbers(targets)
        counts = labelled(targets, self.own_loss)
        if self.own_loss and self.classes:
            counts &= (targets >= 0) & (targets < self.classes)
        return counts

    @property
    def units(self) -> Units:
        """Return the factors that rescale this task's loss and score for the policy to observe."""
        return self.measure.units(self.unit)

    @property
    def metric_name(self) -> str:
        """This is the name of the user's metric, or empty if there is none."""
        return self.metric.name if self.metric else ""

    @property
    def is_models_own(self) -> bool:
        """This tells whether the model returns its loss itself, as Hugging Face's models do."""
        return self.own_loss is _models_own_loss

    def _logits(self, output: Any, training: bool = False) -> Tensor:
        scores: Tensor = prediction_of(output)
        scores = scores if self.class_axis == -1 else scores.movedim(self.class_axis, -1)
        return logarithm(scores) if self.probabilities[training] else scores

    def _are_soft(self, targets: Tensor) -> bool:
        """Tell whether a batch has soft labels. MixUp softens only the training labels."""
        has_dims = 0 < self.prediction_dims == targets.dim()
        return has_dims and targets.size(self.class_axis) == self.classes

    def _classes_last(self, targets: Tensor) -> Tensor:
        return targets.movedim(self.class_axis, -1) if self._are_soft(targets) else targets

    def _class_numbers(self, targets: Tensor) -> Tensor:
        return targets.float().argmax(self.class_axis) if self._are_soft(targets) else targets


def labelled(targets: Tensor, loss: Loss | None) -> Tensor:
    """Return a mask of the targets that are not the loss's `ignore_index`."""
    if targets.dtype not in (torch.int64, torch.int32, torch.int16):
        return torch.ones_like(targets, dtype=torch.bool)
    settings = getattr(loss, "keywords", None) or getattr(loss, "__dict__", {})  # partial, module
    counts: Tensor = targets != settings.get("ignore_index", IGNORED)
    return counts


def infer_objective(
    model: nn.Module,
    batch: tuple[Inputs, Tensor],
    output: Any,
    loss: Loss | None,
    all_targets: Iterable[Tensor] = (),
) -> Objective:
    """Infer a model's loss and evaluation measure from one batch and its output on that batch.

    `all_targets` is read only if one batch does not settle which loss fits.
    """
    (inputs, targets), prediction = batch, prediction_of(output)
    if loss is None and isinstance(output, Mapping) and "loss" in output:
        loss = _models_own_loss

    def by_loss(own: Loss, training: Loss | None = None) -> Objective:
        unit = loss_unit(_of_a_guess(own, output, targets))
        return Objective(Measure.LOSS, own, unit=unit, training_loss=training)

    measure, axis = _kind_of_labels(inputs, prediction, targets)
    if loss and (measure is Measure.LOSS or axis == 1):
        return by_loss(loss)
    if measure is Measure.LOSS:
        found = fitting_loss(model, batch, output, all_targets or [targets])
        if not isinstance(found, SoftLabels):
            return by_loss(found[0], None if found[1] is found[0] else found[1])
        axis = found.axis
        measure = _measure_of(prediction, axis) if found.name_a_class else Measure.LOSS

    objective = Objective(
        measure,
        loss,
        axis,
        prediction.size(axis),
        prediction_dims=prediction.dim(),
        probabilities=gives_probabilities(model, inputs, output),
    )
    if loss is None:
        if targets.max() >= objective.classes:
            raise misfit(objective.classes, targets.max())
        return objective
    value = _tried(loss, output, targets)
    if objective.is_models_own:  # a cross-entropy, though perhaps of shifted labels
        return objective
    counted = targets.long().masked_fill(~objective.labelled(targets), IGNORED)
    nats = float(cross_entropy(objective._logits(output), counted))
    is_cross_entropy = math.isclose(value, nats, rel_tol=1e-5)
    if not (is_cross_entropy or are_class_scores(loss, output, targets, all_targets)):
        return by_loss(loss)
    return replace(objective, unit=loss_unit(value, nats)) if 0 < nats < math.inf else objective


def _kind_of_labels(inputs: Inputs, prediction: Any, targets: Tensor) -> tuple[Measure, int]:
    """Infer from shapes the score to use (accuracy, perplexity or loss) and the class axis."""
    shape = tuple(getattr(prediction, "shape", ()))
    if targets.is_floating_point() or len(shape) < 2:
        return Measure.LOSS, -1
    fit_last = shape[:-1] == targets.shape and shape[-1] > 1
    fit_first = (shape[0], *shape[2:]) == targets.shape and shape[1] > 1 and len(shape) > 2
    if (fit_last or fit_first) and len(shape) > 2:
        axes = [axis for axis in softmax_axes(prediction) if (fit_first if axis == 1 else fit_last)]
        if len(axes) == 1:
            return _measure_of(prediction, axes[0]), axes[0]
    if fit_last and len(shape) <= 3 and (not fit_first or _has_tokens(inputs)):
        return _measure_of(prediction, -1), -1
    if fit_first and not fit_last:  # if both fit, the class axis is ambiguous
        return Measure.ACCURACY, 1
    return Measure.LOSS, -1


def _measure_of(prediction: Tensor, class_axis: int) -> Measure:
    return Measure.PERPLEXITY if prediction.dim() == 3 and class_axis == -1 else Measure.ACCURACY


def _has_tokens(inputs: Inputs) -> bool:
    return not all(each.is_floating_point() for each in tensors_in(inputs))


def _tried(loss: Loss, output: Any, targets: Tensor) -> float:
    with users_code("The loss fails on the model's output and targets"), warnings.catch_warnings():
        # PyTorch only warns when (B, 1) is broadcast against (B,), and the loss is then wrong.
        warnings.filterwarnings("error", "Using a target size")
        value = loss(output, targets)
    if not isinstance(value, Tensor) or value.dim():
        found = f"the shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
        raise ConfigError(f"The loss must be a tensor of one number, the mean; got {found}.")
    return value.detach().cpu().item()


def _of_a_guess(loss: Loss, output: Any, targets: Tensor) -> float:
    """Estimate a chance-level loss, as the larger of the losses on true and mismatched targets."""
    size = abs(_tried(loss, output, targets))
    with suppress(ConfigError):  # a target may fit only its own example
        size = max(size, abs(_tried(loss, output, targets.roll(1, 0))))
    return size


def _models_own_loss(output: Mapping[str, Tensor], _targets: Tensor) -> Tensor:
    return output["loss"]
