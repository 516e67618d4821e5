"""Teaches the network to decide as another policy did."""

import math

import torch

from esper.simic.buffer import RolloutBuffer
from esper.tamiyo.network import FactoredRecurrentActorCritic

MAX_STEPS = 300
ENOUGH = 0.8  # of the chance of the teacher's move; certainty would leave PPO nothing to explore


def clone_decisions(network: FactoredRecurrentActorCritic, buffer: RolloutBuffer) -> None:
    observations, valid = buffer.observations[:, :-1], buffer.valid
    network.normalizer.update(observations[valid])
    waits = buffer.actions[..., 0][valid] == 0
    first = valid.cumsum(1)[valid] == 1
    optimizer = torch.optim.Adam(network.parameters(), lr=1e-3)
    for _ in range(MAX_STEPS):
        choice = network.replay(network(observations)[0], buffer.legal, buffer.actions)
        surprise = -choice.log_probs.sum(-1)[valid]
        # Most steps wait, so the few that act, and the first, are each given equal weight.
        means = torch.stack(
            [surprise[kind].mean() for kind in (waits, ~waits, first) if kind.any()]
        )
        if means.max() < -math.log(ENOUGH):
            break
        optimizer.zero_grad()
        means.sum().backward()
        optimizer.step()
