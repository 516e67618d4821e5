"""Builds the policies that settings can name."""

from functools import partial

from esper.errors import ConfigError
from esper.files import full_path
from esper.kasmina.model import seeded
from esper.leyline.actions import FactoredAction
from esper.leyline.rules import refusal
from esper.leyline.slots import ordered_slots
from esper.simic.environment import EpisodeSpec, World, build_model
from esper.simic.seeding import Stream, derive
from esper.tamiyo.features import feature_names
from esper.tamiyo.heuristic import HeuristicTamiyo
from esper.tamiyo.network import FactoredRecurrentActorCritic
from esper.tamiyo.policy import NeverTamiyo, PolicyFactory, RandomTamiyo
from esper.tamiyo.recipes import Recipe, ScriptedTamiyo, impossible_step, load_recipe
from esper.tamiyo.space import ActionSpace


def action_space(world: World) -> ActionSpace:
    return ActionSpace(ordered_slots(world.config.slots), tuple(world.blueprints))


def new_network(world: World) -> FactoredRecurrentActorCritic:
    config = world.config
    with seeded(derive(config.seed, Stream.NETWORK)):
        size = len(feature_names(config.use_telemetry))
        return FactoredRecurrentActorCritic(action_space(world), size, config.lstm_hidden_dim)


def baseline(name: str, world: World) -> PolicyFactory:
    """`heuristic`, `random` or `never`."""
    if name == "heuristic":
        factory = partial(HeuristicTamiyo, world.config.policy.heuristic, tuple(world.blueprints))
        factory(0)  # checks its blueprints' names, before any work
        return factory
    return partial(RandomTamiyo, action_space(world)) if name == "random" else NeverTamiyo


def scripted(path: str, world: World) -> PolicyFactory:
    recipe = load_recipe(full_path(path), action_space(world))
    try:
        _rehearse(recipe, world)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
    return partial(ScriptedTamiyo, recipe)


def _rehearse(recipe: Recipe, world: World) -> None:
    """Go through the lifecycle without training, to refuse a recipe before any work."""
    length = world.config.max_epochs
    if max(recipe, default=0) >= length:
        raise impossible_step(max(recipe), f"with episode_length={length} the last is {length - 1}")
    if world.config.gates == "strict":
        return  # these gates open on measurements, so only an episode can tell
    model = build_model(world, EpisodeSpec(0, 0, NeverTamiyo))
    for step in range(length):
        action = recipe.get(step, FactoredAction())
        if reason := refusal(action.op, action.slot, model.get_slot_reports(), model.max_seeds):
            raise impossible_step(step, reason)
        model.act(action)
        model.begin_step()
        model.end_step()
