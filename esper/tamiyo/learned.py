"""The learned policy: the network, acting one step at a time."""

import math

import torch
from torch import Tensor

from esper.leyline.actions import TamiyoDecision
from esper.leyline.reports import Reports
from esper.leyline.signals import TrainingSignals
from esper.tamiyo.distributions import MaskedCategorical
from esper.tamiyo.features import Features, observe
from esper.tamiyo.masks import ActionMasks
from esper.tamiyo.network import ActorCritic, Memory


class LearnedTamiyo:
    def __init__(
        self,
        network: ActorCritic,
        features: Features,
        rng_seed: int,
        deterministic: bool = False,
    ) -> None:
        self._network, self._features = network, features
        self._deterministic = deterministic
        self._stream = torch.Generator().manual_seed(rng_seed)
        self._memory: Memory | None = None

    @torch.inference_mode()
    def decide(
        self, signals: TrainingSignals, reports: Reports, masks: ActionMasks
    ) -> TamiyoDecision:
        space = self._network.space
        observation = torch.tensor([[observe(signals, reports, self._features)]])
        features, self._memory = self._network(observation, self._memory)
        legal = torch.tensor(space.legal(masks))
        is_limited = masks.over_budget or masks.barred
        affordable = torch.tensor(space.affordable(masks)) if is_limited else None
        choice = self._network.choose(features[0, 0], legal, self._pick, affordable)
        log_probs = choice.log_probs.tolist()
        return TamiyoDecision(
            space.decode(choice.indices.tolist()),
            "the network's likeliest" if self._deterministic else "sampled from the network",
            confidence=math.exp(log_probs[0]),
            log_prob=sum(log_probs),
        )

    def _pick(self, _head: int, distribution: MaskedCategorical) -> Tensor:
        return distribution.mode() if self._deterministic else distribution.sample(self._stream)
