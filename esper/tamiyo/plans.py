"""Plans: what to grow and when. They are what random search draws, and they replay as recipes."""

import random
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from esper.leyline.actions import (
    ARGUMENTS,
    TEMPOS,
    BlendStyle,
    FactoredAction,
    LifecycleOp,
    TamiyoDecision,
)
from esper.leyline.reports import Reports
from esper.leyline.signals import TrainingSignals
from esper.tamiyo.masks import ActionMasks
from esper.tamiyo.space import ActionSpace

Plan = Mapping[int, FactoredAction]  # germinations, by step


def random_plan(space: ActionSpace, episode_length: int, draw: random.Random) -> Plan:
    """One seed or more, each of any kind, and mostly early, as a researcher would try them."""
    plan, step = {}, -1
    for slot in draw.sample(space.slots, draw.randint(1, len(space.slots))):
        step += 1 + int(draw.expovariate(12 / episode_length))
        parts = {head: draw.choice(space.values[head]) for head in ARGUMENTS[LifecycleOp.GERMINATE]}
        plan[step] = replace(FactoredAction(LifecycleOp.GERMINATE, **parts), slot=slot)
    return plan


def quick_germination(slot: str, blueprint: str) -> FactoredAction:
    """A sigmoid starts slowly, and a seed is charged in full however little of it shows."""
    style = BlendStyle.LINEAR_ADD
    return FactoredAction(LifecycleOp.GERMINATE, slot, blueprint, style, min(TEMPOS))


class SeedsInTurn(NamedTuple):
    """A plain plan: from `start` on, a seed at each step, blended in as fast as can be."""

    start: int
    seeds: tuple[tuple[str, str], ...]  # each a slot and a blueprint

    def plan(self, style: BlendStyle = BlendStyle.LINEAR_ADD) -> Plan:
        numbered = enumerate(self.seeds, self.start)
        return {step: replace(quick_germination(*seed), style=style) for step, seed in numbered}


class PlannedTamiyo:
    """Germinates as planned, and moves each seed on as soon as it can."""

    def __init__(self, plan: Plan, rng_seed: int = 0) -> None:
        self._plan = plan

    def decide(
        self, signals: TrainingSignals, reports: Reports, masks: ActionMasks
    ) -> TamiyoDecision:
        planned = self._plan.get(signals.metrics.step)
        if planned and masks.allows(planned):
            return TamiyoDecision(planned, "as planned")
        for op in (LifecycleOp.ADVANCE, LifecycleOp.FOSSILIZE):
            for slot in masks.slots_for[op]:
                return TamiyoDecision(FactoredAction(op, slot), "its gate is open")
        return TamiyoDecision(FactoredAction(), "nothing is planned")
