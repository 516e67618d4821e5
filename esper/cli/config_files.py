"""This module finds the YAML files that a command names, and hands them to Hydra."""

import json
from argparse import ArgumentParser
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf

from esper.cli.arguments import quoted, split_off
from esper.config import TrainingConfig
from esper.config.composer import compose
from esper.config.presets import GROUPS, options
from esper.config.schema import CONF_DIR
from esper.config.spellings import ALIASES, without_aliases
from esper.config.training import settings_in
from esper.errors import ConfigError
from esper.files import full_path, read_json, read_yaml

# A wheel carries them inside conf/, though not as a Hydra group; a checkout has them alongside it.
_PACKED = CONF_DIR / "experiments"
EXPERIMENTS = _PACKED if _PACKED.is_dir() else CONF_DIR.parent / "experiments"
HYDRA_FOLDER = ".hydra"


@dataclass(frozen=True)
class ConfigRequest:
    """This class describes a Hydra config to compose: its name, search folders and overrides."""

    name: str
    folders: list[Path]  # searched in this order
    overrides: list[str]
    flags: list[str]  # Hydra's other flags, such as -m

    def compose(self) -> DictConfig:
        """Compose the config without starting a Hydra job, which would create a folder."""
        return compose(self.name, self.overrides, self.folders)

    def flags_for_hydra(self) -> list[str]:
        """Return the flags that make `hydra.main` compose this same config."""
        places = zip(("--config-path", "--config-dir"), self.folders, strict=False)
        return [*self.flags, f"--config-name={self.name}", *(f"{f}={p}" for f, p in places)]


def request_for(default: str, overrides: Sequence[str], flags: Sequence[str]) -> ConfigRequest:
    """Return the config name, folders and overrides that a command line asks Hydra to compose.

    A file with a defaults list becomes Hydra's primary config. Any other file is merged over
    Esper's config of the name `default`.
    """
    request = _request_for(default, overrides, flags)
    with suppress(ConfigError):  # the job reports a bad file
        if request.name == "config" and (file := split_off("config_json", request.overrides)[0]):
            study = _study_for(stored_values(file), request.overrides)
            return replace(request, overrides=[*study, *request.overrides])
    return request


def _request_for(default: str, overrides: Sequence[str], flags: Sequence[str]) -> ConfigRequest:
    parser = ArgumentParser(add_help=False)
    parser.add_argument("--config-path", "-cp")
    parser.add_argument("--config-dir", "-cd")
    parser.add_argument("--config-name", "-cn")
    parser.add_argument("-c")  # or argparse would take it for an abbreviation of those
    given, others = parser.parse_known_args(flags)
    others += [f"--cfg={given.c}"] if given.c else []
    main = _folder(given.config_path) if given.config_path else None
    extra = [_folder(given.config_dir)] if given.config_dir else []
    overrides = [
        _with_file(each, overrides, [main, *extra] if main else extra) for each in overrides
    ]
    if not (given.config_name or main or any(f.name == HYDRA_FOLDER for f in extra)):
        return ConfigRequest(default, [CONF_DIR, *extra], overrides, others)

    name = (given.config_name or default).removesuffix(".yaml")
    searched = [main, *extra] if main else [*extra, CONF_DIR]
    file = _find(name, searched)
    if is_runs_yaml(file):
        own = [folder for folder in extra if not file.is_relative_to(folder)]  # omit .hydra
        return ConfigRequest(
            default, [CONF_DIR, *own], [as_stored(file, overrides), *overrides], others
        )
    if has_only_values(content := read_settings(file)):
        layer = f"config_file={store_in_hydra(file, 'config_file')}"
        if default == "config":
            overrides = [*_study_for(content, overrides), *overrides]
        return ConfigRequest(
            default, [CONF_DIR, *(extra or searched[:1])], [layer, *overrides], others
        )
    users_first = main or name == default  # or Esper's file of that name would hide theirs
    folders = [*searched, CONF_DIR][:2] if users_first else [CONF_DIR, *extra]
    name = store_in_hydra(file, None, "my_") if _has_alias(file) else name
    return ConfigRequest(name, folders, overrides, others)


def _study_for(content: Any, overrides: Sequence[str]) -> list[str]:
    """Return an override that drops the preset's study, if a file names a task of its own.

    A study, such as that of sizes, holds settings that suit one task alone.
    """
    task = content.get("task") if isinstance(content, dict) else None
    if split_off("task", overrides)[0]:
        return []
    if isinstance(task, str) and task in options("study"):
        return [f"study={task}"]
    return ["study=usual"] if isinstance(task, str) or "dataset" in (task or ()) else []


def _with_file(override: str, overrides: Sequence[str], folders: Sequence[Path]) -> str:
    """Register a `preset=` or `experiment=` file with Hydra, and return the override to load it."""
    group, _, value = override.partition("=")
    if group == "experiment" and value.lower().endswith((".yaml", ".yml")):
        path = full_path(value)
        if is_runs_yaml(path):
            return as_stored(path, overrides)
        return f"experiment={store_in_hydra(path, group, 'my_')}"  # no ready one has that prefix
    if group == "experiment":  # for an unknown name, store them all so that Hydra lists them
        for name in [value] if value in ready_experiments() else ready_experiments():
            store_in_hydra(EXPERIMENTS / f"{name}.yaml", group)
    if group not in ("preset", "experiment"):
        return override
    names = value.split(",")
    for index, name in enumerate(names):
        files = (folder / group / f"{name}.yaml" for folder in folders)
        file = next(filter(Path.is_file, files), None)
        if file and name not in options(group) and _has_alias(file):
            names[index] = store_in_hydra(file, group, "my_")
    return f"{group}={','.join(names)}"


def _has_alias(path: Path) -> bool:
    return any(alias.encode() in path.read_bytes() for alias in ALIASES)


def _find(name: str, folders: Sequence[Path]) -> Path:
    for folder in folders:
        if (file := folder / f"{name}.yaml").is_file():
            return file
    raise ConfigError(
        f"There is no {name}.yaml in {folders[0]}. Name its folder with --config-dir."
    )


def _folder(text: str) -> Path:
    """Return a config folder's absolute path, as Hydra would look beside Esper's source."""
    if text == "pkg://esper.conf":
        return CONF_DIR
    if not (folder := full_path(text)).is_dir():
        raise ConfigError(f"{folder} is no folder of configs.")
    return folder


def as_stored(path: Path, overrides: Sequence[str]) -> str:
    """Return the Hydra override that loads a past run's `.hydra/config.yaml` as plain settings."""
    if split_off("config_json", overrides)[0]:
        raise ConfigError(f"Give either {path} or config_json, and not both.")
    if preset := split_off("preset", overrides)[0]:
        raise ConfigError(
            f"preset={preset} would change nothing, since {path} has every setting. "
            "Leave one of them out, or name the keys to change."
        )
    return f"config_json={quoted(full_path(path))}"


def ready_experiments() -> list[str]:
    """Return the names of the ready-made `experiment=` configs that ship with Esper."""
    return sorted(path.stem for path in EXPERIMENTS.glob("*.yaml"))


def read_settings(path: Path) -> dict[str, Any]:
    """Read a YAML file of settings, replacing alias keys with the settings' main names."""
    content = read_yaml(path)
    if not isinstance(content, dict):
        raise ConfigError(f"{path} must be a mapping of settings.")
    return _renamed(content, path)


def has_only_values(content: dict[str, Any]) -> bool:
    """Say whether a YAML config is plain values, with no Hydra defaults list or search path."""
    own = content.get("hydra")
    searches = isinstance(own, dict) and "searchpath" in own
    return content.get("defaults") in (None, [], ["_self_"]) and not searches


def store_in_hydra(path: Path, group: str | None, prefix: str = "") -> str:
    """Put a file's settings in Hydra's ConfigStore under `group`, and return their name there."""
    content, store = read_settings(path), ConfigStore.instance()
    name = prefix + "".join(c if c.isascii() and c.isalnum() else "_" for c in path.stem)
    if has_only_values(content):
        # A whole section, as `--cfg job` prints it, is an option that `task=digits` can replace.
        whole, option = [key for key in GROUPS if _is_whole(key, content.get(key))], f"from_{name}"
        for key in whole:
            store.store(option, content.pop(key), group=key)
        content["defaults"] = ["_self_", *({f"override /{key}": option} for key in whole)]
    store.store(name, content, group=group, package="_global_")
    return name


def _is_whole(group: str, section: Any) -> bool:
    names = {item.name for item in fields(getattr(TrainingConfig(), group))}
    return isinstance(section, dict) and section.keys() >= names


def _renamed(content: dict[Any, Any], path: Path) -> dict[str, Any]:
    sweeper: Any = content
    for key in ("hydra", "sweeper"):
        sweeper = sweeper.get(key) if isinstance(sweeper, dict) else None
    try:
        if isinstance(sweeper, dict) and isinstance(sweeper.get("params"), dict):
            sweeper["params"] = without_aliases(sweeper["params"])
        return without_aliases(content)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def without_interpolation(values: Mapping[str, Any]) -> DictConfig:
    """Return `values` as a config in which `${...}` is plain text."""
    escaped: dict[str, Any] = json.loads(json.dumps(values).replace("${", r"\\${"))
    return OmegaConf.create(escaped)


def is_runs_yaml(path: Path) -> bool:
    """Say whether `path` lies in the `.hydra` folder of a run."""
    return path.parent.name == HYDRA_FOLDER


def stored_values(file: str | Path) -> dict[str, Any]:
    """Read the settings in a JSON file, or in a run's `.hydra/config.yaml`."""
    path = full_path(file)
    return settings_in(read_runs_yaml(path) if is_runs_yaml(path) else read_json(path))


def read_runs_yaml(path: Path) -> Any:
    """Read a run's saved YAML config as plain values, since Hydra would run any code it names."""
    return json.loads(json.dumps(read_yaml(path), default=str).replace(r"\\${", "${"))
