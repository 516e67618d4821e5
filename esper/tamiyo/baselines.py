"""This module has two baseline policies: one never adds modules, and one acts at random."""

import random
from functools import partial
from typing import Any

from esper.config import PolicyConfig
from esper.leyline.actions import ARGUMENTS, WAKING, FactoredAction, LifecycleOp, TamiyoDecision
from esper.leyline.reports import Reports
from esper.leyline.signals import TrainingSignals
from esper.tamiyo.masks import ActionMasks
from esper.tamiyo.policy import HostSpec, PolicyFactory, Starter
from esper.tamiyo.space import ActionSpace


def build_never(host: HostSpec, settings: PolicyConfig) -> PolicyFactory:
    """Return a factory of policies that never add a module, for `policy=never`."""
    return NeverTamiyo


def build_random(host: HostSpec, settings: PolicyConfig) -> PolicyFactory:
    """Return a factory of policies that take random legal actions, for `policy=random`."""
    return partial(RandomTamiyo, host.space)


class NeverTamiyo:
    """This baseline policy always waits, so the model trains with no modules added."""

    def __init__(self, rng_seed: int = 0) -> None:
        pass

    def decide(
        self, signals: TrainingSignals, reports: Reports, masks: ActionMasks
    ) -> TamiyoDecision:
        """Return the decision to wait."""
        return TamiyoDecision(FactoredAction(), "never grows")


class RandomTamiyo:
    """This policy takes a random legal action at every step."""

    def __init__(self, space: ActionSpace, rng_seed: int) -> None:
        self._space, self._random = space, random.Random(rng_seed)

    @property
    def starting_rung(self) -> Starter | None:
        """This draws a starting size, in a run whose hosts may start small."""
        return (lambda ladder: self._random.randrange(len(ladder))) if self._space.wakes else None

    def decide(
        self, signals: TrainingSignals, reports: Reports, masks: ActionMasks
    ) -> TamiyoDecision:
        """Return a random legal action, drawing first its operation and then each argument."""
        ops = [op for op in LifecycleOp if masks.slots_for[op]]
        if masks.can_wake:  # then the only other legal op is WAIT
            return TamiyoDecision(self._random.choice([FactoredAction(), WAKING]), "by chance", 0.5)
        op = self._random.choice(ops)
        values = {**self._space.values, "slot": masks.slots_for[op]}
        parts: dict[str, Any] = {}
        for head in ARGUMENTS[op]:
            legal = (
                v for v in values[head] if head != "blueprint" or masks.affords(parts["slot"], v)
            )
            parts[head] = self._random.choice(list(legal))
        return TamiyoDecision(FactoredAction(op, **parts), "by chance", 1 / len(ops))
