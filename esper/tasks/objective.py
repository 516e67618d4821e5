"""What a model is trained on, and how it is scored."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from esper.errors import ConfigError, users_code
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
        return _cross_entropy(prediction_of(output), targets)

    def tally(self, output: Any, targets: Tensor) -> Tensor:
        """A batch's summed loss, its summed quality, and the count of what was summed: (3,)."""
        wide = torch.float32 if targets.is_mps else torch.float64  # Apple's GPUs have no doubles
        if self.measure is Measure.LOSS:
            count = torch.tensor(len(targets), dtype=wide, device=targets.device)
        else:
            count = (targets != IGNORED).sum(dtype=wide)
        if self.own_loss:
            loss = self.own_loss(output, targets).to(wide) * count
        else:
            loss = _cross_entropy(prediction_of(output).float(), targets, "sum").to(wide)
        if self.measure is Measure.ACCURACY:
            points = 100 * (prediction_of(output).argmax(1) == targets).sum(dtype=wide)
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
            f"Outputs of shape {shape} and {targets.dtype} targets of shape {tuple(targets.shape)} "
            "are not a class for each example or token. Give a loss, a function of the two."
        )
    if measure is not Measure.LOSS and targets.max() >= shape[-1]:
        raise _misfit(shape[-1], targets.max())
    if loss is not None:
        with users_code("The loss fails on the model's output and the targets"):
            value = loss(output, targets)
        if not isinstance(value, Tensor) or value.dim():
            found = f"the shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
            raise ConfigError(f"The loss must be a tensor of one number, the mean; got {found}.")
    return Objective(measure, loss)


def _cross_entropy(logits: Tensor, targets: Tensor, reduction: str = "mean") -> Tensor:
    try:
        return F.cross_entropy(logits.flatten(0, -2), targets.flatten().long(), reduction=reduction)
    except IndexError:
        too_high = targets.max() >= logits.size(-1)
        raise _misfit(logits.size(-1), targets.max() if too_high else targets.min()) from None


def _misfit(outputs: int, target: Tensor) -> ConfigError:
    return ConfigError(f"The model has {outputs} outputs, from 0 on, and a target is {target}.")


def _models_own_loss(output: Mapping[str, Tensor], _targets: Tensor) -> Tensor:
    return output["loss"]
