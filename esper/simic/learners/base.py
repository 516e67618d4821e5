"""What the training loop asks of a learner. Only `policies` has no default."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from esper.leyline.events import Update
from esper.leyline.traces import PairedEpisode
from esper.tamiyo.policy import PolicyFactory
from esper.tamiyo.recipes import Recipe, recipe_of
from esper.workers.pool import Pool

Rewards = Sequence[Sequence[float]]  # by environment and step


class Learner(Protocol):
    def policies(self, number: int) -> Sequence[PolicyFactory]:
        """Who decides for each environment in round `number`."""

    def prepare(self, pool: Pool, run_dir: Path, say: Callable[[str], None]) -> None:
        """Any work before round 1. It can `say` how that goes."""
        return None

    def announcement(self) -> str | None:
        """What users should know of the rounds to come."""
        return None

    def is_warming_up(self) -> bool:
        """Whether others play the next round, so that its gain says nothing of the policy."""
        return False

    def learn(
        self, episodes: Sequence[PairedEpisode], rewards: Rewards, debug: bool = False
    ) -> Update:
        return Update()

    def recipe(self, episodes: Sequence[PairedEpisode]) -> Recipe:
        """The recipe that the run leaves: by default, its latest round's best episode."""
        return recipe_of(max(episodes, key=lambda episode: episode.gain).trace)

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values only."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        return None

    def save(self, run_dir: Path) -> None:
        """Store what has been learned."""
        return None


@dataclass
class FixedLearner(Learner):
    factories: Sequence[PolicyFactory]

    def policies(self, number: int) -> Sequence[PolicyFactory]:
        return self.factories
