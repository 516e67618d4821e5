"""Hydra's flags that say where the config is, and the config that they lead to."""

from argparse import ArgumentParser
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hydra.core.utils import setup_globals
from omegaconf import DictConfig

from esper.cli.arguments import as_stored
from esper.cli.folders import HYDRA_FOLDER, is_runs_yaml
from esper.cli.yaml_files import is_plain, offer_file, read_settings, reading_both_spellings
from esper.config.composer import CONF_DIR, compose
from esper.errors import ConfigError
from esper.files import full_path


@dataclass(frozen=True)
class Request:
    """What Hydra is asked to compose."""

    name: str
    folders: list[Path]  # searched in this order
    overrides: list[str]
    flags: list[str]  # those of Hydra's that do not say where the config is

    def compose(self) -> DictConfig:
        """Without starting a Hydra job, which would make a folder for it."""
        setup_globals()  # resolvers such as ${now:}
        with reading_both_spellings():
            return compose(self.name, self.overrides, self.folders)

    def flags_for_hydra(self) -> list[str]:
        places = zip(("--config-path", "--config-dir"), self.folders, strict=False)
        return [*self.flags, f"--config-name={self.name}", *(f"{f}={p}" for f, p in places)]


def request_for(default: str, overrides: Sequence[str], flags: Sequence[str]) -> Request:
    """A file with a defaults list is Hydra's primary config. Any other is laid over Esper's."""
    parser = ArgumentParser(add_help=False)
    parser.add_argument("--config-path", "-cp")
    parser.add_argument("--config-dir", "-cd")
    parser.add_argument("--config-name", "-cn")
    parser.add_argument("-c")  # or it would be taken for the start of one of those
    given, others = parser.parse_known_args(flags)
    others += [f"--cfg={given.c}"] if given.c else []
    main = _folder(given.config_path) if given.config_path else None
    extra = [_folder(given.config_dir)] if given.config_dir else []
    if not (given.config_name or main or any(f.name == HYDRA_FOLDER for f in extra)):
        return Request(default, [CONF_DIR, *extra], list(overrides), others)

    name = (given.config_name or default).removesuffix(".yaml")
    searched = [main, *extra] if main else [*extra, CONF_DIR]
    file = _find(name, searched)
    if is_runs_yaml(file):
        own = [folder for folder in extra if not file.is_relative_to(folder)]  # and not the run's
        return Request(default, [CONF_DIR, *own], [as_stored(file, overrides), *overrides], others)
    if is_plain(read_settings(file)):
        layer = f"config_file={offer_file(file, 'config_file')}"
        return Request(default, [CONF_DIR, *(extra or searched[:1])], [layer, *overrides], others)
    users_first = main or name == default  # or Esper's file of that name would hide theirs
    folders = [*searched, CONF_DIR][:2] if users_first else [CONF_DIR, *extra]
    return Request(name, folders, list(overrides), others)


def _find(name: str, folders: Sequence[Path]) -> Path:
    for folder in folders:
        if (file := folder / f"{name}.yaml").is_file():
            return file
    raise ConfigError(
        f"There is no {name}.yaml in {folders[0]}. Name its folder with --config-dir."
    )


def _folder(text: str) -> Path:
    """Hydra would look for a relative --config-path beside Esper's source."""
    if text == "pkg://esper.conf":
        return CONF_DIR
    if not (folder := full_path(text)).is_dir():
        raise ConfigError(f"{folder} is no folder of configs.")
    return folder
