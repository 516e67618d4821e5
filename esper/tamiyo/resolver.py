"""This module turns a user's choice of policy, such as a name or a path, into that policy."""

import os
import pkgutil
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from esper.config import POLICY_KINDS, PolicyConfig, TrainingConfig
from esper.config.registry import POLICIES
from esper.errors import ConfigError
from esper.files import full_path
from esper.leyline.rules import LifecycleRules, unseen_rate_under
from esper.runs.folder import POLICY_FILE, RECIPE_FILE, holds_run, read_result
from esper.tamiyo.policy import SHIPPED, HostSpec, PolicyFactory, TamiyoPolicy
from esper.tamiyo.policy_file import read_policy
from esper.tamiyo.recipes import recorded_rate
from esper.tamiyo.short_runs import with_short_runs
from esper.tamiyo.sizing import with_sizing
from esper.tamiyo.users import copies_of

PolicyChoice = str | os.PathLike[str] | PolicyConfig | TamiyoPolicy
# These policies need neither training nor a file, so a name is enough to build them.
BASELINES = [name for name, kind in POLICY_KINDS.items() if not kind.learns and not kind.needs]


@dataclass(frozen=True)
class ResolvedPolicy:
    """This pairs a function that builds a policy with the limits on the modules it may add."""

    factory: PolicyFactory
    rules: LifecycleRules  # a policy from a run keeps that run's rules


def check_policy_name(name: str) -> None:
    """Refuse a name that is neither a known policy nor a path, before any data is read."""
    if name not in (*SHIPPED, *BASELINES, *POLICIES):
        _path_of(name)


def _path_of(choice: object) -> Path:
    if choice == "pretrained-0.1":  # a stored, unfinished `esper-grow` may name it
        raise ConfigError(
            'The policy pretrained-0.1 last came with Esper 0.2.0. Use policy="pretrained", or '
            "resume a run that began with it under that version."
        )
    if not isinstance(choice, str | os.PathLike) or not (choice and full_path(choice).exists()):
        raise ConfigError(
            f"policy must be {', '.join([*SHIPPED, *BASELINES, *POLICIES])}, a recipe's file, "
            f"a run's folder or an object with a `decide` method; got {choice!r}."
        )
    return full_path(choice)


def resolve_policy(
    choice: PolicyChoice, host: HostSpec, trust: Collection[str] = (), deterministic: bool = True
) -> ResolvedPolicy:
    """Return a policy factory and its rules for adding modules, given a name, path or object.

    `choice` is a name, a recipe's or a policy's file, a run's folder, settings, or an object. A
    learned policy is frozen and, if `deterministic`, takes its most probable actions.
    """
    if isinstance(choice, str) and choice in (*BASELINES, *POLICIES):
        choice = PolicyConfig(choice)
    if isinstance(choice, PolicyConfig) and not choice.kind.learns:
        return ResolvedPolicy(pkgutil.resolve_name(choice.kind.builder)(host, choice), host.rules)
    if isinstance(choice, TamiyoPolicy) and not isinstance(choice, type):
        host = _with_rules(getattr(choice, "lifecycle_rules", host.rules), host)
        return ResolvedPolicy(copies_of(choice, host), host.rules)
    if isinstance(choice, str) and choice in SHIPPED:
        shipped = resolve_policy(SHIPPED[choice], host, trust, deterministic)
        hurried = with_short_runs(shipped.factory, host.budget == "compute")
        return replace(shipped, factory=with_sizing(hurried))
    path = _path_of(choice)
    if holds_run(path):
        run = read_result(path)[0]
        host = _with_rules(rules_of(run), host)
        if run.policy.is_users:
            return resolve_policy(run.policy, host)
        path /= POLICY_FILE if run.policy.kind.rewarded else RECIPE_FILE
    if not path.is_dir() and path.suffix != ".pt":
        host = replace(
            host, rules=replace(host.rules, unseen_rate=_unseen_rate_of_recipe(path, host))
        )
        return resolve_policy(PolicyConfig("scripted", str(path)), host)
    saved = read_policy(path, trust)
    saved.fit.check(str(saved.path), host)
    policy = saved.fit.player(saved.network, deterministic)
    settings = {k: own for k, own in saved.fit.blueprint_kwargs.items() if k in host.blueprints}
    rules = replace(host.rules, blueprint_kwargs=settings, unseen_rate=saved.fit.unseen_rate)
    return ResolvedPolicy(policy, rules)


def _unseen_rate_of_recipe(path: Path, host: HostSpec) -> float | None:
    """Return new modules' learning-rate multiplier: a saved action list's, or else this run's."""
    if (rate := recorded_rate(path)) is not None:
        return rate
    if path.name == RECIPE_FILE and holds_run(path.parent):
        return rules_of(read_result(path.parent)[0]).unseen_rate
    return host.rules.unseen_rate


def _with_rules(rules: LifecycleRules, host: HostSpec) -> HostSpec:
    """Return a copy of the model's spec with new rules for adding modules, but old size limits."""
    limits = {
        name: getattr(host.rules, name) for name in ("max_params", "max_flops", "adds_modules")
    }
    return replace(host, rules=replace(rules, **limits))


def rules_of(config: TrainingConfig) -> LifecycleRules:
    """Build the rules for adding and advancing modules from a training run's settings."""
    return LifecycleRules(
        config.max_seeds,
        config.advance == "auto",
        config.gates == "strict",
        blueprint_kwargs=config.blueprints.kwargs,
        unseen_rate=unseen_rate_under(config.budget, config.unseen_rate),
    )
