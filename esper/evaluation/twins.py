"""Trains a model again without growth (its twin) on the same budget, to tell if growth helped."""

import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from esper.evaluation.paired_scores import PairedScores, paired_scores
from esper.evaluation.uncertainty import over_examples, over_pairs, over_twins
from esper.evaluation.verdict import Comparison, Trained, comparison_of
from esper.kasmina.calls import evaluating
from esper.kasmina.saving.grown import as_grown
from esper.leyline.actions import LifecycleOp
from esper.seeding import RngSeeds
from esper.tamiyo.baselines import NeverTamiyo
from esper.tasks.default_optimizer import DefaultOptimizer
from esper.tolaria.training_run import RunPlan, TrainingRun

# Takes a checkpoint's name, a description to print and a plan, and returns the finished run.
Train = Callable[[str, str, RunPlan], TrainingRun]
RATE_FACTORS = 1, 1 / 3, 3  # the twin's learning rates, in multiples of the grown model's
MORE_TWINS = 2  # extra runs of the twin, which estimate the variance between random seeds
MOST_SKIPPED = 100  # the most batches that a repeated run skips at its start


class _Scores(NamedTuple):
    """Records the scores and diverged-step counts of a grown model and its ungrown baseline."""

    paired: PairedScores
    diverged: tuple[int, int]


def against_twins(
    first: TrainingRun, whole: RunPlan, pairs: int, other_seeds: Sequence[RngSeeds], train: Train
) -> tuple[Comparison, TrainingRun | None]:
    """Train a model again as it was given, and return the comparison and that baseline run.

    `whole` has the settings for the whole model, which differ from those of a run that began small.
    Further runs take their randomness from `other_seeds`. They are `pairs - 1` more pairs or, if
    one pair's examples alone would name a winner, more twins.
    """
    actions = (step.decision.action.op for step in first.controller.steps)
    has_changed = first.plan.setup.climb or LifecycleOp.GERMINATE in actions
    twin = _best_twin(_twin_plan(first, whole), train) if has_changed else None
    found = [_scored(first, twin or first)]
    spread = over_examples(found[0].paired)
    if twin and pairs > 1:
        for number, rng_seeds in enumerate(other_seeds[: pairs - 1], 2):
            plan, which = _redrawn(first.plan, rng_seeds), f"of pair {number} of {pairs}"
            grown = train(f"grown_{number}", f"the grown model {which}", plan)
            plan = replace(whole, spec=plan.spec, start=plan.start, optimizer=twin.plan.optimizer)
            plan = _twin_plan(grown, plan)
            found.append(_scored(grown, train(f"twin_{number}", f"the twin {which}", plan)))
        spread = over_pairs([each.paired for each in found])
    elif twin and abs(found[0].paired.diff) > spread.margin:
        scores = [found[0].paired.scores[1]]
        for number, rng_seeds in enumerate(other_seeds[:MORE_TWINS], 2):
            about = "the twin with another random seed, to see how much is luck"
            again = train(f"twin_again_{number}", about, _redrawn(twin.plan, rng_seeds))
            scores.append(_scored(first, again).paired.scores[1])
        spread = over_twins(found[0].paired, scores)

    diverged = map(sum, zip(*(each.diverged for each in found), strict=True))
    sides = list(map(_side, (first, twin or first), diverged))
    task = first.plan.setup.task
    example, paired = task.analysis.example, [each.paired for each in found]
    by_clock = not first.plan.length.batches  # beside another length, minutes are only a limit
    with first.compactly():
        verdict = comparison_of(sides, example, paired, spread, task.objective, task.verdict_split)
    return replace(verdict, _has_twin=bool(twin), _by_clock=by_clock), twin


def _best_twin(plan: RunPlan, train: Train) -> TrainingRun:
    """Return the baseline trained with no added modules, at its best of up to 3 learning rates."""
    if not isinstance(optimizer := plan.optimizer, DefaultOptimizer):
        return train("twin", "the ungrown twin", plan)
    plans = (replace(plan, optimizer=optimizer.times(factor)) for factor in RATE_FACTORS)
    twins = (
        train(f"twin_rate_{number}", f"the ungrown twin, with {each.optimizer}", each)
        for number, each in enumerate(plans, 1)
    )
    return max(twins, key=lambda twin: twin.best_signed_score)


def _twin_plan(grown: TrainingRun, plan: RunPlan) -> RunPlan:
    """Return the settings for a baseline run that never grows, with the compute that `grown` took.

    It needs no trial of its own, so it trains for that trial's share of the budget too.
    """
    budget, length = grown.controller.budget, plan.length
    if length.batches and budget.spent:
        size = length.batch_size or plan.setup.task.batch_size
        # If a callback stopped it, both stop at the same share of their schedules.
        whole = 1 if grown.controller.done else length.batches / grown.progress.paid
        length = replace(
            length, batches=whole * budget.spent / budget.allowance / size, batch_size=size
        )
    spec = replace(plan.spec, policy=NeverTamiyo)
    return replace(plan, spec=spec, length=length, trial=0.0, trial_seconds=0.0)


def _redrawn(plan: RunPlan, rng_seeds: RngSeeds) -> RunPlan:
    """Return a run's settings with new random seeds and a new starting batch, for a repeat run."""
    most = min(MOST_SKIPPED, int(plan.length.epoch or MOST_SKIPPED))
    start = 0, random.Random(rng_seeds.batches).randrange(max(most, 1))
    return replace(plan, spec=replace(plan.spec, rng_seeds=rng_seeds), start=start)


def _scored(grown: TrainingRun, twin: TrainingRun) -> _Scores:
    first, second = grown.plan.setup.task, twin.plan.setup.task
    models, axis = (as_grown(grown.host), as_grown(twin.host)), grown.controller.costs.batch_axis
    with grown.compactly(), evaluating(first.loss_parts), evaluating(second.loss_parts):
        objectives = first.objective, second.objective
        paired = paired_scores(models, objectives, first.scoring("test"), axis)
    own, twins = (sum(step.rolled_back for step in run.controller.steps) for run in (grown, twin))
    return _Scores(paired, (own, twins))


def _side(run: TrainingRun, diverged: int) -> Trained:
    task = run.plan.setup.task
    flops, loss = run.controller.budget.spent, task.objective.own_loss
    return Trained(as_grown(run.host), flops, diverged, run.seconds, loss)
