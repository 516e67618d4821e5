"""Two models' scores on the same examples, and how sure their difference is."""

import math
import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from esper.errors import ConfigError
from esper.evaluation.intervals import estimate
from esper.kasmina.calls import call, evaluating, map_tensors, prediction_of, tensors_in
from esper.leyline.measures import Measure
from esper.seeding import seeded
from esper.tasks.metric import Metric, Predicted, for_metric
from esper.tasks.objective import Objective
from esper.tasks.task import Batch

RESAMPLES, NORMAL_95 = 200, 1.96
ADDS_UP_WITHIN = 0.02  # a batch's loss, and the mean of its examples' losses


@dataclass(frozen=True)
class PairedScores:
    scores: tuple[float, float]
    margin: float  # half of the 95% interval of their difference
    over: str  # what that interval is taken over, such as "500 examples"


@torch.no_grad()
@seeded(0)
def paired_scores(
    models: tuple[nn.Module, nn.Module],
    objective: Objective,
    batches: Iterable[Batch],
    batch_axis: int,
) -> PairedScores:
    """The user's metric, or else accuracy or loss. One pass serves both: a loader may shuffle.

    `batch_axis` is that of the models' inputs.
    """
    with evaluating(models[0]), evaluating(models[1]):
        if objective.metric:
            predicted = [
                [for_metric(prediction_of(call(model, inputs)), targets) for model in models]
                for inputs, targets in batches
            ]
            return _by_metric(objective.metric, predicted, batch_axis)
        sums = [[_sums(each, objective, batch, batch_axis) for each in models] for batch in batches]
    by_batch = torch.stack([torch.stack([whole for whole, _ in pair]) for pair in sums])
    by_example = torch.cat([torch.stack([each for _, each in pair], 1) for pair in sums])
    scores = _means(by_batch)
    # A loss such as RMSE or Dice is no mean over examples, so its batches are the samples.
    adds_up = np.allclose(_means(by_example), scores, rtol=ADDS_UP_WITHIN)
    samples, unit = (by_example, "examples") if adds_up else (by_batch, "batches")
    return PairedScores(scores, _margin(samples), f"{len(samples):,} {unit}")


def _sums(
    model: nn.Module, objective: Objective, batch: Batch, batch_axis: int
) -> tuple[Tensor, Tensor]:
    """A score's sum and the count of what was summed: the batch's, (2,), and by example, (B, 2)."""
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
    """`samples` is (N, 2 models, sum and count)."""
    (first, count), (second, _) = samples.sum(0).tolist()
    return first / count, second / count


def _margin(samples: Tensor) -> float:
    """Of a ratio of sums, since one example may have more tokens than another."""
    if len(samples) < 2:
        return math.inf
    differences, counts = samples[:, 0, 0] - samples[:, 1, 0], samples[:, 0, 1]
    residuals = (differences - counts * differences.sum() / counts.sum()) / counts.mean()
    return estimate(residuals.tolist()).high


def _by_metric(
    metric: Metric, predicted: Sequence[Sequence[Predicted]], batch_axis: int
) -> PairedScores:
    """By the bootstrap, since a metric such as F1 is no mean of anything."""
    sides = list(zip(*predicted, strict=True))
    first, second = map(metric, sides)
    are_alike = len({targets.shape[1:] for _, targets in sides[0]}) == 1
    are_alike &= not (batch_axis and sides[0][0][1].dim() > 1)  # their rows may be no examples
    joined = [list(map(torch.cat, zip(*side, strict=True))) for side in sides if are_alike]
    size = len(joined[0][1]) if joined else len(predicted)
    differences = []
    for rows in torch.randint(size, (RESAMPLES, size)):
        resampled = [[(predictions[rows], targets[rows])] for predictions, targets in joined]
        resampled = resampled or [[side[n] for n in rows] for side in sides]
        # A resample may lack a class that the metric needs.
        with suppress(ConfigError), warnings.catch_warnings(action="ignore"):
            differences.append(metric(resampled[0]) - metric(resampled[1]))
    usable = [each for each in differences if math.isfinite(each)]
    margin = NORMAL_95 * float(np.std(usable, ddof=1)) if min(size, len(usable)) > 1 else math.inf
    return PairedScores((first, second), margin, f"{size:,} {'examples' if joined else 'batches'}")
