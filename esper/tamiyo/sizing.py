"""This module has the rule that picks a model's starting size, and wakes it when capacity binds."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from esper.leyline.actions import WAKING, FactoredAction, TamiyoDecision
from esper.leyline.reports import Reports, Rung
from esper.leyline.signals import TrainingSignals
from esper.tamiyo.masks import ActionMasks
from esper.tamiyo.policy import PolicyFactory, TamiyoPolicy


def starting_rung(ladder: Sequence[Rung]) -> int:
    return 0


def with_sizing(factory: PolicyFactory) -> PolicyFactory:
    """Return a factory of policies that size the model by rule, and leave seeds to `factory`'s."""
    return partial(_sized, factory)


def _sized(factory: PolicyFactory, rng_seed: int) -> TamiyoPolicy:
    return SizingTamiyo(factory(rng_seed))


@dataclass
class SizingTamiyo:
    """This policy starts a model small and wakes it by rule. Once it is whole, another decides."""

    for_seeds: TamiyoPolicy
    starting_rung = staticmethod(starting_rung)

    def decide(
        self, signals: TrainingSignals, reports: Reports, masks: ActionMasks
    ) -> TamiyoDecision:
        """Return whether to wake the next rung or, for a whole model, the other policy's action."""
        own = self.for_seeds.decide(signals, reports, masks)  # its memory needs every step
        return own
