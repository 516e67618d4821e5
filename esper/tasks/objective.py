"""What a model is trained on, and how it is scored."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from esper.errors import ConfigError
from esper.kasmina.calls import prediction_of
from esper.leyline.measures import POINTS_PER_NAT, Measure

Loss = Callable[[Any, Any], Tensor]  # from a model's output and the targets, a batch's mean
IGNORED = -100  # a target that cross-entropy leaves out


@dataclass(frozen=True)
class Objective:
    measure: Measure
    own_loss: Loss | None = None  # else cross-entropy

    def loss(self, output: Any, targets: Tensor) -> Tensor:
        if self.own_loss:
            return self.own_loss(output, targets)
        return F.cross_entropy(prediction_of(output).flatten(0, -2), targets.flatten().long())

    def tally(self, output: Any, targets: Tensor) -> Tensor:
        """A batch's summed loss, its summed quality, and the count of what was summed: (3,)."""
        if self.measure is Measure.LOSS:
            count = torch.tensor(len(targets), device=targets.device).double()
        else:
            count = (targets != IGNORED).sum(dtype=torch.float64)
        if self.own_loss:
            loss = self.own_loss(output, targets).double() * count
        else:
            logits = prediction_of(output).flatten(0, -2).float()
            loss = F.cross_entropy(logits, targets.flatten().long(), reduction="sum").double()
        if self.measure is Measure.ACCURACY:
            points = 100 * (prediction_of(output).argmax(1) == targets).sum(dtype=torch.float64)
        else:
            points = -POINTS_PER_NAT * loss
        return torch.stack([loss, points, count])


def infer_objective(output: Any, targets: Tensor, loss: Loss | None) -> Objective:
    """From the shapes: a class for each example, a token for each place, or something else."""
    prediction = prediction_of(output)
    shape = tuple(getattr(prediction, "shape", ()))
    are_labels = not targets.is_floating_point() and shape[:-1] == targets.shape and shape[-1] > 1
    by_rank = {2: Measure.ACCURACY, 3: Measure.PERPLEXITY} if are_labels else {}
    measure = by_rank.get(len(shape), Measure.LOSS)
    if loss is None and isinstance(output, Mapping) and "loss" in output:
        loss = _models_own_loss
    if loss is None and measure is Measure.LOSS:
        raise ConfigError(
            f"Cross-entropy does not fit outputs of shape {shape} and {targets.dtype} targets of "
            f"shape {tuple(targets.shape)}. Give a loss, a function of the outputs and the targets."
        )
    if measure is not Measure.LOSS and targets.max() >= shape[-1]:
        raise ConfigError(f"The model has {shape[-1]} outputs, and a target is {targets.max()}.")
    return Objective(measure, loss)


def _models_own_loss(output: Mapping[str, Tensor], _targets: Tensor) -> Tensor:
    return output["loss"]
