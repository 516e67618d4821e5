"""A warm start teaches the policy network to imitate given episodes, before PPO takes over."""

import math

import torch

from esper.simic.buffer import RolloutBuffer
from esper.tamiyo.heads import PolicyNetwork

MAX_STEPS = 300
# One stray seed would cost the whole gain, but a policy that is certain leaves nothing to explore.
ENOUGH = 0.95


def clone_decisions(network: PolicyNetwork, buffer: RolloutBuffer, seen: RolloutBuffer) -> None:
    """Train the network to take the actions in `buffer`, by behaviour cloning.

    `seen` holds states like those that the policy will meet, and sets the scale of its features.
    Training stops once those actions have a probability of `ENOUGH`.
    """
    network.adjust_scale(seen.observations[:, :-1][seen.valid])
    observations, valid = buffer.observations[:, :-1], buffer.valid
    waits = buffer.actions[..., 0][valid] == 0
    first = valid.cumsum(1)[valid] == 1
    optimizer = torch.optim.Adam(network.parameters(), lr=1e-3)
    for _ in range(MAX_STEPS):
        features, _memory = network(observations)
        choice = network.replay(features, buffer.legal, buffer.actions, buffer.affordable)
        neg_log_prob = -choice.log_probs.sum(-1)[valid]
        # Most steps wait, so the few that act, and the first, are each given equal weight.
        means = torch.stack(
            [neg_log_prob[kind].mean() for kind in (waits, ~waits, first) if kind.any()]
        )
        if means.max() < -math.log(ENOUGH):
            break
        optimizer.zero_grad()
        means.sum().backward()
        optimizer.step()
