"""Trains the ungrown twin of an episode, for as much compute as that episode took."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal

from esper.evaluation.paired_scores import PairedScores, paired_scores
from esper.evaluation.verdict import Comparison, Trained, comparison_of
from esper.kasmina.calls import with_batch_size
from esper.kasmina.costs import EXAMPLES
from esper.kasmina.grown import as_grown
from esper.seeding import RngSeeds
from esper.tamiyo.baselines import NeverTamiyo
from esper.tasks.task import Task
from esper.tolaria.episode import Episode


def against_twins(
    first: Episode,
    other_seeds: Sequence[RngSeeds],
    new_task: Callable[[], Task],
    on_step: Callable[[], None],
) -> tuple[Comparison, Episode]:
    """The verdict on a finished episode and on one more for each of `other_seeds`; and its twin.

    `new_task` gives the task as it was before any training.
    """
    task, axis = first.setup.task, first.setup.costs.batch_axis
    split: Literal["validation", "test"] = "test" if first.spec.score_test else "validation"

    def finished(episode: Episode) -> Episode:
        for _ in first.controller.steps:  # fewer than planned, if a callback stopped it
            episode.step()
            on_step()
        episode.model.stop_growing()
        return episode

    diverged = [0, 0]

    def scored(*pair: Episode) -> PairedScores:
        for side, episode in enumerate(pair):
            diverged[side] += sum(step.rolled_back for step in episode.controller.steps)
        grown, ungrown = (as_grown(each.model.host) for each in pair)
        return paired_scores((grown, ungrown), task.objective, task.scoring(split), axis)

    twin = finished(twin_of(first, new_task()))
    pairs = [scored(first, twin)]
    for rng_seeds in other_seeds:
        setup = replace(first.setup, task=new_task())
        grown = finished(Episode(setup, replace(first.spec, rng_seeds=rng_seeds)))
        pairs.append(scored(grown, finished(twin_of(grown, new_task()))))
    sides = [
        Trained(as_grown(episode.model.host), episode.controller.budget.spent, steps)
        for episode, steps in zip((first, twin), diverged, strict=True)
    ]
    example = with_batch_size(task.example_inputs, EXAMPLES, axis)
    return comparison_of(sides, example, pairs, task.objective, split), twin


def twin_of(grown: Episode, task: Task) -> Episode:
    """Where the seeds cost extra, its steps are longer, so its rate too has fallen at the end."""
    setup, budget = replace(grown.setup, task=task), grown.controller.budget
    if budget.spent > budget.granted and not budget.binds:
        batches = round(grown.trainer.batches / len(grown.controller.steps))
        setup = replace(setup, task=task.with_steps_of(batches))
        setup = setup.spending(budget.allowance * budget.spent / budget.granted)
    return Episode(setup, replace(grown.spec, policy=NeverTamiyo))
