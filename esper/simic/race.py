"""This module compares fixed lists of modules to add, so that the policy can imitate the best.

Under a compute budget most random growth loses, and PPO alone learns never to grow before it has
met a seed that pays. So in a run's first rounds each environment plays one fixed plan instead.
"""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from itertools import chain, cycle, islice, product
from typing import Any, Self

from esper.config import TrainingConfig
from esper.simic.buffer import RolloutBuffer, Trajectory
from esper.simic.scenario import Scenario
from esper.simic.warm_start import clone_decisions
from esper.tamiyo.heads import PolicyNetwork
from esper.tamiyo.plans import SeedsInTurn

STARTS = (0.1, 0.0, 0.25)  # fractions of the episode; single seeds are tried at the first
NO_SEEDS = SeedsInTurn(0, ())


@dataclass
class Race:
    """A race tries fixed lists of modules to add, before PPO, to find the best one to imitate."""

    seeds: list[tuple[str, str]]  # each slot and blueprint that may be grown
    episode_length: int
    rounds_left: int
    played: dict[SeedsInTurn, list[Trajectory]] = field(default_factory=dict)

    @property
    def standings(self) -> list[SeedsInTurn]:
        """Return the lists of modules to add that have been tried, highest reward first."""
        return sorted(self.played, key=lambda plan: -self._score(plan))

    def entrants(self, count: int) -> list[SeedsInTurn]:
        """Return the `count` lists of modules to add that the next iteration's episodes will try.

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
        return [*plans, *islice(cycle(standings or singles or [NO_SEEDS]), count - len(plans))]

    def record(self, trajectories: Sequence[Trajectory]) -> None:
        """Store each episode of an iteration under the list of modules that it tried."""
        for plan, trajectory in zip(self.entrants(len(trajectories)), trajectories, strict=True):
            self.played.setdefault(plan, []).append(trajectory)
        self.rounds_left -= 1

    def teach(self, network: PolicyNetwork) -> None:
        """Train a policy network to take the actions of the list of modules that leads."""
        won = RolloutBuffer(self.played[self.standings[0]])
        seen = RolloutBuffer([each for own in self.played.values() for each in own])
        clone_decisions(network, won, seen)

    def state_dict(self) -> dict[str, Any]:
        """Return a checkpoint of the module lists tried so far, their episodes and rounds left."""
        played = {tuple(plan): list(map(asdict, own)) for plan, own in self.played.items()}
        return {**vars(self), "played": played}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> Self:
        """Return a `Race` (a comparison of fixed module lists) restored from its checkpoint."""
        played = {
            SeedsInTurn(*plan): [Trajectory.from_dict(each) for each in own]
            for plan, own in state["played"].items()
        }
        return cls(**{**state, "played": played})

    @property
    def _starts(self) -> list[int]:
        return [int(share * self.episode_length) for share in STARTS]

    def _score(self, plan: SeedsInTurn) -> float:
        """Return the mean reward of a list of modules to add, shrunk towards 0 if rarely tried."""
        totals = [each.rewards.sum().item() for each in self.played[plan]]
        return sum(totals) / (len(totals) + 1)

    def _variations(self, plan: SeedsInTurn) -> Iterator[SeedsInTurn]:
        """Yield variants of a list of modules to add: other start steps, or one more module."""
        yield from (plan._replace(start=start) for start in self._starts)
        taken = {slot for slot, _ in plan.seeds}
        singles = (each.seeds[0] for each in self.standings if len(each.seeds) == 1)
        for seed in islice((seed for seed in dict.fromkeys(singles) if seed[0] not in taken), 3):
            yield plan._replace(seeds=(*plan.seeds, seed))


def race_for(scenario: Scenario) -> Race | None:
    """Return the pre-PPO comparison of fixed lists of modules to add, or None if a run has none."""
    config, choices = scenario.config, scenario.host.space
    if not config.race_rounds:
        return None
    prices, pairs = scenario.setup.costs.prices, product(choices.slots[::-1], choices.blueprints)
    seeds = [(slot, name) for slot, name in pairs if name in prices[slot]]
    return Race(seeds, config.episode_length, config.race_rounds)


def race_caveats(config: TrainingConfig, race: Race | None) -> list[str]:
    """Return a sentence for each way in which a new run's race falls short of its settings."""
    if config.ppo.race_episodes and (start := config.policy.race_replaced_by):
        return [f"policy.{start} replaces the race, so ppo.race_episodes is not used."]
    if race is None or (episodes := race.rounds_left * config.envs) >= len(race.seeds):
        return []
    return [
        f"The race has {episodes} episodes for {len(race.seeds)} seeds, so it cannot try each one. "
        "Raise ppo.race_episodes."
    ]
