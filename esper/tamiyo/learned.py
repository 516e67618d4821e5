"""This module uses a trained policy network to choose when to add or remove a model's modules."""

import math
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from esper.leyline.actions import WAKING, FactoredAction, TamiyoDecision
from esper.leyline.reports import Reports, Rung
from esper.leyline.signals import TrainingSignals
from esper.leyline.traces import HostState
from esper.tamiyo.heads import MaskedCategorical, Memory, PolicyNetwork
from esper.tamiyo.masks import ActionMasks, masks_of
from esper.tamiyo.offers import accepted_rung
from esper.tamiyo.policy import Starter
from esper.tamiyo.space import ActionSpace


class View(Protocol):
    """A view turns a model's training state and legal actions into a policy network's inputs."""

    @property
    def wakes(self) -> bool:
        """This tells whether the network chooses a starting size and wakes dormant parts."""

    def observe(self, signals: TrainingSignals, reports: Reports) -> list[Any]:
        """Return the policy network's input, computed from a model's training metrics."""

    def space(self, reports: Reports) -> ActionSpace:
        """Return the action space: where the policy may add modules, and of which kinds."""

    def offered(
        self, masks: ActionMasks, signals: TrainingSignals, reports: Reports
    ) -> ActionMasks:
        """Return the action masks, restricted to the actions that this network may choose."""


class LearnedTamiyo:
    """This policy samples its actions from a recurrent network, or takes the most probable."""

    def __init__(
        self, network: PolicyNetwork, view: View, rng_seed: int, deterministic: bool = False
    ) -> None:
        self._network, self._view, self._deterministic = network, view, deterministic
        self._stream = torch.Generator().manual_seed(rng_seed)
        self._memory: Memory | None = None
        self.offers: list[TamiyoDecision] = []  # its answer to each starting size

    @property
    def starting_rung(self) -> Starter | None:
        """This chooses a starting size, if the network was trained to."""
        return self._choose_start if self._view.wakes else None

    def _choose_start(self, ladder: Sequence[Rung]) -> int:
        """Sample a starting rung or, if deterministic, take the median of that distribution.

        The likeliest answer to each offer would start too low: several unlikely acceptances in a
        row add up to a likely one.
        """
        all_declined = 1.0  # the probability of that, so far

        def accepts(offer: HostState) -> bool:
            nonlocal all_declined
            self.offers.append(
                answer := self._decide(offer.signals, offer.reports, masks_of(offer))
            )
            all_declined *= 1 - answer.confidence if answer.action.wakes else answer.confidence
            return all_declined < 0.5 if self._deterministic else answer.action.wakes

        start = accepted_rung(ladder, accepts)
        self._memory = None  # `grow` asks one policy for the size, and trains with another
        return start

    def decide(
        self, signals: TrainingSignals, reports: Reports, masks: ActionMasks
    ) -> TamiyoDecision:
        """Return the legal action that the policy network chooses for this training step."""
        return self._decide(signals, reports, masks)

    @torch.inference_mode()
    def _decide(
        self, signals: TrainingSignals, reports: Reports, masks: ActionMasks
    ) -> TamiyoDecision:
        space, masks = self._view.space(reports), self._view.offered(masks, signals, reports)
        observation = torch.tensor([[self._view.observe(signals, reports)]])
        features, self._memory = self._network(observation, self._memory)
        legal, affordable = torch.tensor(space.legal(masks)), torch.tensor(space.affordable(masks))
        if signals.metrics.rung:  # it can only wait or wake, and neither reads another head
            logits = self._network.logits(features[0, 0], legal, affordable).op
            op = self._pick(0, ops := MaskedCategorical(logits, legal.any(-1)))
            action, log_prob = WAKING if op else FactoredAction(), ops.log_prob(op).item()
            return TamiyoDecision(
                action, _about_size(action, signals), math.exp(log_prob), log_prob
            )
        choice = self._network.choose(features[0, 0], legal, self._pick, affordable)
        action, log_probs = space.decode(choice.indices.tolist()), choice.log_probs.tolist()
        reason = self._reason(action, features[0, 0], signals, reports, masks)
        return TamiyoDecision(action, reason, math.exp(log_probs[0]), sum(log_probs))

    def _reason(
        self,
        action: FactoredAction,
        features: Any,
        signals: TrainingSignals,
        reports: Reports,
        masks: ActionMasks,
    ) -> str:
        return "the network's likeliest" if self._deterministic else "sampled from the network"

    def _pick(self, _head: int, distribution: MaskedCategorical) -> Tensor:
        return distribution.mode() if self._deterministic else distribution.sample(self._stream)


def _about_size(action: FactoredAction, signals: TrainingSignals) -> str:
    above = signals.metrics.ladder[signals.metrics.rung - 1].description
    return f"the network expects the budget {'to' if action.wakes else 'not to'} pay for {above}"
