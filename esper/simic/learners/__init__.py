"""The learning side of a run: who decides in the next round, and what a round teaches them."""

from esper.simic.environment import World
from esper.simic.learners.base import FixedLearner, Learner
from esper.simic.learners.lstm import PPOLearner
from esper.simic.learners.search import RecipeSearch
from esper.simic.policies import baseline, scripted

__all__ = ["Learner", "make_learner"]


def make_learner(world: World, fresh: bool = True) -> Learner:
    """If not `fresh`, a checkpoint is about to be loaded, so no starting policy is read."""
    policy = world.config.policy
    if policy.name == "lstm":
        return PPOLearner(world, fresh)
    if policy.name == "search":
        return RecipeSearch(world)
    factory = scripted(policy.recipe, world) if policy.recipe else baseline(policy.name, world)
    return FixedLearner([factory] * world.config.n_envs)
