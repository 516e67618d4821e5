"""`TrainingConfig` as a Hydra structured config, and the way back from a composed one."""

from collections.abc import Sequence
from dataclasses import field, fields, make_dataclass
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf

from esper.config import (
    KEY_OF_FIELD,
    EvalConfig,
    TrainingConfig,
    read_config_json,
    with_field_names,
)
from esper.files import fresh_folder_name
from esper.presets import expand_groups, overlay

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
    + [("config_json", str | None, None)],
    namespace={"__module__": __name__},
)


def register() -> None:
    ConfigStore.instance().store("esper_schema", TrainSchema)
    ConfigStore.instance().store("esper_eval_schema", EvalConfig)
    OmegaConf.register_new_resolver(
        "fresh_folder_name", fresh_folder_name, replace=True, use_cache=True
    )


def to_training_config(composed: DictConfig, overrides: Sequence[str]) -> TrainingConfig:
    """Lay any JSON over the defaults and the preset, but under the command line."""
    values: Any = OmegaConf.to_container(composed, resolve=True)
    json_path = values.pop("config_json")
    if json_path is None:
        return TrainingConfig.from_dict(with_field_names(values))
    # A group that the JSON chooses by name replaces the preset's whole.
    layered = expand_groups(overlay(with_field_names(values), read_config_json(json_path)))
    typed = with_field_names(typed_values(values, overrides))
    if layered.get("chunk_length") == layered["max_epochs"]:
        del layered["chunk_length"]  # it follows episode_length, which may yet change
    return TrainingConfig.from_dict(overlay(layered, typed))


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
