"""Scores two models on the same examples, and measures how their difference varies."""

import math
import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from esper.errors import ConfigError
from esper.kasmina.calls import call, evaluating, map_tensors, prediction_of, tensors_in
from esper.leyline.measures import Measure
from esper.seeding import seeded
from esper.tasks.metric import Metric, Predicted, for_metric
from esper.tasks.objective import Objective
from esper.tasks.task import Batch, checksum

RESAMPLES = 200
ADDS_UP_WITHIN = 0.02  # relative gap allowed between a batch's loss and its examples' mean loss


@dataclass(frozen=True)
class PairedScores:
    """Records two models' scores on the same data, with the noise needed for a confidence interval.

    Attributes:
        deviations: Values whose variance is that of the difference.
        samples: How many examples, or batches, those come from.
        unit: "examples" or "batches".
        order: A checksum of the targets, which tells whether two passes had the same order.
    """

    scores: tuple[float, float]
    deviations: list[float]
    samples: int
    unit: str
    order: int = 0

    @property
    def diff(self) -> float:
        """Return the first model's score less the second's."""
        return self.scores[0] - self.scores[1]

    @property
    def over(self) -> str:
        """Describe the sample that the scores were measured on, such as "500 examples"."""
        return f"{self.samples:,} {self.unit}"


@torch.no_grad()
@seeded(0)
def paired_scores(
    models: tuple[nn.Module, nn.Module],
    objectives: tuple[Objective, Objective],
    batches: Iterable[Batch],
    batch_axis: int,
) -> PairedScores:
    """Return two models' scores on the same batches, with the noise in their difference.

    One pass serves both, since a loader may shuffle. Their objectives differ at most in the weights
    of the loss. `batch_axis` is that of the models' inputs.
    """
    metric, order, found = objectives[0].metric, 0, []

    def score(model: nn.Module, objective: Objective, batch: Batch) -> Any:
        if metric:
            return for_metric(prediction_of(call(model, batch[0])), batch[1])
        return _sums(model, objective, batch, batch_axis)

    with evaluating(models[0]), evaluating(models[1]):
        for batch in batches:
            order = checksum(batch[1], order)
            found.append([score(*side, batch) for side in zip(models, objectives, strict=True)])
    paired = _by_metric(metric, found, batch_axis) if metric else _by_sums(found)
    return replace(paired, order=order)


def _by_sums(sums: Sequence[Sequence[tuple[Tensor, Tensor]]]) -> PairedScores:
    by_batch = torch.stack([torch.stack([whole for whole, _ in pair]) for pair in sums])
    by_example = torch.cat([torch.stack([each for _, each in pair], 1) for pair in sums])
    scores = _means(by_batch)
    # A loss such as RMSE or Dice is no mean over examples, so its batches are the samples.
    adds_up = np.allclose(_means(by_example), scores, rtol=ADDS_UP_WITHIN)
    samples, unit = (by_example, "examples") if adds_up else (by_batch, "batches")
    return PairedScores(scores, _deviations(samples), len(samples), unit)


def _sums(
    model: nn.Module, objective: Objective, batch: Batch, batch_axis: int
) -> tuple[Tensor, Tensor]:
    """Return a model's score totalled over the targets of a batch, and of each of its examples."""
    inputs, targets = batch
    examples = next(tensors_in(inputs)).size(1) if batch_axis else len(targets)
    output, axis = call(model, inputs), batch_axis * _has(examples, 1, targets)
    if objective.measure is Measure.ACCURACY:
        parts = 100 * objective.right(output, targets), objective.labelled(targets)
        each = (
            torch.stack([part.movedim(axis, 0).reshape(examples, -1).sum(1) for part in parts], 1)
            .cpu()
            .double()
        )
        return each.sum(0), each

    def loss_and_count(output: Any, targets: Tensor) -> Tensor:
        sums = objective.tally(output, targets)[[0, 2]].cpu().double()
        return sums if sums[1] else torch.zeros_like(sums)

    each = torch.full((examples, 2), math.nan, dtype=torch.float64)
    # A user's loss may fail, or warn, in any way on a batch of one. Then nothing adds up.
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        for n in range(examples):
            alone = partial(map_tensors, partial(_example, n, examples, axis))
            own = call(model, alone(inputs)) if objective.is_models_own else alone(output)
            each[n] = loss_and_count(own, alone(targets))
    return loss_and_count(output, targets), each


def _example(number: int, examples: int, axis: int, tensor: Tensor) -> Tensor:
    return tensor.narrow(axis, number, 1) if _has(examples, axis, tensor) else tensor


def _has(examples: int, axis: int, tensor: Tensor) -> bool:
    return tensor.shape[axis : axis + 1] == (examples,)


def _means(samples: Tensor) -> tuple[float, float]:
    """Return each of two models' mean score, from their per-sample sums and counts."""
    (first, count), (second, _) = samples.sum(0).tolist()
    return first / count, second / count


def _deviations(samples: Tensor) -> list[float]:
    """Return how far each sample's score gap between two models lies from the mean gap."""
    differences, counts = samples[:, 0, 0] - samples[:, 1, 0], samples[:, 0, 1]
    residuals = (differences - counts * differences.sum() / counts.sum()) / counts.mean()
    return list((residuals / math.sqrt(len(samples))).tolist())


def _by_metric(
    metric: Metric, predicted: Sequence[Sequence[Predicted]], batch_axis: int
) -> PairedScores:
    """Bootstrap the difference in a metric, since one such as F1 is not a mean over examples."""
    sides = list(zip(*predicted, strict=True))
    first, second = map(metric, sides)
    are_alike = len({targets.shape[1:] for _, targets in sides[0]}) == 1
    are_alike &= not (batch_axis and sides[0][0][1].dim() > 1)  # their rows may be no examples
    joined = [list(map(torch.cat, zip(*side, strict=True))) for side in sides if are_alike]
    size = len(joined[0][1]) if joined else len(predicted)
    differences = [math.nan] * RESAMPLES
    for number, rows in enumerate(torch.randint(size, (RESAMPLES, size))):
        resampled = [[(predictions[rows], targets[rows])] for predictions, targets in joined]
        resampled = resampled or [[side[n] for n in rows] for side in sides]
        # A resample may lack a class that the metric needs.
        with suppress(ConfigError), warnings.catch_warnings(action="ignore"):
            differences[number] = metric(resampled[0]) - metric(resampled[1])
    return PairedScores((first, second), differences, size, "examples" if joined else "batches")
