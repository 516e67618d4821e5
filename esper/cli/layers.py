"""From a composed config to a run's settings: `config_json`, then the command line over it."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser

from esper.cli.folders import is_runs_yaml, read_runs_yaml
from esper.cli.plugins import modules_of
from esper.cli.trust import named_targets
from esper.config import TrainingConfig
from esper.config.presets import expand_groups, overlay
from esper.config.spellings import as_fields
from esper.config.training import COMMAND_KEYS, field_values
from esper.errors import ConfigError
from esper.files import full_path, read_json


def job_config(
    composed: dict[str, Any], overrides: Sequence[str], trust: Collection[str], plugins: str | None
) -> TrainingConfig:
    config = untrusted_config(composed, overrides, plugins)
    config.check_trusted([*trust, *named_targets(composed)])
    return config


def untrusted_config(
    composed: dict[str, Any], overrides: Sequence[str], plugins: str | None
) -> TrainingConfig:
    if composed.get("resume"):
        raise ConfigError("resume belongs on the command line, and not in a file.")
    config = TrainingConfig.from_dict(layered_values(composed, overrides))
    named = modules_of(plugins) + modules_of(composed.get("plugins"))
    config.required_plugins = sorted({*config.required_plugins, *named})
    return config


def layered_values(composed: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """`TrainingConfig`'s fields, with any JSON over the preset but under the command line."""
    values = {key: value for key, value in composed.items() if key not in COMMAND_KEYS}
    if not composed.get("config_json"):
        return as_fields(values)
    # A group that the JSON chooses by name replaces the preset's whole.
    layered = expand_groups(overlay(as_fields(values), stored_values(composed["config_json"])))
    if layered.get("chunk_length") == layered["max_epochs"]:
        layered.pop("chunk_length", None)  # it follows episode_length, which may yet change
    return overlay(layered, as_fields(typed_values(values, overrides)))


def stored_values(file: str | Path) -> dict[str, Any]:
    path = full_path(file)
    return field_values(read_runs_yaml(path) if is_runs_yaml(path) else read_json(path))


def typed_values(values: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """The part of a composed config that the command line set. Naming a group sets all of it."""
    typed: dict[str, Any] = {}
    for override in OverridesParser.create().parse_overrides(list(overrides)):
        typed = overlay(typed, _branch(values, override.key_or_group.split(".")))
    return typed


def _branch(values: Any, path: list[str]) -> dict[str, Any]:
    """The part of `values` that lies on `path`; nothing if the path is no setting."""
    key, *rest = path
    if key not in values:
        return {}
    whole = not rest or not isinstance(values[key], dict)
    return {key: values[key] if whole else _branch(values[key], rest)}
