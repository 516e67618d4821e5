"""This module has `esper.compare`, which tells which of two trained models is better."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from esper.errors import ConfigError
from esper.evaluation.paired_scores import paired_scores
from esper.evaluation.uncertainty import over_examples
from esper.evaluation.verdict import Comparison, Trained, comparison_of
from esper.kasmina.analysis.flops import EXAMPLES
from esper.kasmina.analysis.record import batch_axis_of
from esper.kasmina.calls import with_batch_size
from esper.kasmina.model import check_host
from esper.kasmina.saving.grown import bare_host
from esper.kasmina.seeds.ownership import numbered_seeds
from esper.tasks.loaders import scoring_on
from esper.tasks.losses import Loss
from esper.tasks.metric import MetricFunction, users_metric


def compare(
    grown: nn.Module,
    ungrown: nn.Module,
    val_loader: Iterable[Any],
    *,
    loss: Loss | None = None,
    metric: MetricFunction | None = None,
    higher_is_better: bool | None = None,
    train_flops: tuple[float, float] | None = None,
) -> Comparison:
    """Score a model with added modules against one without, and report which is better.

    Args:
        grown: A model that grew in a loop of your own.
        ungrown: Its twin, on the same device. It is a fair one if it trained for as many FLOPs.
        val_loader: Batches, as for `grow`.
        loss: As for `grow`.
        metric: As for `grow`. Without one, the score is accuracy, or else the loss.
        higher_is_better: The metric's direction.
        train_flops: What each of the two cost to train, if you know.

    Returns:
        Their scores and costs, and the difference with its interval. Print it for the verdict.
    """
    for model in (grown, ungrown):
        check_host(model)
    if len(devices := {str(next(each.parameters()).device) for each in (grown, ungrown)}) > 1:
        raise ConfigError(f"The two models must be on one device; got {sorted(devices)}.")
    own_metric = users_metric(metric, higher_is_better)
    batches, (inputs, _), objective = scoring_on(grown, val_loader, loss, own_metric)
    host = bare_host(grown)
    sites = {seed.site.submodule: seed.site for _, seed in numbered_seeds(host)}
    axis = batch_axis_of(host, sites, inputs)
    scores = paired_scores((grown, ungrown), (objective, objective), batches, axis)
    sides = list(map(Trained, (grown, ungrown), train_flops or (None, None)))
    example = with_batch_size(inputs, EXAMPLES, axis)
    return comparison_of(sides, example, [scores], over_examples(scores), objective, "validation")
