"""This module decides how much validation a callback adds to a trainer's own, and when.

Everything is worked out from counts and FLOPs, so that a run repeats and its ranks agree.
"""

import math
from collections.abc import Callable

from esper.leyline.stages import SeedStage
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


def is_worth_scoring(controller: GrowthController, spare: float) -> bool:
    """Tell whether this step needs a new loss, given the `spare` batches that a step may score.

    A policy that has a choice always does, since it would take a repeated loss for a plateau. Once
    every slot holds a fossil, a new loss only adds to the history.
    """
    slots = controller.model.lifecycle.slots.values()
    has_choice = any(slot.stage is not SeedStage.FOSSILIZED for slot in slots)
    return not controller.done and (has_choice or controller.is_in_last_step or spare >= 1)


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
    if len(controller.steps) % gap and not _suspects_harm(controller):
        return 0
    return min(max(int(gap * for_each_pass), 1), available)


def contributions(
    controller: GrowthController, sample_loss: Callable[[], float], whole: float | None = None
) -> list[float]:
    """Return how much higher the loss on a sample is without each seed that is being judged.

    Args:
        controller: In the step that is about to end.
        sample_loss: Scores the model on the sample.
        whole: The whole model's loss on the sample, if it is known.
    """
    whole, found = sample_loss() if whole is None else whole, []
    for slot in controller.ablated_slots:
        with controller.model.without(slot):
            found.append(sample_loss() - whole)
    return found


def _suspects_harm(controller: GrowthController) -> bool:
    """Tell whether the latest ablation found the loss to be lower without one of the seeds."""
    state = controller.states[-1]
    found = (state.reports[slot].metrics.loss_contribution for slot in controller.ablated_slots)
    return any((each or 0) < -SUSPECT * abs(state.signals.metrics.val_loss) for each in found)
