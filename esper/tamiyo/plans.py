"""This module defines plans: fixed lists of modules to add to a model at given training steps."""

import random
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from esper.leyline.actions import (
    ARGUMENTS,
    TEMPOS,
    WAKING,
    BlendStyle,
    FactoredAction,
    LifecycleOp,
    TamiyoDecision,
)
from esper.leyline.reports import Reports
from esper.leyline.signals import TrainingSignals
from esper.tamiyo.masks import ActionMasks
from esper.tamiyo.policy import Starter, starting_at
from esper.tamiyo.space import ActionSpace

Plan = Mapping[int, FactoredAction]  # germinations and wakings, by step


def random_plan(space: ActionSpace, episode_length: int, draw: random.Random) -> Plan:
    """Return random modules to add to a model, keyed by training step, most of them early."""
    plan, step = {}, -1
    for slot in draw.sample(space.slots, draw.randint(1, len(space.slots))):
        step += 1 + int(draw.expovariate(12 / episode_length))
        parts = {head: draw.choice(space.values[head]) for head in ARGUMENTS[LifecycleOp.GERMINATE]}
        plan[step] = replace(FactoredAction(LifecycleOp.GERMINATE, **parts), slot=slot)
    return plan


def random_climb(rungs: int, episode_length: int, draw: random.Random) -> tuple[Plan, int]:
    """Return up to two wakings in the first half of an episode, and a random starting rung."""
    start, steps = draw.randrange(rungs), range(1, episode_length // 2 + 1)
    count = min(draw.choice((0, 0, 1, 2)), start, len(steps))
    return dict.fromkeys(draw.sample(steps, count), WAKING), start


def quick_germination(slot: str, blueprint: str) -> FactoredAction:
    """Return the action that adds a module and raises its output's weight as fast as allowed.

    A sigmoid starts slowly, and a seed costs its full compute however small its alpha is.
    """
    style = BlendStyle.LINEAR_ADD
    return FactoredAction(LifecycleOp.GERMINATE, slot, blueprint, style, min(TEMPOS))


class SeedsInTurn(NamedTuple):
    """This lists modules to add to a model, one per training step, beginning at step `start`."""

    start: int
    seeds: tuple[tuple[str, str], ...]  # each a slot and a blueprint

    def plan(self, style: BlendStyle = BlendStyle.LINEAR_ADD) -> Plan:
        """Return the actions that add the listed modules, keyed by training step."""
        numbered = enumerate(self.seeds, self.start)
        return {step: replace(quick_germination(*seed), style=style) for step, seed in numbered}


class PlannedTamiyo:
    """This policy adds given modules at fixed training steps, and keeps them all permanently."""

    def __init__(self, plan: Plan, rng_seed: int = 0, start: int = 0) -> None:
        self._plan, self._start = plan, start

    @property
    def starting_rung(self) -> Starter | None:
        """This chooses the plan's first size, or the smallest of a model that has no such rung."""
        return starting_at(self._start)

    def decide(
        self, signals: TrainingSignals, reports: Reports, masks: ActionMasks
    ) -> TamiyoDecision:
        """Return the action listed for this step if legal; else advance an added module or wait."""
        planned = self._plan.get(signals.metrics.step)
        if planned and masks.allows(planned):
            return TamiyoDecision(planned, "as planned")
        for op in (LifecycleOp.ADVANCE, LifecycleOp.FOSSILIZE):
            for slot in masks.slots_for[op]:
                return TamiyoDecision(FactoredAction(op, slot), "its gate is open")
        return TamiyoDecision(FactoredAction(), "nothing is planned")
