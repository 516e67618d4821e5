"""Random search over recipes: the strongest cheap rival to a learned policy."""

import random
from collections.abc import Sequence
from functools import partial

from esper.leyline.traces import PairedEpisode
from esper.simic.environment import World
from esper.simic.learners.base import Learner, Rewards
from esper.simic.policies import action_space
from esper.simic.seeding import Stream, derive
from esper.tamiyo.plans import Plan, PlannedTamiyo, random_plan
from esper.tamiyo.policy import PolicyFactory

FINALS_SHARE = 0.2


class RecipeSearch(Learner):
    """Tries a new plan in every episode, then spends the last rounds on the best few.

    The best of hundreds of noisy scores is mostly luck. In the finals each environment keeps one
    plan, and the best mean validation gain wins.
    """

    def __init__(self, world: World) -> None:
        self._config, self._space = world.config, action_space(world)
        self._first_final = (
            self._config.n_episodes - int(FINALS_SHARE * self._config.n_episodes) + 1
        )
        self._plans: list[Plan] = []
        self._tried: list[tuple[float, Plan, PairedEpisode]] = []  # the best so far, best first
        self._final_totals: list[float] = []

    def policies(self, number: int) -> Sequence[PolicyFactory]:
        config = self._config
        if number < self._first_final:
            draw = random.Random(derive(config.seed, Stream.SEARCH, number))
            self._plans = [
                random_plan(self._space, config.max_epochs, draw) for _ in range(config.n_envs)
            ]
        elif number == self._first_final:
            self._plans = [plan for _, plan, _ in self._tried]
            self._final_totals = [0.0] * config.n_envs
        return [partial(PlannedTamiyo, plan) for plan in self._plans]

    def learn(self, episodes: Sequence[PairedEpisode], rewards: Rewards) -> dict[str, float]:
        for env, episode in enumerate(episodes):
            if self._final_totals:
                self._final_totals[env] += episode.gain
            else:
                self._tried.append((episode.gain, self._plans[env], episode))
        self._tried = sorted(self._tried, key=lambda tried: -tried[0])[: len(episodes)]
        return {}

    def showcase(self, episodes: Sequence[PairedEpisode]) -> PairedEpisode:
        totals = self._final_totals
        return episodes[totals.index(max(totals))] if totals else self._tried[0][2]
