"""This module searches at random for which modules to add and when, as a baseline for RL."""

import random
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from esper.leyline.events import Update
from esper.leyline.traces import PairedEpisode
from esper.seeding import Stream, derive
from esper.simic.learners import Learner, Rewards
from esper.simic.scenario import Scenario
from esper.tamiyo.plans import PlannedTamiyo, random_climb, random_plan
from esper.tamiyo.policy import PolicyFactory
from esper.tamiyo.recipes import SizedRecipe, parse_recipe, recipe_entries, recipe_of

FINALS_SHARE = 0.2


@dataclass
class _Candidate:
    origin: tuple[int, int]  # the round and the environment that drew its plan
    gain: float
    recipe: list[dict[str, Any]]
    final_gains: float = 0.0
    start: int = 0


class RecipeSearch(Learner):
    """This learner searches at random for which modules to add and when, then retests the best.

    The best of hundreds of noisy scores is mostly luck. In the finals each environment keeps one
    plan, and the best mean validation gain wins.
    """

    def __init__(self, scenario: Scenario, fresh: bool = True) -> None:
        self._config, self._space = scenario.config, scenario.host.space
        rounds, self._rungs = self._config.rounds, scenario.setup.most_rungs
        self._first_final = rounds - int(FINALS_SHARE * rounds) + 1
        self._round = 0
        self._best: list[_Candidate] = []

    def policies(self, number: int) -> Sequence[PolicyFactory]:
        """Return policies that add random lists of modules or, near the end, the best lists."""
        self._round = number
        origins = [(number, env) for env in range(self._config.envs)]
        if number >= self._first_final:
            origins = [candidate.origin for candidate in self._best]
        return [self._player(*origin) for origin in origins]

    def learn(
        self, episodes: Sequence[PairedEpisode], rewards: Rewards, debug: bool = False
    ) -> Update:
        """Update the ranking of the best lists of modules to add, from one iteration's episodes."""
        if self._round >= self._first_final:
            for candidate, episode in zip(self._best, episodes, strict=True):
                candidate.final_gains += episode.gain
        else:
            for candidate in self._best:
                candidate.final_gains = 0.0  # if the run was extended, its finals start again
            self._best += [
                _Candidate(
                    (self._round, env),
                    each.gain,
                    recipe_entries(recipe_of(each.trace)),
                    start=each.trace.start,
                )
                for env, each in enumerate(episodes)
            ]
            self._best = sorted(self._best, key=lambda each: -each.gain)[: len(episodes)]
        return Update()

    def recipe(self, episodes: Sequence[PairedEpisode]) -> SizedRecipe:
        """Return the best list found of which modules to add at which training steps."""
        winner = max(self._best, key=lambda each: (each.final_gains, each.gain))
        return SizedRecipe(parse_recipe(winner.recipe, self._space), winner.start)

    def state_dict(self) -> dict[str, Any]:
        """Return the search's checkpoint: its best action lists, and the module kinds it uses."""
        best = [asdict(candidate) for candidate in self._best]
        return {"best": best, "blueprints": list(self._space.blueprints)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        self._best = [_Candidate(**candidate) for candidate in state["best"]]
        # The finals draw each plan again, so they need the blueprints that it was drawn from.
        # Checkpoints before format 3 do not list them; under budget=batches they lacked one.
        lacked = "grid_dense" if self._config.budget == "batches" else None
        names = state.get("blueprints", [each for each in self._space.blueprints if each != lacked])
        self._space = replace(self._space, blueprints=tuple(names))

    def _player(self, number: int, env: int) -> PolicyFactory:
        draw = random.Random(derive(self._config.seed, Stream.SEARCH, number, env))
        length = self._config.episode_length
        plan, start = random_climb(self._rungs, length, draw) if self._rungs > 1 else ({}, 0)
        if not start and (self._rungs == 1 or draw.random() < 0.5):
            plan = random_plan(self._space, length, draw)
        return partial(PlannedTamiyo, plan, start=start)
