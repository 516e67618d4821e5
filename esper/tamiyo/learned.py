"""This module uses a trained policy network to choose when to add or remove a model's modules."""

import math
from typing import Any, Protocol

import torch
from torch import Tensor

from esper.leyline.actions import FactoredAction, TamiyoDecision
from esper.leyline.reports import Reports
from esper.leyline.signals import TrainingSignals
from esper.tamiyo.heads import MaskedCategorical, Memory, PolicyNetwork
from esper.tamiyo.masks import ActionMasks
from esper.tamiyo.space import ActionSpace


class View(Protocol):
    """A view turns a model's training state and legal actions into a policy network's inputs."""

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

    @torch.inference_mode()
    def decide(
        self, signals: TrainingSignals, reports: Reports, masks: ActionMasks
    ) -> TamiyoDecision:
        """Return the legal action that the policy network chooses for this training step."""
        space, masks = self._view.space(reports), self._view.offered(masks, signals, reports)
        observation = torch.tensor([[self._view.observe(signals, reports)]])
        features, self._memory = self._network(observation, self._memory)
        legal, affordable = torch.tensor(space.legal(masks)), torch.tensor(space.affordable(masks))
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
