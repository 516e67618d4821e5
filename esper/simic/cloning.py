"""Teaches the network to decide as another policy did."""

import math

import torch

from esper.simic.buffer import RolloutBuffer
from esper.tamiyo.heads import PolicyNetwork

MAX_STEPS = 300


def clone_decisions(
    network: PolicyNetwork, buffer: RolloutBuffer, seen: RolloutBuffer, enough: float = 0.8
) -> None:
    """`seen` has the kinds of state that she will meet, which set the scale of her features.

    She stops at a chance of `enough` for the teacher's moves: certainty would leave PPO nothing
    to explore.
    """
    network.adjust_scale(seen.observations[:, :-1][seen.valid])
    observations, valid = buffer.observations[:, :-1], buffer.valid
    waits = buffer.actions[..., 0][valid] == 0
    first = valid.cumsum(1)[valid] == 1
    optimizer = torch.optim.Adam(network.parameters(), lr=1e-3)
    for _ in range(MAX_STEPS):
        features, _memory = network(observations)
        choice = network.replay(features, buffer.legal, buffer.actions, buffer.affordable)
        surprise = -choice.log_probs.sum(-1)[valid]
        # Most steps wait, so the few that act, and the first, are each given equal weight.
        means = torch.stack(
            [surprise[kind].mean() for kind in (waits, ~waits, first) if kind.any()]
        )
        if means.max() < -math.log(enough):
            break
        optimizer.zero_grad()
        means.sum().backward()
        optimizer.step()
