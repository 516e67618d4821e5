"""What the training loop asks of a learner. Only `policies` has no default."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from esper.leyline.traces import PairedEpisode
from esper.simic.workers.pool import Pool
from esper.tamiyo.policy import PolicyFactory

Rewards = Sequence[Sequence[float]]  # by environment, then by step


class Learner(Protocol):
    def policies(self, number: int) -> Sequence[PolicyFactory]:
        """Who decides for each environment in round `number`."""

    def prepare(self, pool: Pool) -> None:
        """Any work before the first round."""
        return None

    def learn(self, episodes: Sequence[PairedEpisode], rewards: Rewards) -> dict[str, float]:
        """Learn from a round, and return statistics of the update."""
        return {}

    def showcase(self, episodes: Sequence[PairedEpisode]) -> PairedEpisode:
        """The episode of the latest round to keep as a recipe."""
        return max(episodes, key=lambda episode: episode.gain)

    def save(self, run_dir: Path) -> None:
        """Store what has been learned."""
        return None


@dataclass
class FixedLearner(Learner):
    factories: Sequence[PolicyFactory]

    def policies(self, number: int) -> Sequence[PolicyFactory]:
        return self.factories
