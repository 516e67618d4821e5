"""The episodes that the network clones before round 1."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from esper.config import TrainingConfig
from esper.leyline.traces import PairedEpisode
from esper.simic.policies import policies_in
from esper.simic.rewards import episode_rewards
from esper.simic.rounds import RoundRunner, play_on_hosts
from esper.simic.seeding import Stream, derive
from esper.simic.workers.pool import Pool
from esper.simic.world import EpisodeSpec, World
from esper.tamiyo.features import observe
from esper.tamiyo.plans import PlannedTamiyo, simple_plans
from esper.tamiyo.policy import NeverTamiyo

LEAST_SIMILAR_HOSTS = 5
WORTH_GROWING = 0.05  # of what the best plan promises on the average host


def lessons(world: World, pool: Pool) -> list[PairedEpisode]:
    config = world.config
    if config.policy.warm_start == "plans":
        return _best_plans(world, pool)
    rounds = config.policy.warm_start_rounds
    runner = RoundRunner(replace(config, seed=_own_seed(config), n_episodes=rounds), pool)
    teachers = [policies_in(world).baseline("heuristic")] * config.n_envs
    return [each for n in range(1, rounds + 1) for each in runner.start(n, teachers)()]


def hosts_for_plans(config: TrainingConfig) -> list[EpisodeSpec]:
    count = config.policy.warm_start_rounds * math.ceil(config.n_envs / config.group_size)
    seeds = (derive(_own_seed(config), Stream.HOSTS, host) for host in range(count))
    return [EpisodeSpec(each, each, NeverTamiyo) for each in seeds]


def _own_seed(config: TrainingConfig) -> int:
    return derive(config.seed, Stream.WARM_START) % 2**32


def _best_plans(world: World, pool: Pool) -> list[PairedEpisode]:
    """On each host, growing nothing or one of the simple plans: whichever suits hosts like it."""
    hosts = hosts_for_plans(world.config)
    planned = (partial(PlannedTamiyo, plan) for plan in simple_plans(world.space))
    table = [
        [PairedEpisode(trace, traces[0], host, world.config.rent_weight) for trace in traces]
        for host, traces in enumerate(play_on_hosts(pool, hosts, [NeverTamiyo, *planned]))
    ]
    earned = [[sum(episode_rewards(e, world.config.rewards)) for e in row] for row in table]
    first_states = (row[0].trace.states[0] for row in table)
    looks = [observe(state.signals, state.reports) for state in first_states]
    return [row[best] for row, best in zip(table, best_for_similar(looks, earned), strict=True)]


def best_for_similar(looks: Sequence[list[float]], earned: Sequence[list[float]]) -> list[int]:
    """For each host, the plan that earns the most on hosts that look like it.

    A host's own best plan is half luck, and a network that cloned those would learn the luck.
    """
    from sklearn.ensemble import RandomForestRegressor  # slow to import

    leads = [[total - row[0] for total in row] for row in earned]
    forest = RandomForestRegressor(min_samples_leaf=LEAST_SIMILAR_HOSTS, random_state=0)
    promised = forest.fit(looks, leads).predict(looks)  # (hosts, plans); the first grows nothing
    promised[:, 0] = WORTH_GROWING * promised.max(1).mean()
    return list(promised.argmax(1))
