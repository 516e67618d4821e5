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
    optimizer = torch.optim.Adam(network.parameters(), lr=1e-3)
    for _ in range(MAX_STEPS):
        choice = network.replay(network(observations)[0], buffer.legal, buffer.actions)
        surprise = -choice.log_probs.sum(-1)[valid]
        # Most steps wait, so the few that act are given equal weight.
        means = torch.stack(
            [part.mean() for part in (surprise[waits], surprise[~waits]) if len(part)]
        )
        if means.max() < -math.log(ENOUGH):
            break
        optimizer.zero_grad()
        means.sum().backward()
        optimizer.step()
