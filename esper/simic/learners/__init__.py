"""The learning side of a run: who decides in the next round, and what a round teaches them."""

from esper.simic.learners.base import FixedLearner, Learner
from esper.simic.learners.lstm import PPOLearner
from esper.simic.learners.search import RecipeSearch
from esper.simic.policies import policies_in
from esper.simic.world import World

__all__ = ["Learner", "make_learner"]


def make_learner(world: World, fresh: bool = True) -> Learner:
    """If not `fresh`, a checkpoint is about to be loaded, so no starting policy is read."""
    policy = world.config.policy
    if policy.name == "lstm":
        return PPOLearner(world, fresh)
    if policy.name == "search":
        return RecipeSearch(world)
    policies = policies_in(world)
    factory = (
        policies.scripted(policies.recipe(policy.recipe))
        if policy.recipe
        else policies.baseline(policy.name)
    )
    return FixedLearner([factory] * world.config.n_envs)
