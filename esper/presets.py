"""Reads the YAML under `conf/` without Hydra, so that Python and the commands share defaults."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from esper.errors import ConfigError
from esper.files import read_yaml

_PACKAGE = Path(__file__).resolve().parent
# A wheel carries conf/ inside the package; a checkout has it alongside.
CONF_DIR = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
GROUPS = ("task", "policy", "rewards", "hardware")


def options(group: str) -> list[str]:
    return sorted(path.stem for path in (CONF_DIR / group).glob("*.yaml"))


def unknown_option(group: str, name: str, known: list[str]) -> ConfigError:
    return ConfigError(f"{group} must be one of {', '.join(known)}; got {name!r}.")


def read_option(group: str, name: str) -> dict[str, Any]:
    """The values in `conf/<group>/<name>.yaml`, laid over those that its defaults list names."""
    if name not in options(group):
        raise unknown_option(group, name, options(group))
    own = read_yaml(CONF_DIR / group / f"{name}.yaml") or {}
    values: dict[str, Any] = {}
    for entry in own.pop("defaults", []):
        if isinstance(entry, dict):  # "override /task: digits"
            for key, choice in entry.items():
                chosen_group = key.removeprefix("override /")
                values[chosen_group] = read_option(chosen_group, choice)
        elif entry != "_self_":
            values = overlay(values, read_option(group, entry))
    return overlay(values, own)


def expand_groups(values: Mapping[str, Any]) -> dict[str, Any]:
    """Replace each group that is given by name, as in `"task": "digits"`, with its values."""
    named = (group for group in GROUPS if isinstance(values.get(group), str))
    return {**values, **{group: read_option(group, values[group]) for group in named}}


def overlay(base: Mapping[str, Any], top: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in top.items():
        both_sections = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        merged[key] = overlay(base[key], value) if both_sections else value
    return merged
