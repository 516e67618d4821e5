"""This module turns a composed config into a run's settings, and imports users' plugins."""

import importlib
import re
import sys
from collections.abc import Collection, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser

from esper.cli.arguments import named_targets
from esper.cli.config_files import (
    ConfigRequest,
    stored_values,
    without_interpolation,
)
from esper.config import TrainingConfig, overlay
from esper.config.presets import expand_groups, plain
from esper.config.registry import users_options
from esper.config.training import COMMAND_KEYS
from esper.errors import ConfigError
from esper.files import full_path


def job_config(
    composed: dict[str, Any], overrides: Sequence[str], trust: Collection[str], plugins: str | None
) -> TrainingConfig:
    """Return a job's `TrainingConfig`, or raise if it names code to import that is not trusted."""
    config = untrusted_config(composed, overrides, plugins)
    config.check_trusted([*trust, *named_targets(composed)])
    return config


def untrusted_config(
    composed: dict[str, Any], overrides: Sequence[str], plugins: str | None
) -> TrainingConfig:
    """Return a job's `TrainingConfig`, without checking that the code it names is trusted."""
    if composed.get("resume"):
        raise ConfigError("resume belongs on the command line, and not in a file.")
    config = TrainingConfig.from_dict(layered_values(composed, overrides))
    named = modules_of(plugins) + modules_of(composed.get("plugins"))
    config.required_plugins = sorted({*config.required_plugins, *named})
    return config


def layered_values(composed: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """Return Hydra's settings overridden by the `config_json` file, then by the command line."""
    values = {key: value for key, value in composed.items() if key not in COMMAND_KEYS}
    if not composed.get("config_json"):
        return values
    # A group that the JSON chooses by name replaces the preset's whole.
    layered = expand_groups(overlay(values, stored_values(composed["config_json"])))
    if layered.get("chunk_length") == layered["episode_length"]:
        layered.pop(
            "chunk_length", None
        )  # it follows episode_length, which the command line may change
    return overlay(layered, typed_values(values, overrides))


def typed_values(values: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """Return only those values of a Hydra config that were set on the command line."""
    typed: dict[str, Any] = {}
    for override in OverridesParser.create().parse_overrides(list(overrides)):
        typed = overlay(typed, _branch(values, override.key_or_group.split(".")))
    return typed


def _branch(values: Any, path: list[str]) -> dict[str, Any]:
    """Return a nested dict cut down to the one key at `path`, or an empty one if that is absent."""
    key, *rest = path
    if key not in values:
        return {}
    whole = not rest or not isinstance(values[key], dict)
    return {key: values[key] if whole else _branch(values[key], rest)}


def for_printing(
    request: ConfigRequest, plugins: str | None, trust: Sequence[str]
) -> ConfigRequest:
    """Return the config request for `--cfg job` to print, with `config_json` and plugins added."""
    if not re.search(r"--cfg[= ]job\b", " ".join(request.flags)):
        return request
    whole = request.compose()
    if not (plugins or whole.get("config_json")):
        return request
    HydraConfig.instance().set_config(whole)  # for ${hydra:...}
    composed = plain(whole)
    values = asdict(job_config(composed, request.overrides, trust, plugins))
    values["plugins"] = absolute_plugins(f"{plugins or ''},{composed.get('plugins') or ''}") or None
    ConfigStore.instance().store("esper_printed", without_interpolation(values))
    return replace(request, name="esper_printed", overrides=[])


def load_plugins(names: str | None) -> None:
    """Import the user's plugins, given as a comma-separated list of modules or `.py` files."""
    if str(Path.cwd()) not in sys.path:  # so that modules in this folder can be imported
        sys.path.append(str(Path.cwd()))
    for name in _plugin_names(names):
        _import(name)
    if names:
        _store_as_group_options()


def absolute_plugins(names: str) -> str:
    """Return a list of plugins with its file paths made absolute."""
    return ",".join(str(full_path(n)) if n.endswith(".py") else n for n in _plugin_names(names))


def modules_of(names: str | None) -> list[str]:
    """Return the module name of each plugin in a comma-separated list."""
    return [Path(name).stem if name.endswith(".py") else name for name in _plugin_names(names)]


def _plugin_names(names: str | None) -> list[str]:
    return [name.strip() for name in (names or "").split(",") if name.strip()]


def _import(name: str) -> None:
    module = name
    if name.endswith(".py"):
        if not (path := full_path(name)).is_file():
            raise ConfigError(f"plugins names {path}, and there is no such file.")
        sys.path.insert(0, str(path.parent))  # workers get this search path too
        module = path.stem
    try:
        found = importlib.import_module(module)
    except ImportError as error:
        raise ConfigError(f"Cannot import the plugin {name}: {error}.") from None
    if name.endswith(".py") and not path.samefile(found.__file__ or "."):
        raise ConfigError(f"The plugin {name} has the name of another module. Rename it.")


def _store_as_group_options() -> None:
    for group, options in users_options().items():
        for name, values in options.items():
            ConfigStore.instance().store(name, values, group=group)
