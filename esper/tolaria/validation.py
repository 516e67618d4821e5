"""Scores a model on validation batches, whole and with single added modules switched off."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from esper.kasmina.calls import prediction_of
from esper.kasmina.model import MorphogeneticModel
from esper.leyline.reports import Metrics
from esper.tasks.fusing import Kernels
from esper.tasks.metric import Predicted, for_metric
from esper.tasks.objective import Objective
from esper.tasks.task import Batch


def validate(
    model: MorphogeneticModel,
    objective: Objective,
    kernels: Kernels,
    batches: Iterable[Batch],
    ablate: Sequence[str] = (),
) -> list[Metrics]:
    """Return the model's validation score, then one with each named added module switched off.

    Only the first score includes the user's metric.
    """
    sums, predicted = tally(model, objective, kernels, batches, ablate)
    scores = mean_scores(sums)
    if objective.metric:  # a metric may refuse what a host that has diverged predicts
        metric = objective.metric(predicted) if math.isfinite(scores[0].loss) else math.nan
        scores[0] = replace(scores[0], metric=metric)
    return scores


def mean_scores(sums: Tensor) -> list[Metrics]:
    """Return the mean loss and score (such as accuracy) from each row of sums and a count."""
    return [Metrics(loss / n, quality / n) for loss, quality, n in sums.cpu().tolist()]


@torch.no_grad()  # not inference mode, since a host may cache a tensor that training then uses
def tally(
    model: MorphogeneticModel,
    objective: Objective,
    kernels: Kernels,
    batches: Iterable[Batch],
    ablate: Sequence[str] = (),
) -> tuple[Tensor, list[Predicted]]:
    """Return the model's summed loss, score and example count, and predictions for any metric.

    The sums stay on the device, with the shape (1 + ablations, 3).
    """
    model.host.eval()
    sums, predicted = [], []
    for inputs, targets in batches:
        outputs = kernels.in_usual_format(kernels(model.forward_with_ablations, inputs, ablate))
        sums.append(torch.stack([objective.tally(output, targets) for output in outputs]))
        if objective.metric:
            predicted.append(for_metric(prediction_of(outputs[0]), targets))
    return torch.stack(sums).sum(0), predicted
