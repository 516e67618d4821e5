"""Scores a model, and measures how much it leans on each seed."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from esper.kasmina.model import MorphogeneticModel
from esper.leyline.reports import Metrics
from esper.tasks.objective import Objective
from esper.tasks.task import Batch


def slots_to_ablate(model: MorphogeneticModel) -> list[str]:
    """Those with a live seed that the host can see. A fossil keeps its last contribution."""
    return [name for name, slot in model.slots.items() if slot.stage.is_live and slot.alpha > 0]


@torch.no_grad()  # not inference mode, since a host may cache a tensor that training then uses
def tally(
    model: MorphogeneticModel,
    objective: Objective,
    batches: Iterable[Batch],
    ablate: Sequence[str] = (),
) -> Tensor:
    """Sums for the model, then for it without each of `ablate`: (1 + ablations, 3), on device."""
    model.eval()
    sums = []
    for inputs, targets in batches:
        outputs = model.forward_with_ablations(inputs, ablate)
        sums.append(torch.stack([objective.tally(output, targets) for output in outputs]))
    return torch.stack(sums).sum(0)


def to_metrics(sums: Tensor) -> list[Metrics]:
    return [Metrics(loss / count, quality / count) for loss, quality, count in sums.tolist()]


def record_contributions(
    model: MorphogeneticModel, whole: Metrics, ablated: dict[str, Metrics]
) -> None:
    for name, without in ablated.items():
        slot = model.slots[name]
        contribution = whole.quality - without.quality
        slot.record(
            counterfactual_contribution=contribution,
            loss_contribution=without.loss - whole.loss,
            contribution_change=contribution - (slot.metrics.counterfactual_contribution or 0.0),
        )
