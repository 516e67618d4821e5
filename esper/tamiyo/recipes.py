"""This module saves, loads and replays recipes: YAML lists of when to add or remove modules."""

import reprlib
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

from esper.config import PolicyConfig
from esper.config.schema import nearest_key
from esper.errors import ConfigError
from esper.files import as_yaml, check_format, read_yaml, write_atomically
from esper.leyline.actions import (
    ARGUMENTS,
    QUICK_TEMPOS,
    WAKE,
    WAKING,
    FactoredAction,
    LifecycleOp,
    TamiyoDecision,
)
from esper.leyline.lifecycle import Lifecycle
from esper.leyline.reports import Reports
from esper.leyline.rules import action_refusal, size_refusal
from esper.leyline.signals import TrainingSignals
from esper.leyline.traces import EpisodeTrace
from esper.tamiyo.masks import ActionMasks, why_illegal
from esper.tamiyo.policy import HostSpec, PolicyFactory, Starter, starting_at
from esper.tamiyo.space import ActionSpace

RECIPE_FORMAT = 3  # 2 has no `start`, waking or tempo below 3; 1 also has no `unseen_rate`

Recipe = Mapping[int, FactoredAction]  # by step, counted from 0; any other step waits


def recipe_of(trace: EpisodeTrace) -> Recipe:
    """Return the actions, other than waiting, that a recorded training run took, keyed by step."""
    actions = (step.decision.action for step in trace.steps)
    return {
        step: action for step, action in enumerate(actions) if action.op is not LifecycleOp.WAIT
    }


class SizedRecipe(NamedTuple):
    """This pairs a recipe's actions with the rung of the model's ladder at which it starts."""

    actions: Recipe
    start: int = 0

    @classmethod
    def of(cls, trace: EpisodeTrace) -> Self:
        """Return the starting size and the actions of a recorded training run."""
        return cls(recipe_of(trace), trace.start)

    def player(self, lenient: bool) -> PolicyFactory:
        """Return a factory of policies that replay it."""
        return partial(ScriptedTamiyo, self.actions, lenient=lenient, start=self.start)


def recipe_entries(recipe: Recipe) -> list[dict[str, Any]]:
    """Return a step-to-action mapping as a list of dictionaries, ready to be written as YAML."""
    return [{"step": step, **action.to_dict()} for step, action in sorted(recipe.items())]


def save_recipe(
    recipe: Recipe, path: Path, unseen_rate: float | None = None, start: int = 0
) -> None:
    """Write a YAML file of the training steps at which to add or remove modules, for replay."""
    content = {
        "format": RECIPE_FORMAT,
        "unseen_rate": unseen_rate,
        **({"start": start} if start else {}),
        "actions": recipe_entries(recipe),
    }
    write_atomically(path, as_yaml(content, inline_leaves=True).encode())


def load_recipe(path: Path, space: ActionSpace, aliases: Mapping[str, str] | None = None) -> Recipe:
    """Return the actions that a YAML file lists, keyed by training step; refuse unknown ones.

    `aliases` maps the names of submodules to their slots, so that a recipe may use either.
    """
    content = read_yaml(path)
    if not isinstance(content, dict) or not isinstance(content.get("actions"), list):
        raise ConfigError(f"{path} is not a recipe: it needs a list under `actions`.")
    check_format(content.get("format", RECIPE_FORMAT), RECIPE_FORMAT, path)
    if unknown := content.keys() - {"format", "unseen_rate", "start", "actions"}:
        raise ConfigError(
            f"{path}: unknown key {unknown.pop()!r}. Use `format`, `start` and `actions`."
        )
    for entry in content["actions"]:
        if isinstance(entry, dict) and (name := str(entry.get("slot"))) not in space.slots:
            entry |= {"slot": aliases[name]} if aliases and name in aliases else {}
    try:
        return parse_recipe(content["actions"], space)
    except ValueError as error:
        raise ConfigError(f"{path}: {error}.") from None


def recorded_rate(path: Path) -> float | None:
    """Return the learning-rate multiplier for new modules from a saved action list, or None."""
    content = read_yaml(path)
    rate: float | None = content.get("unseen_rate") if isinstance(content, dict) else None
    if rate is not None and not (type(rate) in (int, float) and 0 <= rate <= 1):
        raise ConfigError(f"{path}: unseen_rate must be a number from 0 to 1; got {rate!r}.")
    return rate


def recorded_start(path: Path) -> int:
    """Return the rung of the model's ladder at which a saved action list starts; 0 is the whole."""
    start: int = read_yaml(path).get("start", 0)
    if type(start) is not int or start < 0:
        raise ConfigError(f"{path}: start must be a whole number from 0; got {start!r}.")
    return start


def parse_recipe(entries: list[Any], space: ActionSpace) -> Recipe:
    """Return actions keyed by training step, parsed from dictionaries, or raise `ValueError`."""
    recipe: dict[int, FactoredAction] = {}
    for number, entry in enumerate(entries, start=1):
        step = entry.get("step") if isinstance(entry, dict) else None
        if isinstance(step, bool) or not isinstance(step, int | float) or step < 0 or step % 1:
            raise ValueError(f"action {number} needs a `step`, a whole number from 0")
        try:
            if step in recipe:
                raise ValueError("a step takes only one action")
            recipe[int(step)] = parse_action(entry, space)
        except ValueError as error:
            raise ValueError(f"step {int(step)}: {error}") from None
    return recipe


def parse_action(entry: dict[Any, Any], space: ActionSpace) -> FactoredAction:
    """Convert a dictionary to an action, or raise `ValueError` for an unknown key or value."""
    op = _parse_value("op", entry.get("op"), space)
    wakes = op is LifecycleOp.GERMINATE and entry.get("blueprint") == WAKE and "slot" not in entry
    known = ("step", "op", *(("blueprint",) if wakes else ARGUMENTS[op]))
    for key in entry:
        if key not in known:
            nearest = nearest_key(str(key), known)
            raise ValueError(f"{op} takes no {key!r}; the nearest key is {nearest!r}")
    if wakes:
        return WAKING
    given = (head for head in ARGUMENTS[op] if head in (*entry, "slot", "blueprint"))
    return FactoredAction(
        op, **{head: _parse_value(head, entry.get(head), space) for head in given}
    )


def _parse_value(head: str, value: Any, space: ActionSpace) -> Any:
    values = (*QUICK_TEMPOS, *space.values[head]) if head == "tempo" else space.values[head]
    for allowed in values:
        if isinstance(value, str) and value.strip().lower() == str(allowed).lower():
            return allowed
        if type(value) in (int, float) and value == allowed:
            return allowed
    choices = ", ".join(map(str, values))
    raise ValueError(f"{head} must be one of {choices}; got {reprlib.repr(value)}")


def build(host: HostSpec, settings: PolicyConfig) -> PolicyFactory:
    """Return a factory of policies that replay the actions in a YAML file (`policy=scripted`)."""
    assert settings.recipe
    return recipe_for(host, Path(settings.recipe)).player(host.varies)


def recipe_for(host: HostSpec, path: Path) -> SizedRecipe:
    """Load a YAML list of actions by step, raising `ConfigError` if the model cannot take them."""
    aliases = {site.submodule: slot for slot, site in host.sites.items()}
    recipe = load_recipe(path, host.space, aliases)
    start = recorded_start(path)
    try:
        _dry_run(recipe, host, start)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
    return SizedRecipe(recipe, start)


class ScriptedTamiyo:
    """This policy replays a recipe: a fixed list of the steps at which to add or remove modules.

    If `lenient`, it skips the actions that a host cannot take, such as those for a missing slot.
    It begins at rung `start` of the model's ladder.
    """

    def __init__(
        self, recipe: Recipe, rng_seed: int = 0, lenient: bool = False, start: int = 0
    ) -> None:
        self._recipe, self._lenient, self._start = recipe, lenient, start
        self._germinated: set[str] = set()  # slots whose seed the recipe has not pruned
        self._rolled_back = False

    @property
    def starting_rung(self) -> Starter | None:
        """This chooses the recipe's first size, unless that is the whole model."""
        if self._lenient:
            return starting_at(self._start)
        return (lambda _ladder: self._start) if self._start else None

    def decide(
        self, signals: TrainingSignals, reports: Reports, masks: ActionMasks
    ) -> TamiyoDecision:
        """Return the action scheduled for this step, or wait if there is none."""
        step = signals.metrics.step
        action = self._recipe.get(step, FactoredAction())
        if self._lenient and not masks.allows(action):
            reason = why_illegal(action, signals, reports, masks)
            return TamiyoDecision(FactoredAction(), f"on this host, {reason}")
        if step == 0 and not self._lenient and signals.metrics.rung != self._start:
            raise _impossible_step(
                step, f"it has start: {self._start}, and this model trains whole"
            )
        if reason := size_refusal(action, masks.can_wake, masks.adds_modules):
            raise _impossible_step(step, reason)
        self._rolled_back |= any(not reports[slot].stage.has_seed for slot in self._germinated)
        if reason := action_refusal(action, reports, signals.metrics.max_seeds):
            if self._rolled_back:  # the recipe is not at fault
                return TamiyoDecision(FactoredAction(), f"after a rollback, {reason}")
            raise _impossible_step(step, reason)
        if not masks.allows(action):
            raise _impossible_step(
                step, f"{action.blueprint} there would exceed max_params or max_flops"
            )
        if action.op is LifecycleOp.GERMINATE and not action.wakes:
            self._germinated.add(action.slot)
        elif action.op is LifecycleOp.PRUNE:
            self._germinated.discard(action.slot)
        return TamiyoDecision(action, "by the recipe")


def _impossible_step(step: int, reason: str) -> ConfigError:
    return ConfigError(f"The recipe cannot be carried out at step {step}: {reason}.")


def _dry_run(recipe: Recipe, host: HostSpec, start: int) -> None:
    """Raise `ConfigError` if a list of actions has an illegal one, by simulating it untrained."""
    length = host.episode_length
    if max(recipe, default=0) >= length:
        last = f"with episode_length={length} the last is {length - 1}"
        raise _impossible_step(max(recipe), last)
    if host.rules.strict_gates:
        return  # strict gates depend on measurements, which only training gives
    lifecycle = Lifecycle.dormant(host.sites, host.rules, start)
    for step in range(length):
        action = recipe.get(step, FactoredAction())
        if reason := lifecycle.refusal(action):
            raise _impossible_step(step, reason)
        lifecycle.act(action)
        lifecycle.begin_step()
        lifecycle.end_step()
