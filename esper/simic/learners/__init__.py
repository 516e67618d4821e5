"""This package has the learners, which update a policy from each training iteration's episodes."""

import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from esper.leyline.events import Update
from esper.leyline.traces import PairedEpisode
from esper.simic.scenario import Scenario
from esper.tamiyo.policy import PolicyFactory
from esper.tamiyo.recipes import SizedRecipe
from esper.workers.pool import Pool

Rewards = Sequence[Sequence[float]]  # by environment and step


class Learner(Protocol):
    """A learner supplies the training loop with policies, and learns from their episodes.

    Only `policies` is required.
    """

    def policies(self, number: int) -> Sequence[PolicyFactory]:
        """Return a policy factory for each environment in training iteration `number`."""

    def prepare(self, pool: Pool, run_dir: Path, say: Callable[[str], None]) -> None:
        """Do any pretraining before the first iteration, reporting progress through `say`."""
        return None

    def caveats(self, run_dir: Path) -> list[str]:
        """Return warnings, for a new run's record, of whatever its settings do not show."""
        return []

    def announcement(self) -> str | None:
        """Return a line about the coming training, to be printed when the run starts, or None."""
        return None

    def is_warming_up(self) -> bool:
        """Tell whether the next iteration tries fixed lists of modules in place of the policy."""
        return False

    def learn(
        self, episodes: Sequence[PairedEpisode], rewards: Rewards, debug: bool = False
    ) -> Update:
        """Learn from one iteration's episodes, and return the statistics of the update."""
        return Update()

    def recipe(self, episodes: Sequence[PairedEpisode]) -> SizedRecipe:
        """Return the actions, by step, to save for replay: by default, the best episode's."""
        return SizedRecipe.of(max(episodes, key=lambda episode: episode.gain).trace)

    def state_dict(self) -> dict[str, Any]:
        """Return the learner's state, as tensors and plain values only."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        return None

    def save(self, run_dir: Path) -> None:
        """Write what has been learned into the run's folder."""
        return None

    def finish(self, run_dir: Path) -> str | None:
        """Do any last work after the run's last round, and return a warning about it, or None."""
        return None


@dataclass
class FixedLearner(Learner):
    """This learner runs the same policies in every iteration, and learns nothing."""

    factories: Sequence[PolicyFactory]

    def policies(self, number: int) -> Sequence[PolicyFactory]:
        """Return the same policy factories, one per environment, in every iteration."""
        return self.factories


def make_learner(scenario: Scenario, fresh: bool = True) -> Learner:
    """Build the learner for a run's policy.

    If not `fresh`, a checkpoint is about to be loaded, so `policy.init_from` is not read.
    """
    settings = scenario.config.policy
    if not settings.kind.learns:
        return FixedLearner([scenario.policy(settings)] * scenario.config.envs)
    learner: Learner = pkgutil.resolve_name(settings.kind.builder)(scenario, fresh)
    return learner
