"""An Optuna search is finished by running it again: with its seed, and the same answers from
the trials that are done, it draws the same trials."""

from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf

from esper.cli.arguments import TRAIN, quoted
from esper.cli.layers import typed_values
from esper.config import overlay
from esper.config.composer import plain
from esper.config.presets import GROUPS
from esper.errors import ConfigError
from esper.sweep_plan import PLAN_FILE, PlannedJob, Search

_USUAL_FOLDERS = "${esper.job_name:"


def search_options(hydra: DictConfig, space: list[Override]) -> dict[str, float] | None:
    """The numbers in `hydra.sweeper`. None if they and `space` do not fix the trials."""
    stored: Any = OmegaConf.to_container(hydra, enum_to_str=True)
    sweeper = stored["sweeper"]
    sampler = sweeper.get("sampler") or {}
    repeats = (
        str(sampler.get("_target_")).endswith(".TPESampler")
        and sampler["seed"] is not None
        and sweeper["direction"] == "maximize"
        and not any(sweeper.get(key) for key in ("storage", "search_space", "custom_search_space"))
        and stored["sweep"]["subdir"].startswith(_USUAL_FOLDERS)
        and all(map(_is_plain, space))
    )
    options = sweeper | {f"sampler.{key}": value for key, value in sampler.items()}
    numbers = {k: v for k, v in options.items() if isinstance(v, int | float)}
    return numbers if repeats else None


def search_arguments(search: Search, folder: Path) -> list[str]:
    """The file may be a stranger's, so nothing in it may make Hydra run code."""
    space = OverridesParser.create().parse_overrides(search.space)
    numbers = all(isinstance(value, int | float) for value in search.options.values())
    names = all(key.removeprefix("sampler.").isidentifier() for key in search.options)
    if not (numbers and names and all(map(_is_plain, space))):
        raise ConfigError(f"{folder / PLAN_FILE} has a search that Esper did not write.")
    options = (f"hydra.sweeper.{key}={value}" for key, value in search.options.items())
    sweeper = "hydra/sweeper=optuna", "hydra.sweeper.direction=maximize", *options
    return [f"hydra.sweep.dir={quoted(folder)}", *sweeper, *search.space]


def trial_of(search: Search, composed: DictConfig, overrides: list[str]) -> PlannedJob:
    drawn = typed_values(plain(composed), overrides)
    return PlannedJob(overrides, overlay(search.base | {"chunk_length": None}, drawn))


def _is_plain(override: Override) -> bool:
    key = override.key_or_group
    known = key in TRAIN.settings or key in GROUPS or TRAIN.is_in_kwargs(key)
    return known and override.package is None and "${" not in str(override.input_line)
