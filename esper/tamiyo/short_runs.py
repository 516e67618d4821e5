"""This module fits the default policy to runs that are short, or that do not charge for compute.

The shipped network was fitted to long episodes, in which a seed trains unseen for a step, blends in
over three more, and pays for its compute in batches. `python -m experiments.defaults.short_runs`
measures what these rules add.
"""

from dataclasses import dataclass, replace
from functools import partial

from esper.leyline.actions import AT_ONCE, TEMPOS, FactoredAction, LifecycleOp, TamiyoDecision
from esper.leyline.reports import Candidate, Reports, SeedStateReport
from esper.leyline.signals import StepMetrics, TrainingSignals
from esper.tamiyo.masks import ActionMasks
from esper.tamiyo.policy import PolicyFactory, TamiyoPolicy

LONG_RUN = 8  # steps; a run of this many has time for the usual stages
UNCHANGED = 0.01  # a new seed that changes the features by less than this share is the identity
SURE = 0.95  # the least probability of growing; when hurried, a doubtful seed harms a sound model


def with_short_runs(factory: PolicyFactory, charges_compute: bool) -> PolicyFactory:
    """Return a factory of policies that decide as `factory`'s do, but hurry in a short run."""
    return partial(_hurried, factory, charges_compute)


def _hurried(factory: PolicyFactory, charges_compute: bool, rng_seed: int) -> TamiyoPolicy:
    return ShortRunTamiyo(factory(rng_seed), charges_compute)


@dataclass
class ShortRunTamiyo:
    """This policy lets another choose the seeds and, in a short run, brings them in sooner."""

    chooser: TamiyoPolicy
    charges_compute: bool  # whether a seed's compute costs the model batches

    def decide(
        self, signals: TrainingSignals, reports: Reports, masks: ActionMasks
    ) -> TamiyoDecision:
        """Return the other policy's decision, with a tempo that fits the steps that are left."""
        now = signals.metrics
        if not self.charges_compute:  # or it prefers a cheap seed to the one that helps
            reports = {slot: _without_prices(report) for slot, report in reports.items()}
        if now.episode_length >= LONG_RUN:
            return self.chooser.decide(signals, reports, masks)
        tempos = {
            (slot, name): fitting_tempo(seed, now)
            for slot, report in reports.items()
            for name, seed in report.candidates.items()
        }
        too_slow = {pair for pair, tempo in tempos.items() if tempo is None}
        if len(too_slow) < len(tempos):  # a hurried seed gets as far as another in a longer run
            longer = replace(now, episode_length=now.episode_length + min(TEMPOS))
            signals = replace(signals, metrics=longer)
        decision = self.chooser.decide(signals, reports, _barring(too_slow, masks, reports))
        action = decision.action
        if (tempo := tempos.get((action.slot, action.blueprint))) is None:
            return decision
        if decision.confidence < SURE:
            reason = f"{decision.reason}, which is too little for so short a run"
            return TamiyoDecision(FactoredAction(), reason)
        return replace(decision, action=replace(action, tempo=tempo))


def fitting_tempo(seed: Candidate, now: StepMetrics) -> int | None:
    """Return the steps in which a short run blends a seed in, or None if it is too late for it.

    A seed that starts as the identity needs no blending. Any other trains unseen for a step, and
    reaches its full weight a step before the end. Only a run of one step grows in its last.
    """
    left = now.episode_length - now.step
    if seed.initial_change < UNCHANGED:
        return AT_ONCE if left > 1 or not now.step else None
    return min(left - 2, *TEMPOS) if left > 2 else None


def _without_prices(report: SeedStateReport) -> SeedStateReport:
    return replace(report, prices=dict.fromkeys(report.prices, 0.0))


def _barring(pairs: set[tuple[str, str]], masks: ActionMasks, reports: Reports) -> ActionMasks:
    """Return masks that also forbid these seeds, and growth in a slot that is left with none."""
    masks = replace(masks, barred=masks.barred | pairs)
    free = tuple(
        slot
        for slot in masks.slots_for[LifecycleOp.GERMINATE]
        if any(masks.affords(slot, name) for name in reports[slot].candidates)
    )
    return replace(masks, slots_for={**masks.slots_for, LifecycleOp.GERMINATE: free})
