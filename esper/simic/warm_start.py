"""The teachers whose episodes the network clones before round 1."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from esper.config import TrainingConfig
from esper.leyline.traces import PairedEpisode
from esper.seeding import RngSeeds, warm_start_seed
from esper.simic.rewards import episode_rewards
from esper.simic.rounds import RoundRunner
from esper.simic.scenario import Scenario
from esper.tamiyo.baselines import NeverTamiyo
from esper.tamiyo.features import observe
from esper.tamiyo.plans import PlannedTamiyo, simple_plans
from esper.tamiyo.policy import PolicyFactory
from esper.tolaria.setup import EpisodeSpec
from esper.workers.pool import Pool, play_on_hosts

LEAST_SIMILAR_HOSTS = 5
WORTH_GROWING = 0.05  # of what the best plan promises on the average host


class HeuristicTeacher:
    def __init__(self, scenario: Scenario) -> None:
        self._config, self._policy = scenario.config, scenario.policy("heuristic")

    def demonstrations(self, pool: Pool) -> list[PairedEpisode]:
        config, rounds = self._config, self._config.policy.warm_start_rounds
        own = replace(config, seed=warm_start_seed(config.seed), rounds=rounds)
        runner, policies = RoundRunner(own, pool), [self._policy] * config.envs
        return [each for n in range(1, rounds + 1) for each in runner.start(n, policies)()]


class PlanTeacher:
    """On each host, growing nothing or one of the simple plans: whichever suits hosts like it."""

    def __init__(self, scenario: Scenario) -> None:
        self._config, self._plans = scenario.config, simple_plans(scenario.host.choices)
        self._features = scenario.features

    def demonstrations(self, pool: Pool) -> list[PairedEpisode]:
        config = self._config
        policies: list[PolicyFactory] = [NeverTamiyo]
        policies += [partial(PlannedTamiyo, plan) for plan in self._plans]
        table = [
            [PairedEpisode(trace, traces[0], host, config.rent_weight) for trace in traces]
            for host, traces in enumerate(play_on_hosts(pool, hosts_for_plans(config), policies))
        ]
        earned = [[sum(episode_rewards(each, config.rewards)) for each in row] for row in table]
        first_states = (row[0].trace.states[0] for row in table)
        observations = [
            observe(state.signals, state.reports, self._features) for state in first_states
        ]
        best = best_for_similar(observations, earned)
        return [row[plan] for row, plan in zip(table, best, strict=True)]


TEACHERS: dict[str, type[HeuristicTeacher | PlanTeacher]] = {
    "heuristic": HeuristicTeacher,
    "plans": PlanTeacher,
}


def hosts_for_plans(config: TrainingConfig) -> list[EpisodeSpec]:
    count = config.policy.warm_start_rounds * math.ceil(config.envs / config.group_size)
    return [EpisodeSpec(RngSeeds.for_plans(config.seed, n), NeverTamiyo) for n in range(count)]


def best_for_similar(
    observations: Sequence[list[float]], earned: Sequence[list[float]]
) -> list[int]:
    """For each host, the plan that earns the most on hosts that look like it.

    A host's own best plan is half luck, and a network that cloned those would learn the luck.
    """
    from sklearn.ensemble import RandomForestRegressor  # slow to import

    leads = [[total - row[0] for total in row] for row in earned]
    forest = RandomForestRegressor(min_samples_leaf=LEAST_SIMILAR_HOSTS, random_state=0)
    promised = forest.fit(observations, leads).predict(
        observations
    )  # (hosts, plans); the first grows nothing
    promised[:, 0] = WORTH_GROWING * promised.max(1).mean()
    return list(promised.argmax(1))
