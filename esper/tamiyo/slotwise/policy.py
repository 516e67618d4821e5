"""The slotwise network, acting one step at a time and saying why."""

import math

from esper.leyline.actions import TEMPOS, FactoredAction, LifecycleOp
from esper.leyline.reports import Reports, SeedStateReport
from esper.leyline.signals import TrainingSignals
from esper.tamiyo.learned import LearnedTamiyo
from esper.tamiyo.masks import ActionMasks
from esper.tamiyo.slotwise.features import space_of
from esper.tamiyo.slotwise.network import Reading
from esper.tamiyo.units import in_nats


def is_too_late(signals: TrainingSignals) -> bool:
    """To train a seed unseen for a step, and then blend it in."""
    return signals.metrics.episode_length - signals.metrics.step <= min(TEMPOS)


class SlotwiseTamiyo(LearnedTamiyo):
    def _reason(
        self,
        action: FactoredAction,
        features: Reading,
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
            return _offer(reports[slot], name, gain)

        if action.op is LifecycleOp.GERMINATE:
            return offer(action.slot, action.blueprint)
        if action.op is not LifecycleOp.WAIT:
            _, scaled = in_nats(signals, reports)
            return _standing(scaled[action.slot])
        if is_too_late(signals):
            return "too few steps are left to blend a seed in"
        if gains and self._network.is_fitted:
            return f"at best, {offer(*max(gains, key=gains.__getitem__))}"
        return "she prefers to wait" if gains else "no slot is free for a seed"


def _offer(report: SeedStateReport, name: str, gain: float | None) -> str:
    cost = f"{report.prices[name]:.0%} more compute an example"
    cost += f" and {report.candidates[name].params:,} parameters"
    promise = "takes" if gain is None else f"should bring {gain:+.1f} points, after paying for"
    return f"{name} in {report.slot} {promise} {cost}"


def _standing(report: SeedStateReport) -> str:
    points = report.metrics.counterfactual_contribution
    worth = "has not been seen yet" if points is None else f"contributes {points:+.1f} points"
    return f"{report.blueprint} in {report.slot} {worth}, for {report.cost:.0%} more compute"
