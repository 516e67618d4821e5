"""This module has the learned policy that picks modules to add, and explains each decision."""

import math

from esper.leyline.actions import TEMPOS, FactoredAction, LifecycleOp, TamiyoDecision
from esper.leyline.reports import Metrics, Reports, SeedStateReport
from esper.leyline.signals import StepMetrics, TrainingSignals
from esper.tamiyo.heads import PolicyNetwork
from esper.tamiyo.learned import LearnedTamiyo, View
from esper.tamiyo.masks import ActionMasks
from esper.tamiyo.slotwise.features import space_of
from esper.tamiyo.slotwise.network import Encoding
from esper.tamiyo.slotwise.pruning import HarmWatch


def is_too_late(signals: TrainingSignals) -> bool:
    """Tell whether too few training steps are left to add a module and fade its output in."""
    return signals.metrics.episode_length - signals.metrics.step <= min(TEMPOS)


class SlotwiseTamiyo(LearnedTamiyo):
    """This policy adds modules as its network says and, if deterministic, removes harmful ones.

    Sampled actions are left alone, since PPO needs them to be the network's own.
    """

    def __init__(
        self, network: PolicyNetwork, view: View, rng_seed: int, deterministic: bool = False
    ) -> None:
        super().__init__(network, view, rng_seed, deterministic)
        self._watch = HarmWatch()

    def decide(
        self, signals: TrainingSignals, reports: Reports, masks: ActionMasks
    ) -> TamiyoDecision:
        """Return the network's decision, unless a harmful added module must be removed first."""
        own = super().decide(signals, reports, self._watch.narrowed(masks, reports))
        pruning = self._watch.pruning(signals.metrics, reports) if self._deterministic else None
        return pruning if pruning and masks.allows(pruning.action) else own

    def _reason(
        self,
        action: FactoredAction,
        features: Encoding,
        signals: TrainingSignals,
        reports: Reports,
        masks: ActionMasks,
    ) -> str:
        space = space_of(reports)
        gains = {
            (slot, name): math.sinh(gain)
            for slot, own in zip(space.slots, features.gains.clamp(-9, 9).tolist(), strict=True)
            for name, gain in zip(space.blueprints, own, strict=True)
            if masks.allows(FactoredAction(LifecycleOp.GERMINATE, slot, name))
        }

        def offer(slot: str, name: str) -> str:
            gain = gains[slot, name] if self._network.is_fitted else None
            return _describe_candidate(reports[slot], name, gain)

        if action.op is LifecycleOp.GERMINATE:
            return offer(action.slot, action.blueprint)
        if action.op is not LifecycleOp.WAIT:
            return _describe_seed(reports[action.slot], signals.metrics)
        if is_too_late(signals):
            return "too few steps are left to blend a seed in"
        if gains and self._network.is_fitted:
            return f"at best, {offer(*max(gains, key=gains.__getitem__))}"
        return "the policy prefers to wait" if gains else "no slot is free for a seed"


def _describe_candidate(report: SeedStateReport, name: str, gain: float | None) -> str:
    """Return a sentence on what adding a module would cost and, if known, its predicted gain."""
    cost = f"{report.prices[name]:.0%} more compute an example and " if report.prices[name] else ""
    cost += f"{report.candidates[name].params:,} parameters"
    promise = "takes" if gain is None else f"should bring {gain:+.1f} points, after paying for"
    return f"{name} in {report.slot} {promise} {cost}"


def _describe_seed(report: SeedStateReport, now: StepMetrics) -> str:
    """Return a sentence on how much an added module improves the score, and its compute cost."""
    quality, loss = report.metrics.counterfactual_contribution, report.metrics.loss_contribution
    worth = "has not been seen yet"
    if quality is not None and loss is not None:
        without = Metrics(now.val_loss + loss, now.val_quality - quality)
        points = now.units.gain(without, Metrics(now.val_loss, now.val_quality))
        worth = f"contributes {points:+.1f} points"
    return f"{report.blueprint} in {report.slot} {worth}, for {report.cost:.0%} more compute"
