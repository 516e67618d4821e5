"""The one interface of every policy, and the two baselines that need no thought."""

import random
from collections.abc import Callable
from typing import Any, Protocol

from esper.leyline.actions import ARGUMENTS, FactoredAction, LifecycleOp, TamiyoDecision
from esper.leyline.reports import Reports
from esper.leyline.signals import TrainingSignals
from esper.tamiyo.masks import ActionMasks
from esper.tamiyo.space import ActionSpace


class TamiyoPolicy(Protocol):
    """Decides for one host through one episode, so it may remember what it has seen."""

    def decide(
        self, signals: TrainingSignals, reports: Reports, masks: ActionMasks
    ) -> TamiyoDecision: ...


PolicyFactory = Callable[[int], TamiyoPolicy]  # from the seed of the episode's random stream


class NeverTamiyo:
    def __init__(self, seed: int = 0) -> None:
        pass

    def decide(
        self, signals: TrainingSignals, reports: Reports, masks: ActionMasks
    ) -> TamiyoDecision:
        return TamiyoDecision(FactoredAction(), "never grows")


class RandomTamiyo:
    """Draws evenly among the legal ops, then among that op's slots, then for each other head."""

    def __init__(self, space: ActionSpace, seed: int) -> None:
        self._space, self._random = space, random.Random(seed)

    def decide(
        self, signals: TrainingSignals, reports: Reports, masks: ActionMasks
    ) -> TamiyoDecision:
        ops = [op for op in LifecycleOp if masks.slots_for[op]]
        op = self._random.choice(ops)
        values = {**self._space.values, "slot": masks.slots_for[op]}
        parts: dict[str, Any] = {}
        for head in ARGUMENTS[op]:
            legal = (
                v for v in values[head] if head != "blueprint" or masks.affords(parts["slot"], v)
            )
            parts[head] = self._random.choice(list(legal))
        return TamiyoDecision(FactoredAction(op, **parts), "by chance", 1 / len(ops))
