"""What a model is trained on, and how it is scored."""

import math
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from esper.errors import ConfigError, users_code
from esper.kasmina.calls import Inputs, map_tensors, prediction_of
from esper.leyline.measures import POINTS_PER_NAT, Measure, Units, loss_unit
from esper.tasks.losses import IGNORED, Loss, cross_entropy, fitting_loss, misfit
from esper.tasks.metric import Metric


@dataclass(frozen=True)
class Objective:
    measure: Measure
    own_loss: Loss | None = None  # else cross-entropy
    class_axis: int = -1  # of the prediction; 1 where each pixel has a class
    classes: int = 0  # where that is known, and the targets are class numbers
    unit: float = 1.0  # the loss that a policy takes for one nat
    metric: Metric | None = None

    def loss(self, output: Any, targets: Tensor) -> Tensor:
        if self.own_loss:
            return self.own_loss(output, targets)
        return cross_entropy(self._logits(output), targets)

    def tally(self, output: Any, targets: Tensor) -> Tensor:
        """A batch's summed loss, its summed quality, and the count of what was summed: (3,)."""
        wide = torch.float32 if targets.is_mps else torch.float64  # Apple's GPUs have no doubles
        if self.measure is Measure.LOSS:
            count = torch.full((), len(targets), dtype=wide, device=targets.device)
        else:
            count = self.labelled(targets).sum(dtype=wide)
        if self.own_loss:
            loss = self.own_loss(output, targets).to(wide) * count
        else:
            loss = cross_entropy(self._logits(output).float(), targets, "sum").to(wide)
        if self.measure is Measure.ACCURACY:
            points = 100 * self.right(output, targets).sum(dtype=wide)
        else:
            points = -POINTS_PER_NAT * loss
        return torch.stack([loss, points, count])

    def right(self, output: Any, targets: Tensor) -> Tensor:
        return (self._logits(output).argmax(-1) == targets) & self.labelled(targets)

    def labelled(self, targets: Tensor) -> Tensor:
        """Which targets count. A user's loss that takes a number of no class must ignore it."""
        counts = labelled(targets, self.own_loss)
        if self.own_loss and self.classes:
            counts &= (targets >= 0) & (targets < self.classes)
        return counts

    @property
    def units(self) -> Units:
        return self.measure.units(self.unit)

    @property
    def metric_name(self) -> str:
        return self.metric.name if self.metric else ""

    @property
    def is_models_own(self) -> bool:
        return self.own_loss is _models_own_loss

    def _logits(self, output: Any) -> Tensor:
        logits: Tensor = prediction_of(output)
        return logits.movedim(self.class_axis, -1)


def labelled(targets: Tensor, loss: Loss | None) -> Tensor:
    """Which targets count, as far as that can be told without the model."""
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
    """From a batch and an untouched model's output. `all_targets` is read only to choose a loss."""
    inputs, targets = batch
    shape = tuple(getattr(prediction_of(output), "shape", ()))
    if loss is None and isinstance(output, Mapping) and "loss" in output:
        loss = _models_own_loss
    measure, axis = _kind_of_labels(inputs, shape, targets)
    if measure is Measure.LOSS or (loss and axis == 1):
        loss = loss or fitting_loss(model, batch, output, all_targets or [targets])
        return Objective(Measure.LOSS, loss, unit=loss_unit(_of_a_guess(loss, output, targets)))

    objective = Objective(measure, loss, axis, shape[axis])
    if loss is None:
        if targets.max() >= objective.classes:
            raise misfit(objective.classes, targets.max())
        return objective
    value = _tried(loss, output, targets)
    if objective.is_models_own:  # a cross-entropy, though perhaps of shifted labels
        return objective
    counted = targets.long().masked_fill(~objective.labelled(targets), IGNORED)
    nats = float(cross_entropy(prediction_of(output), counted))
    return replace(objective, unit=loss_unit(value, nats)) if 0 < nats < math.inf else objective


def _kind_of_labels(inputs: Inputs, shape: tuple[int, ...], targets: Tensor) -> tuple[Measure, int]:
    """A class for each example, token or pixel, with the axis of the classes; or else LOSS."""
    if targets.is_floating_point() or len(shape) < 2:
        return Measure.LOSS, -1
    are_last = shape[:-1] == targets.shape and shape[-1] > 1 and len(shape) <= 3
    are_first = (shape[0], *shape[2:]) == targets.shape and shape[1] > 1 and len(shape) > 2
    if are_last and are_first and not _has_tokens(inputs):  # as many places as classes
        return Measure.LOSS, -1
    if are_last:
        return Measure.ACCURACY if len(shape) == 2 else Measure.PERPLEXITY, -1
    if are_first and shape[:-1] != targets.shape:
        return Measure.ACCURACY, 1
    return Measure.LOSS, -1


def _has_tokens(inputs: Inputs) -> bool:
    tensors: list[Tensor] = []
    map_tensors(tensors.append, inputs)
    return not all(each.is_floating_point() for each in tensors)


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
    """The size of the loss. A trained model's own may be near 0, but not for others' targets."""
    size = abs(_tried(loss, output, targets))
    with suppress(ConfigError):  # a target may fit only its own example
        size = max(size, abs(_tried(loss, output, targets.roll(1, 0))))
    return size


def _models_own_loss(output: Mapping[str, Tensor], _targets: Tensor) -> Tensor:
    return output["loss"]
