"""This module decides how much validation a callback adds to a trainer's own, and when.

Everything is worked out from counts and FLOPs, so that a run repeats and its ranks agree.
"""

import math
from collections.abc import Callable

from esper.leyline.reports import SeedMetrics
from esper.tolaria.controller import GrowthController

SHARE = 0.06  # of the training FLOPs, which the extra passes may cost
MOST_EXAMPLES = 512  # in a sample, which is held in memory
ENOUGH_BATCHES = 4  # for an ablation; where a step pays for fewer, several steps pay for one
LONGEST_GAP = 3  # in steps, from one ablation to the next
SUSPECT = 0.01  # a seed that added this share to the loss is ablated again in the next step


def spare_examples(controller: GrowthController, trained: float) -> float:
    """Return how many examples the extra passes may score, for `trained` examples of training."""
    flops = controller.costs.reference
    return SHARE * trained * flops.training / flops.inference


def ablation_batches(
    controller: GrowthController, spare: float, available: int, is_scored: bool = False
) -> int:
    """Return on how many batches the seeds are to be ablated in this step, which may be none.

    Args:
        controller: In the step that is about to end.
        spare: The batches that a step's ablations may score in all.
        available: The most batches that a sample can have.
        is_scored: Whether the whole model's loss on those batches is already known.
    """
    if controller.done or not (slots := controller.ablated_slots):
        return 0
    for_each_pass = spare / (len(slots) + (not is_scored))
    enough = min(ENOUGH_BATCHES, available)
    gap = math.ceil(enough / max(for_each_pass, enough / LONGEST_GAP))
    least = -SUSPECT * abs(controller.states[-1].signals.metrics.val_loss)
    are_sound = all(each is not None and each >= least for each in _last_contributions(controller))
    if are_sound and len(controller.steps) % gap:
        return 0
    return min(max(int(gap * for_each_pass), 1), available)


def contributions(
    controller: GrowthController,
    sample_loss: Callable[[], float] | None,
    whole: float | None = None,
) -> list[float]:
    """Return how much higher the loss is without each seed that is being judged.

    Args:
        controller: In the step that is about to end.
        sample_loss: Scores the model on a sample. With None, the last measurements stand.
        whole: The whole model's loss on that sample, if it is known.
    """
    if sample_loss is None:
        return [each or 0.0 for each in _last_contributions(controller)]
    whole, found = sample_loss() if whole is None else whole, []
    for slot in controller.ablated_slots:
        with controller.model.without(slot):
            found.append(sample_loss() - whole)
    return found


def _last_contributions(controller: GrowthController) -> list[float | None]:
    ids = (controller.model.lifecycle.slots[slot].seed_id for slot in controller.ablated_slots)
    return [controller.measured.get(each, SeedMetrics()).loss_contribution for each in ids]
