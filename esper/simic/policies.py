"""Builds the policies that settings and arguments can name."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from torch import nn

from esper.config import TrainingConfig
from esper.errors import ConfigError
from esper.files import full_path
from esper.kasmina.model import MorphogeneticModel
from esper.kasmina.registry import BlueprintRegistry
from esper.kasmina.sites import Sites, SlotSite, topology_of
from esper.leyline.actions import FactoredAction
from esper.leyline.rules import refusal
from esper.leyline.slots import SLOT_ORDER, ordered_slots
from esper.run_folder import POLICY_FILE, RECIPE_FILE, holds_run, read_result
from esper.simic.environment import lifecycle_rules
from esper.simic.policy_file import PRETRAINED, SavedPolicy, read_policy
from esper.simic.world import World
from esper.tamiyo.features import feature_names
from esper.tamiyo.heuristic import ROTATIONS, HeuristicTamiyo
from esper.tamiyo.learned import LearnedTamiyo
from esper.tamiyo.policy import NeverTamiyo, PolicyFactory, RandomTamiyo
from esper.tamiyo.recipes import Recipe, ScriptedTamiyo, impossible_step, load_recipe
from esper.tamiyo.space import ActionSpace

BASELINES = ("heuristic", "random", "never")


@dataclass(frozen=True)
class Policies:
    """Makes policies for a host with these sites, under these settings."""

    config: TrainingConfig
    sites: Sites
    space: ActionSpace

    def baseline(self, name: str) -> PolicyFactory:
        if name != "heuristic":
            return partial(RandomTamiyo, self.space) if name == "random" else NeverTamiyo
        settings = self.config.policy.heuristic
        rotation = settings.blueprints or ROTATIONS[topology_of(self.sites)]
        settings = replace(settings, blueprints=rotation)
        factory = partial(HeuristicTamiyo, settings, self.space.blueprints)
        factory(0)  # checks its blueprints' names, before any work
        return factory

    def recipe(self, path: str | Path) -> Recipe:
        """Read one, and refuse it if this host cannot carry it out."""
        aliases = {site.submodule: slot for slot, site in self.sites.items()}
        recipe = load_recipe(full_path(path), self.space, aliases)
        try:
            self._rehearse(recipe)
        except ConfigError as error:
            raise ConfigError(f"{path}: {error}") from None
        return recipe

    def scripted(self, recipe: Recipe) -> PolicyFactory:
        return partial(ScriptedTamiyo, recipe, lenient=self.config.vary_hosts)

    def frozen(self, saved: SavedPolicy) -> PolicyFactory:
        """A learned policy, on a host that may lack some of its slots, or have more blueprints."""
        fit, topology = saved.fit, topology_of(self.sites)
        if fit["topology"] != topology:
            raise ConfigError(f"{saved.path} grows a {fit['topology']}, and this is a {topology}.")
        if missing := set(fit["blueprints"]) - set(self.space.blueprints):
            raise ConfigError(f"{saved.path} needs the blueprint {missing.pop()!r}. Register it.")
        if not set(self.sites) <= set(SLOT_ORDER):
            raise ConfigError(
                f"A learned policy tends three slots at most; got {len(self.sites)}. "
                'Name fewer, or use policy="heuristic".'
            )
        if not set(self.sites) & set(fit["slots"]):
            raise ConfigError(f"{saved.path} grows in {fit['slots']}, which this model lacks.")
        telemetry = fit["features"] == feature_names(use_telemetry=True)
        return partial(LearnedTamiyo, saved.network, use_telemetry=telemetry, deterministic=True)

    def _rehearse(self, recipe: Recipe) -> None:
        """Go through the lifecycle with empty seeds, to refuse a recipe before any work."""
        length = self.config.max_epochs
        if max(recipe, default=0) >= length:
            last = f"with episode_length={length} the last is {length - 1}"
            raise impossible_step(max(recipe), last)
        if self.config.gates == "strict":
            return  # these gates open on measurements, so only an episode can tell
        model = MorphogeneticModel(
            nn.Sequential(nn.PReLU()),
            dict.fromkeys(self.sites, SlotSite("0", 1)),
            dict.fromkeys(self.space.blueprints, nn.Identity),
            lifecycle_rules(self.config),
        )
        for step in range(length):
            action = recipe.get(step, FactoredAction())
            if reason := refusal(action.op, action.slot, model.get_slot_reports(), model.max_seeds):
                raise impossible_step(step, reason)
            model.act(action)
            model.begin_step()
            model.end_step()


def policies_in(world: World) -> Policies:
    return Policies(world.config, world.sites, world.space)


def policy_by_choice(
    choice: str, sites: Sites, episode_length: int
) -> tuple[PolicyFactory, TrainingConfig]:
    """`grow`'s `policy=`, and the settings to run it under: a run's policy keeps its rules."""
    config, path, topology = (
        TrainingConfig(max_epochs=episode_length),
        full_path(choice),
        topology_of(sites),
    )
    is_name = choice in ("pretrained", *BASELINES)
    if not is_name and not path.exists():
        raise ConfigError(
            f"policy must be pretrained, {', '.join(BASELINES)}, a recipe's file or a run's "
            f"folder; got {choice!r}."
        )
    if not is_name and holds_run(path):
        run = read_result(path)[0]
        config = replace(config, advance=run.advance, gates=run.gates, max_seeds=run.max_seeds)
        path /= POLICY_FILE if run.policy.name == "lstm" else RECIPE_FILE
    space = ActionSpace(ordered_slots(sites), tuple(BlueprintRegistry.blueprints(topology)))
    policies = Policies(config, sites, space)
    if choice == "pretrained":
        return policies.frozen(read_policy(PRETRAINED / f"{topology}.pt")), config
    if is_name:
        return policies.baseline(choice), config
    if path.is_dir() or path.suffix == ".pt":
        return policies.frozen(read_policy(path)), config
    return policies.scripted(policies.recipe(path)), config
