"""This module has the rule that picks a model's starting size, and wakes it when capacity binds.

Its constants were chosen with `python -m experiments.standard choosing` and `waking`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice

from esper.config import HeuristicConfig
from esper.leyline.actions import WAKING, FactoredAction, LifecycleOp, TamiyoDecision
from esper.leyline.reports import Reports, Rung
from esper.leyline.signals import StepMetrics, TrainingSignals
from esper.tamiyo.masks import ActionMasks
from esper.tamiyo.policy import PolicyFactory, TamiyoPolicy

# A size is well fed once it trains on this many examples, or tokens, for each of its parameters.
EXAMPLES_PER_PARAMETER, TOKENS_PER_PARAMETER = 0.8, 6.0
ENOUGH_EPOCHS = 20  # beyond these, more passes over the same data gain nothing
LEAST_BATCH_RATIO = 1.2  # times the batches, for a smaller size to be worth its lost capacity

WAKING_SHARES = 0.15, 0.5  # of the budget; earlier the curve says little, and later waking loses
FLAT = -0.02  # the slope of the training loss against the steps taken, both in logarithms
OVERFITTING = 1.2  # the validation loss over the training loss
LEARNED = 0.9  # of the first loss; above it a flat curve is a slow start

# A whole model will learn its training data by heart if it has this many parameters for each
# example, gets this many epochs, and soon cuts its loss to this share. A seed cannot help it.
MEMORISING_PARAMETERS, MEMORISING_EPOCHS, MEMORISING_LOSS = 5, 10, 0.5
JUDGED_AFTER = 0.2  # of the budget


def data_per_need(rung: Rung) -> float:
    """Return how much data the budget buys a size, as a multiple of what its parameters need."""
    if rung.targets > rung.examples:
        return rung.targets / rung.params / TOKENS_PER_PARAMETER
    return rung.examples / rung.params / EXAMPLES_PER_PARAMETER


def starting_rung(ladder: Sequence[Rung], rule: HeuristicConfig | None = None) -> int:
    """Return the largest size that the budget feeds well, unless a smaller one would not help.

    One does not if it only repeats the data more often, or is far slower for the same FLOPs. It
    reads no further down the ladder than it must, since each rung takes time to prove.
    """
    rule = rule or HeuristicConfig()
    for index, rung in enumerate(ladder):
        is_fed = data_per_need(rung) >= rule.data_per_parameter
        has_enough = is_fed or (rung.epochs or 0) >= ENOUGH_EPOCHS
        if has_enough or not (below := next(islice(ladder, index + 1, None), None)):
            break
        slowdown = below.time * below.batches / ladder[0].batches
        if slowdown > rule.most_slowdown or below.batches < LEAST_BATCH_RATIO * rung.batches:
            break
    return index


def _is_memorising(signals: TrainingSignals) -> bool:
    """Tell whether a model can, or as far as is known may, learn its training data by heart."""
    now = signals.metrics
    if not now.epoch_examples or now.host_params < MEMORISING_PARAMETERS * now.epoch_examples:
        return False
    epochs = now.planned_flops / now.host_flops / now.epoch_examples
    is_fitting = now.train_loss < MEMORISING_LOSS * signals.initial_loss
    is_early = now.step < JUDGED_AFTER * now.episode_length
    return epochs >= MEMORISING_EPOCHS and (is_fitting or is_early)


def with_sizing(factory: PolicyFactory, rule: HeuristicConfig | None = None) -> PolicyFactory:
    """Return a factory of policies that size the model by rule, and leave seeds to `factory`'s."""
    return partial(_sized, factory, rule)


def _sized(factory: PolicyFactory, rule: HeuristicConfig | None, rng_seed: int) -> TamiyoPolicy:
    return SizingTamiyo(factory(rng_seed), rule)


@dataclass
class SizingTamiyo:
    """This policy starts a model small and wakes it by rule. Once it is whole, another decides."""

    for_seeds: TamiyoPolicy
    rule: HeuristicConfig | None = None  # only its settings for the starting size are read
    _losses: list[float] = field(default_factory=list)  # in training, after each step
    _woke_at: int = 0

    def starting_rung(self, ladder: Sequence[Rung]) -> int:
        """Return the rung at which the rule starts a model."""
        return starting_rung(ladder, self.rule)

    def decide(
        self, signals: TrainingSignals, reports: Reports, masks: ActionMasks
    ) -> TamiyoDecision:
        """Return whether to wake the next rung or, for a whole model, the other policy's action."""
        if is_memorising := _is_memorising(signals):
            masks = replace(masks, slots_for={**masks.slots_for, LifecycleOp.GERMINATE: ()})
        own = self.for_seeds.decide(signals, reports, masks)  # its memory needs every step
        self._losses.append(signals.metrics.train_loss)
        if not masks.can_wake:
            if is_memorising and own.action.op is LifecycleOp.WAIT:
                return replace(own, reason="the model may be large enough for its data")
            return own
        if reason := self._reason_to_stay(signals.metrics):
            return TamiyoDecision(FactoredAction(), reason)
        self._woke_at, above = (
            signals.metrics.step,
            signals.metrics.ladder[signals.metrics.rung - 1],
        )
        reason = f"the training loss has levelled off, so it goes on with {above.description}"
        return TamiyoDecision(WAKING, reason)

    def _reason_to_stay(self, now: StepMetrics) -> str | None:
        share, earlier = now.step / now.episode_length, (now.step + 1) // 2
        if share > WAKING_SHARES[1]:
            return "too little of the budget is left for a larger size"
        if share < WAKING_SHARES[0] or earlier <= self._woke_at + 1:
            return "it is too early to judge this size"
        before, latest = self._losses[earlier], now.train_loss
        if not 0 < latest < LEARNED * self._losses[0] or before <= 0:
            return "the training loss does not show that capacity binds"
        if now.val_loss > OVERFITTING * latest:
            return "it fits the training data better than the validation data"
        # Each loss is a mean over its step, so it stands for that step's middle.
        slope = math.log(latest / before) / math.log((now.step - 0.5) / (earlier - 0.5))
        return None if slope > FLAT else "it is still learning at this size"
