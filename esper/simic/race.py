"""This module finds the best of some fixed growth schedules, for the policy to imitate first.

Under a compute budget most random growth loses, and PPO alone learns never to grow before it has
met a seed that pays. So in a run's first rounds each environment plays one fixed plan instead.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from itertools import chain, cycle, islice, product
from typing import Any, Self

from esper.simic.buffer import Trajectory
from esper.simic.scenario import Scenario
from esper.tamiyo.plans import SeedsInTurn

STARTS = (0.1, 0.0, 0.25)  # fractions of the episode; single seeds are tried at the first
NO_SEEDS = SeedsInTurn(0, ())


@dataclass
class Race:
    """A race is a warm-up contest that finds the fixed growth schedule with the best reward."""

    seeds: list[tuple[str, str]]  # each slot and blueprint that may be grown
    episode_length: int
    rounds_left: int
    played: dict[SeedsInTurn, list[Trajectory]] = field(default_factory=dict)

    @property
    def standings(self) -> list[SeedsInTurn]:
        """Return the growth schedules that have been tried, highest score first."""
        return sorted(self.played, key=lambda plan: -self._score(plan))

    def entrants(self, count: int) -> list[SeedsInTurn]:
        """Return the `count` growth schedules to try in the next iteration.

        First every single seed is tried once. After that, half of the environments replay the
        leaders, and half try variations on them.
        """
        singles = [SeedsInTurn(self._starts[0], (seed,)) for seed in self.seeds]
        plans = [plan for plan in singles if plan not in self.played][:count]
        standings = self.standings
        if not plans and self.rounds_left > 1:
            alike = dict.fromkeys(chain.from_iterable(map(self._variations, standings[:count])))
            plans = [plan for plan in alike if plan not in self.played][: count // 2]
        if len(plans) < count and standings and self._score(standings[0]) < 0:
            plans.append(NO_SEEDS)  # it earns 0, so the policy never clones a plan that loses
        return [*plans, *islice(cycle(standings or singles), count - len(plans))]

    def record(self, trajectories: Sequence[Trajectory]) -> None:
        """Store one iteration's trajectories under the schedules that produced them."""
        for plan, trajectory in zip(self.entrants(len(trajectories)), trajectories, strict=True):
            self.played.setdefault(plan, []).append(trajectory)
        self.rounds_left -= 1

    def state_dict(self) -> dict[str, Any]:
        """Return the contest's progress and results as tensors and plain values, to checkpoint."""
        played = {tuple(plan): list(map(asdict, own)) for plan, own in self.played.items()}
        return {**vars(self), "played": played}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> Self:
        """Rebuild a race from what `state_dict` returned."""
        played = {
            SeedsInTurn(*plan): [Trajectory.from_dict(each) for each in own]
            for plan, own in state["played"].items()
        }
        return cls(**{**state, "played": played})

    @property
    def _starts(self) -> list[int]:
        return [int(share * self.episode_length) for share in STARTS]

    def _score(self, plan: SeedsInTurn) -> float:
        """Return a schedule's mean reward, shrunk towards 0 because one episode is half luck."""
        totals = [each.rewards.sum().item() for each in self.played[plan]]
        return sum(totals) / (len(totals) + 1)

    def _variations(self, plan: SeedsInTurn) -> Iterator[SeedsInTurn]:
        """Yield variants of a schedule: with other start steps, or with one more good module."""
        yield from (plan._replace(start=start) for start in self._starts)
        taken = {slot for slot, _ in plan.seeds}
        singles = (each.seeds[0] for each in self.standings if len(each.seeds) == 1)
        for seed in islice((seed for seed in dict.fromkeys(singles) if seed[0] not in taken), 3):
            yield plan._replace(seeds=(*plan.seeds, seed))


def race_for(scenario: Scenario) -> Race | None:
    """Build the warm-up contest among fixed growth schedules, or return None if a run has none."""
    config, choices = scenario.config, scenario.host.space
    has_a_start = config.policy.init_from or config.policy.warm_start
    if not config.ppo.race_episodes or has_a_start or not config.learner.is_built_in:
        return None
    prices, pairs = scenario.setup.costs.prices, product(choices.slots[::-1], choices.blueprints)
    seeds = [(slot, name) for slot, name in pairs if name in prices[slot]]
    rounds = min(math.ceil(config.ppo.race_episodes / config.envs), config.rounds // 2)
    if rounds * config.envs < min(config.ppo.race_episodes, len(seeds)):
        return None
    return Race(seeds, config.episode_length, rounds)
