"""`TrainingConfig` as a Hydra structured config, and the way back from a composed one."""

from collections.abc import Sequence
from dataclasses import field, fields, make_dataclass
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf

from esper.cli.naming import register_resolvers
from esper.config import (
    KEY_OF_FIELD,
    EvalConfig,
    GrowConfig,
    TrainingConfig,
    read_config_json,
    with_field_names,
)
from esper.presets import CONF_DIR, expand_groups, overlay

COMMAND_KEYS = ("config_json", "resume")

# The same fields, types and defaults, under their command-line names.
TrainSchema = make_dataclass(
    "TrainSchema",
    [
        (
            KEY_OF_FIELD[item.name],
            item.type,
            field(default=item.default, default_factory=item.default_factory),
        )
        for item in fields(TrainingConfig)
    ]
    + [(key, str | None, None) for key in COMMAND_KEYS],
    namespace={"__module__": __name__},
)


def register() -> None:
    ConfigStore.instance().store("esper_schema", TrainSchema)
    ConfigStore.instance().store("esper_eval_schema", EvalConfig)
    ConfigStore.instance().store("esper_grow_schema", GrowConfig)
    register_resolvers()


def compose(name: str, overrides: Sequence[str]) -> dict[str, Any]:
    """Compose a config without starting a Hydra job, which would make a folder for it."""
    with hydra.initialize_config_dir(str(CONF_DIR), version_base="1.3"):
        return plain(hydra.compose(name, list(overrides)))


def plain(composed: DictConfig) -> dict[str, Any]:
    values: Any = OmegaConf.to_container(composed, resolve=True)
    return dict(values)


def layered_values(composed: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """`TrainingConfig`'s fields, with any JSON over the preset but under the command line."""
    values = {key: value for key, value in composed.items() if key not in COMMAND_KEYS}
    if composed["config_json"] is None:
        return with_field_names(values)
    # A group that the JSON chooses by name replaces the preset's whole.
    from_json = read_config_json(composed["config_json"])
    layered = expand_groups(overlay(with_field_names(values), from_json))
    if layered.get("chunk_length") == layered["max_epochs"]:
        layered.pop("chunk_length", None)  # it follows episode_length, which may yet change
    return overlay(layered, with_field_names(typed_values(values, overrides)))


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
