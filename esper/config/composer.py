"""Hydra composes `conf/`, for Python and for the commands alike."""

import threading
from collections.abc import Sequence
from copy import copy
from pathlib import Path
from typing import Any

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries conf/ inside the package; a checkout has it alongside.
CONF_DIR = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
VERSION_BASE = "1.3"
SCHEMA_PREFIX = "esper_"

_composing = threading.Lock()


def compose(
    name: str, overrides: Sequence[str], folders: Sequence[Path] = (CONF_DIR,), alone: bool = False
) -> DictConfig:
    """What `hydra.compose` gives, without the global Hydra that a user's program may be holding.

    `folders` are searched in order. `alone` hides what others have put in Hydra's ConfigStore.
    """
    search_path = create_config_search_path(str(folders[0]))
    for folder in folders[1:]:
        search_path.prepend("command-line", f"file://{folder}", SearchPathQuery(provider="schema"))
    loader = ConfigLoaderImpl(search_path)
    if alone:
        _hide_others_schemas(loader.repository.get_schema_source())
    with _composing:
        theirs = version.getbase()
        version.setbase(VERSION_BASE)
        try:
            return loader.load_configuration(name, list(overrides), RunMode.RUN)
        finally:
            version.VersionBase.instance().version_base = theirs


def plain(composed: DictConfig) -> dict[str, Any]:
    """The settings of a composed config, resolved, and without Hydra's own."""
    values = {str(key): composed[key] for key in composed if key != "hydra"}
    return {
        key: OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
        for key, value in values.items()
    }


def _hide_others_schemas(source: Any) -> None:
    """Hydra would check conf/config.yaml against any schema that is stored as `config`."""
    source.store = store = copy(source.store)
    store.repo = {k: v for k, v in store.repo.items() if k.startswith(("hydra", SCHEMA_PREFIX))}
