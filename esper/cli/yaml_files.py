"""Users' YAML, as Hydra needs it: with one spelling of each key, and with Esper's defaults."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

from hydra._internal.core_plugins import file_config_source
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf

from esper.config import TrainingConfig
from esper.config.presets import GROUPS
from esper.config.spellings import as_keys
from esper.errors import ConfigError
from esper.files import read_yaml


class FileConfigSource(file_config_source.FileConfigSource):
    """It keeps the name of Hydra's own, which a launcher's process registers again."""

    def load_config(self, config_path: str) -> ConfigResult:
        loaded = super().load_config(config_path)
        content = OmegaConf.to_container(loaded.config)
        at_top = loaded.header["package"] == "_global_" or "/" not in config_path
        if at_top and isinstance(content, dict):
            loaded.config = OmegaConf.create(_respelled(content, Path(self.path, config_path)))
        return loaded


@contextmanager
def reading_both_spellings() -> Iterator[None]:
    """Each file is respelled as it is read, so that the later one wins in either spelling."""
    Plugins.instance()  # registers Hydra's own
    sources = SourcesRegistry.instance().types
    usual, sources["file"] = sources["file"], FileConfigSource
    try:
        yield
    finally:
        sources["file"] = usual


def read_settings(path: Path) -> dict[str, Any]:
    content = read_yaml(path)
    if not isinstance(content, dict):
        raise ConfigError(f"{path} must be a mapping of settings.")
    return _respelled(content, path)


def is_plain(content: dict[str, Any]) -> bool:
    """Whether a file has only values, and does not say where Hydra finds other files."""
    own = content.get("hydra")
    searches = isinstance(own, dict) and "searchpath" in own
    return content.get("defaults") in (None, [], ["_self_"]) and not searches


def offer_file(path: Path, group: str, prefix: str = "") -> str:
    """Make a file of settings an option of `group`, and return its name there."""
    content, store = read_settings(path), ConfigStore.instance()
    name = prefix + "".join(c if c.isascii() and c.isalnum() else "_" for c in path.stem)
    if is_plain(content):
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


def _respelled(content: dict[Any, Any], path: Path) -> dict[str, Any]:
    sweeper: Any = content
    for key in ("hydra", "sweeper"):
        sweeper = sweeper.get(key) if isinstance(sweeper, dict) else None
    try:
        if isinstance(sweeper, dict) and isinstance(sweeper.get("params"), dict):
            sweeper["params"] = as_keys(sweeper["params"])
        return as_keys(content)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
