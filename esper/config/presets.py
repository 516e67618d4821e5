"""This module reads the presets and Hydra config groups in `conf/` as dicts, and merges them."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from functools import cache
from typing import Any

from esper.config.policy import NetworkConfig
from esper.config.registry import users_options
from esper.config.schema import CONF_DIR
from esper.config.sections import TrainerConfig
from esper.config.spellings import without_aliases
from esper.config.task import HostConfig
from esper.errors import ConfigError, not_registered

GROUPS = ("task", "policy", "rewards", "learner", "hardware")
_OF_EPISODES = ("start_small", "budget", "budget_range", "episode_length")
_BUILT_IN_TARGETS = [part.built_in for part in (HostConfig, NetworkConfig, TrainerConfig)]


def options(group: str) -> list[str]:
    """List the options of a Hydra config group: the names of its YAML files in `conf/`."""
    return sorted(path.stem for path in (CONF_DIR / group).glob("*.yaml"))


def unknown_option(group: str, name: str, known: list[str]) -> ConfigError:
    """Return the error for a name that is not among a Hydra config group's options."""
    if group in users_options():
        return not_registered(group, name, list(dict.fromkeys([*known, *users_options()[group]])))
    return ConfigError(f"{group} must be one of {', '.join(known)}; got {name!r}.")


def read_option(group: str, name: str) -> dict[str, Any]:
    """Return the settings that a choice such as `task=digits` or `preset=cifar10` stands for."""
    if name in (own := users_options().get(group, {})):
        return own[name]
    values = _composed(group, name)
    return deepcopy(values if group == "preset" else values[group])


def study_of(task: str) -> dict[str, Any]:
    """Return the settings outside `task.` that shape a task's episodes, if it comes with any."""
    if task not in options("study") or task not in options("task"):
        return {}
    values = _composed("task", task)
    return deepcopy({key: values[key] for key in _OF_EPISODES})


@cache
def _composed(group: str, name: str) -> dict[str, Any]:
    from esper.config.composer import compose  # loads Hydra, which `grow` and `attach` do without

    if name not in options(group):
        raise unknown_option(group, name, options(group))
    return plain(compose("config", [f"{group}={name}"], isolated=True))


def expand_groups(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings with each shorthand such as `"task": "digits"` expanded to a dict."""
    named = (group for group in GROUPS if isinstance(values.get(group), str))
    return {**values, **{group: read_option(group, values[group]) for group in named}}


def overlay(base: Mapping[str, Any], top: Mapping[str, Any]) -> dict[str, Any]:
    """Return a recursive merge of two nested dicts of settings, in which `top` overrides `base`."""
    return _merged(without_aliases(base), without_aliases(top))


def _merged(base: Mapping[str, Any], top: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    if _replaces_part(base, top):
        merged.pop("kwargs", None)  # they were for the part that is replaced
    for key, value in top.items():
        both_sections = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = _merged(merged[key], value) if both_sections else value
    return merged


def _replaces_part(base: Mapping[str, Any], top: Mapping[str, Any]) -> bool:
    target = top.get("_target_")
    if target in _BUILT_IN_TARGETS and target != base.get("_target_"):
        return top.get("kwargs") == {}
    key = next((key for key in ("dataset", "family", "name") if key in base), None)
    return key is not None and top.get(key, base[key]) != base[key]


def flattened(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested settings as one mapping with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        nested = isinstance(value, Mapping) and key != "kwargs"  # kwargs count as one setting
        flat |= flattened(value, f"{prefix}{key}.") if nested else {prefix + key: value}
    return flat


def plain(composed: Mapping[Any, Any]) -> dict[str, Any]:
    """Return a Hydra config converted to plain dicts and lists, without its `hydra` section."""
    return {str(key): _resolved(composed[key]) for key in composed if key != "hydra"}


def _resolved(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _resolved(value[key]) for key in value}
    is_list = isinstance(value, Sequence) and not isinstance(value, str | bytes)
    return [_resolved(each) for each in value] if is_list else value
