"""This module converts between Esper's policies and outside agents, which read and write arrays."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from esper.config import TrainingConfig
from esper.leyline.actions import WAKE, WAKING, FactoredAction, LifecycleOp, TamiyoDecision
from esper.leyline.reports import Reports
from esper.leyline.rules import LifecycleRules
from esper.leyline.signals import TrainingSignals
from esper.leyline.traces import HostState
from esper.tamiyo.features import Features, observe
from esper.tamiyo.masks import ActionMasks, masks_of, why_illegal
from esper.tamiyo.offers import accepted_rung
from esper.tamiyo.policy import Starter
from esper.tamiyo.space import HEADS, ActionSpace

Observation = NDArray[np.float32]
Indices = NDArray[np.int64]
Mask = NDArray[np.bool_]
Predict = Callable[[Observation, Mask], Indices]
LIMIT = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Codec:
    """This class converts Esper's observations, masks and actions to and from Gymnasium arrays.

    The first head is the move: an op with its slot, or `wake`. Which slots are legal depends on
    the op, and masks for one head at a time could not say so.
    """

    space: ActionSpace
    features: Features

    @cached_property
    def heads(self) -> dict[str, tuple[Any, ...]]:
        """Return the possible values of each dimension of the MultiDiscrete action, by name."""
        wait, *others = LifecycleOp
        moves: tuple[tuple[str, str], ...]
        moves = (wait, ""), *((op, slot) for op in others for slot in self.space.slots)
        moves += ((WAKE, ""),) * self.space.wakes
        return {"move": moves, **{head: self.space.values[head] for head in HEADS[2:]}}

    def observation(self, signals: TrainingSignals, reports: Reports) -> Observation:
        """Return the model's training statistics as the agent's float32 observation vector."""
        values = np.array(observe(signals, reports, self.features))
        return values.clip(-LIMIT, LIMIT).astype(np.float32)

    def mask(self, masks: ActionMasks) -> Mask:
        """Return a flat boolean action mask, which is true for each legal value of each head."""
        moves, blueprints, *others = self.heads.values()
        legal = [
            masks.can_wake if op == WAKE else not slot or slot in masks.slots_for[op]
            for op, slot in moves
        ]
        free = masks.slots_for[LifecycleOp.GERMINATE]
        legal += [not free or any(masks.affords(s, name) for s in free) for name in blueprints]
        return np.array(legal + [True] * sum(map(len, others)))

    def action(
        self, indices: Indices, state: HostState, masks: ActionMasks
    ) -> tuple[FactoredAction, str | None]:
        """Decode Gymnasium's indices to an action, or to a no-op and a reason if it is illegal."""
        move, *details = map(int, indices)
        op, slot = self.heads["move"][move]
        if op is LifecycleOp.WAIT:
            return FactoredAction(), None
        if op == WAKE:
            action = WAKING
        else:
            first = self.space.encode(FactoredAction(op, slot, self.space.blueprints[0]))[:2]
            action = self.space.decode([*first, *details])
        reason = why_illegal(action, state.signals, state.reports, masks)
        return FactoredAction() if reason else action, reason


@dataclass(frozen=True)
class AgentPolicy:
    """This class lets an agent trained in Gymnasium decide which modules `esper.grow` adds."""

    codec: Codec
    predict: Predict
    lifecycle_rules: LifecycleRules  # `grow` plays it under these
    config: TrainingConfig  # its environment's, on whose hosts `evaluate` plays it

    @property
    def starting_rung(self) -> Starter | None:
        """This offers the agent each starting size in turn, if its environment did."""
        return partial(accepted_rung, accepts=self._accepts) if self.codec.space.wakes else None

    def _accepts(self, offer: HostState) -> bool:
        return self.decide(offer.signals, offer.reports, masks_of(offer)).action.wakes

    def decide(
        self, signals: TrainingSignals, reports: Reports, masks: ActionMasks
    ) -> TamiyoDecision:
        """Return the agent's action for the current state, or a no-op if that action is illegal."""
        indices = self.predict(self.codec.observation(signals, reports), self.codec.mask(masks))
        action, why_not = self.codec.action(indices, HostState(signals, reports), masks)
        return TamiyoDecision(action, why_not or "by the agent")
