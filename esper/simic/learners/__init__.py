"""The learning side of a run: who decides in the next round, and what a round teaches them."""

import pkgutil

from esper.simic.learners.base import FixedLearner, Learner
from esper.simic.scenario import Scenario

__all__ = ["Learner", "make_learner"]


def make_learner(scenario: Scenario, fresh: bool = True) -> Learner:
    """If not `fresh`, a checkpoint is about to be loaded, so no starting policy is read."""
    settings = scenario.config.policy
    if not settings.kind.learns:
        return FixedLearner([scenario.policy(settings)] * scenario.config.envs)
    learner: Learner = pkgutil.resolve_name(settings.kind.builder)(scenario, fresh)
    return learner
