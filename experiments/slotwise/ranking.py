"""The rival that reads nothing: it grows the seeds that gained most, on average, in forks."""

import math
from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean

from esper.leyline.actions import TamiyoDecision
from esper.leyline.reports import Reports
from esper.leyline.signals import TrainingSignals
from esper.leyline.slots import ordered_slots
from esper.simic.forks import Fork
from esper.tamiyo.masks import ActionMasks
from esper.tamiyo.plans import PlannedTamiyo, quick_germination

Ranking = dict[str, float]  # mean gains, squashed as hers are, by kind of seed


def kind_of(reports: Reports, slot: str, blueprint: str) -> str:
    slots = ordered_slots(reports)
    place = "last" if slot == slots[-1] else "first" if slot == slots[0] else "middle"
    others = "beside another" if any(own.stage.has_seed for own in reports.values()) else "alone"
    return f"{blueprint} in the {place} {reports[slot].surroundings.topology} slot, {others}"


def ranking_of(forks: Iterable[Fork], rent_weight: float) -> Ranking:
    gains = defaultdict(list)
    for fork in forks:
        for seed, gain in fork.gains(rent_weight).items():
            gains[kind_of(fork.states[-1].reports, *seed)].append(math.asinh(gain))
    return {kind: fmean(own) for kind, own in gains.items()}


class RankedTamiyo(PlannedTamiyo):
    """At each of its steps it grows the best kind of seed that is legal."""

    def __init__(self, ranking: Ranking, steps: range) -> None:
        super().__init__({})
        self._ranking, self._steps = ranking, steps

    def decide(
        self, signals: TrainingSignals, reports: Reports, masks: ActionMasks
    ) -> TamiyoDecision:
        seeds = (quick_germination(s, name) for s in reports for name in reports[s].prices)
        gains = {
            seed: self._ranking[kind]
            for seed in filter(masks.allows, seeds)
            if (kind := kind_of(reports, seed.slot, seed.blueprint)) in self._ranking
        }
        if gains and signals.metrics.step in self._steps:
            return TamiyoDecision(max(gains, key=gains.get), "it gained most in forks")
        return super().decide(signals, reports, masks)
