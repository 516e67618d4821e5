"""The presets and groups under `conf/`, as plain values."""

from collections.abc import Mapping
from copy import deepcopy
from functools import cache
from typing import Any

from esper.config.composer import CONF_DIR, compose, plain
from esper.config.host import HostConfig
from esper.config.policy import NetworkConfig
from esper.config.registry import users_options
from esper.config.spellings import FIELD_OF_KEY, KEY_OF_FIELD
from esper.config.trainer import TrainerConfig
from esper.errors import ConfigError, not_registered

GROUPS = ("task", "policy", "rewards", "learner", "hardware")
BUILT_IN = [part.built_in for part in (HostConfig, NetworkConfig, TrainerConfig)]


def options(group: str) -> list[str]:
    return sorted(path.stem for path in (CONF_DIR / group).glob("*.yaml"))


def unknown_option(group: str, name: str, known: list[str]) -> ConfigError:
    if group in users_options():
        return not_registered(group, name, list(dict.fromkeys([*known, *users_options()[group]])))
    return ConfigError(f"{group} must be one of {', '.join(known)}; got {name!r}.")


def read_option(group: str, name: str) -> dict[str, Any]:
    """What `esper-train group=name` sets: the group's section, or for a preset everything."""
    if name in (own := users_options().get(group, {})):
        return own[name]
    values = _composed(group, name)
    return deepcopy(values if group == "preset" else values[group])


@cache
def _composed(group: str, name: str) -> dict[str, Any]:
    if name not in options(group):
        raise unknown_option(group, name, options(group))
    return plain(compose("config", [f"{group}={name}"], alone=True))


def expand_groups(values: Mapping[str, Any]) -> dict[str, Any]:
    """Replace each group that is given by name, as in `"task": "digits"`, with its values."""
    named = (group for group in GROUPS if isinstance(values.get(group), str))
    return {**values, **{group: read_option(group, values[group]) for group in named}}


def overlay(base: Mapping[str, Any], top: Mapping[str, Any]) -> dict[str, Any]:
    """`top` over `base`, section by section, however either spells a setting."""
    other_spelling = FIELD_OF_KEY | KEY_OF_FIELD
    return _merged({k: v for k, v in base.items() if other_spelling.get(k) not in top}, top)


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
    if target in BUILT_IN and target != base.get("_target_"):
        return top.get("kwargs") == {}
    key = next((key for key in ("dataset", "family", "name") if key in base), None)
    return key is not None and top.get(key, base[key]) != base[key]
