"""A warm start teaches the policy network to imitate given episodes, before PPO takes over."""

import math
from dataclasses import replace

import torch

from esper.leyline.traces import PairedEpisode
from esper.seeding import warm_start_seed
from esper.simic.buffer import RolloutBuffer
from esper.simic.rounds import RoundRunner
from esper.simic.scenario import Scenario
from esper.tamiyo.heads import PolicyNetwork
from esper.workers.pool import Pool

MAX_STEPS = 300


def heuristic_episodes(scenario: Scenario, pool: Pool) -> list[PairedEpisode]:
    """Collect demonstration episodes from the rule-based policy, for the network to imitate."""
    config, rounds = scenario.config, scenario.config.policy.warm_start_rounds
    runner = RoundRunner(replace(config, seed=warm_start_seed(config.seed), rounds=rounds), pool)
    policies = [scenario.policy("heuristic")] * config.envs
    return [each for n in range(1, rounds + 1) for each in runner.start(n, policies)()]


def clone_decisions(
    network: PolicyNetwork, buffer: RolloutBuffer, seen: RolloutBuffer, enough: float = 0.8
) -> None:
    """Train the network to take the actions in `buffer`, by behaviour cloning.

    `seen` holds states like those that the policy will meet, and sets the scale of its features.
    Training stops once those actions have a probability of `enough`, because a policy that is
    certain leaves PPO nothing to explore.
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
        if means.max() < -math.log(enough):
            break
        optimizer.zero_grad()
        means.sum().backward()
        optimizer.step()
