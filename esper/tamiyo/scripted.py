"""The policy that follows a recipe."""

from functools import partial
from pathlib import Path

from esper.config import PolicyConfig
from esper.errors import ConfigError
from esper.leyline.actions import FactoredAction, LifecycleOp, TamiyoDecision
from esper.leyline.lifecycle import Lifecycle
from esper.leyline.reports import Reports
from esper.leyline.rules import action_refusal
from esper.leyline.signals import TrainingSignals
from esper.tamiyo.masks import ActionMasks
from esper.tamiyo.policy import HostSpec, PolicyFactory
from esper.tamiyo.recipes import Recipe, load_recipe


def build(host: HostSpec, settings: PolicyConfig) -> PolicyFactory:
    assert settings.recipe
    return partial(ScriptedTamiyo, recipe_for(host, Path(settings.recipe)), lenient=host.varies)


def recipe_for(host: HostSpec, path: Path) -> Recipe:
    """Read one, and refuse it if this host cannot carry it out."""
    aliases = {site.submodule: slot for slot, site in host.sites.items()}
    recipe = load_recipe(path, host.space, aliases)
    try:
        _rehearse(recipe, host)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
    return recipe


class ScriptedTamiyo:
    def __init__(self, recipe: Recipe, rng_seed: int = 0, lenient: bool = False) -> None:
        """If `lenient`, it passes over what a host cannot do, as on hosts with fewer slots."""
        self._recipe, self._lenient = recipe, lenient
        self._sown: set[str] = set()  # slots whose seed the recipe has not pruned
        self._rolled_back = False

    def decide(
        self, signals: TrainingSignals, reports: Reports, masks: ActionMasks
    ) -> TamiyoDecision:
        step = signals.metrics.step
        action = self._recipe.get(step, FactoredAction())
        self._rolled_back |= any(not reports[slot].stage.has_seed for slot in self._sown)
        if reason := action_refusal(action, reports, signals.metrics.max_seeds):
            if self._rolled_back or self._lenient:  # no fault of the recipe's
                why = "after a rollback" if self._rolled_back else "on this host"
                return TamiyoDecision(FactoredAction(), f"{why}, {reason}")
            raise _impossible_step(step, reason)
        if not masks.allows(action):
            raise _impossible_step(
                step, f"{action.blueprint} there would exceed max_params or max_flops"
            )
        if action.op is LifecycleOp.GERMINATE:
            self._sown.add(action.slot)
        elif action.op is LifecycleOp.PRUNE:
            self._sown.discard(action.slot)
        return TamiyoDecision(action, "by the recipe")


def _impossible_step(step: int, reason: str) -> ConfigError:
    return ConfigError(f"The recipe cannot be carried out at step {step}: {reason}.")


def _rehearse(recipe: Recipe, host: HostSpec) -> None:
    length = host.episode_length
    if max(recipe, default=0) >= length:
        last = f"with episode_length={length} the last is {length - 1}"
        raise _impossible_step(max(recipe), last)
    if host.rules.strict_gates:
        return  # these gates open on measurements, so only an episode can tell
    lifecycle = Lifecycle.dormant(host.sites, host.rules)
    for step in range(length):
        action = recipe.get(step, FactoredAction())
        if reason := lifecycle.refusal(action):
            raise _impossible_step(step, reason)
        lifecycle.act(action)
        lifecycle.begin_step()
        lifecycle.end_step()
