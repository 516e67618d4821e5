"""This module builds a config from the YAML files in `conf/`, using Hydra.

Importing it registers the schemas and resolvers that those files refer to.
"""

import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import hydra
from hydra import version
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.core.utils import JobRuntime
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import DictConfig, OmegaConf

from esper.config.commands import EvalConfig, GrowConfig
from esper.config.schema import CONF_DIR
from esper.config.training import TrainingConfig
from esper.files import fresh_folder_name

VERSION_BASE = "1.3"
_composing = threading.Lock()
MAX_LABEL = 80


@dataclass
class TrainSchema(TrainingConfig):
    """This Hydra schema is the training settings plus `config_json`, `resume` and `plugins`."""

    config_json: str | None = None
    resume: str | None = None
    plugins: str | None = None


class _ExtraFolders(SearchPathPlugin):
    """This Hydra plugin adds config folders to the search path, as `--config-dir` does."""

    folders: ClassVar[Sequence[Path]] = ()

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        """Append the extra config folders to Hydra's search path."""
        for folder in self.folders:
            search_path.append("command-line", f"file://{folder}")


def compose(
    name: str,
    overrides: Sequence[str],
    folders: Sequence[Path] = (CONF_DIR,),
    isolated: bool = False,
) -> DictConfig:
    """Call `hydra.compose`, and then restore Hydra's global state, which a user may be using.

    `folders` are searched in order. `isolated` hides what others have put in Hydra's ConfigStore,
    where a schema named `config` would otherwise be applied to Esper's file.
    """
    if folders[1:]:
        Plugins.instance().register(_ExtraFolders)
    with _composing, ExitStack() as stack:
        stack.enter_context(_replacing(GlobalHydra.instance(), "hydra", None))
        stack.enter_context(_replacing(JobRuntime(), "conf", OmegaConf.create()))
        stack.enter_context(_replacing(version.VersionBase.instance(), "version_base", None))
        stack.enter_context(_replacing(_ExtraFolders, "folders", folders[1:]))
        hydra.initialize_config_dir(str(folders[0]), version_base=VERSION_BASE)
        if isolated:
            store = ConfigStore.instance()
            own = {k: v for k, v in store.repo.items() if k.startswith(("hydra", "esper_"))}
            stack.enter_context(_replacing(store, "repo", own))
        return hydra.compose(name, list(overrides), return_hydra_config=True)


@contextmanager
def _replacing(owner: object, attribute: str, value: object) -> Iterator[None]:
    before = getattr(owner, attribute)
    setattr(owner, attribute, value)
    try:
        yield
    finally:
        setattr(owner, attribute, before)


def _run_name(overrides: Iterable[str]) -> str:
    return fresh_folder_name(_label(",".join(overrides)))


def _job_name(number: int, swept: str) -> str:
    return f"{number}_{_label(swept)}".rstrip("_")


def _label(overrides: str) -> str:
    """Turn command-line overrides into a short, safe label for a run's folder name."""
    without_folders = re.sub(r"=[^=]*[/\\]", "=", overrides)
    return re.sub(r"[^A-Za-z0-9_.,=-]", "", without_folders)[:MAX_LABEL]


ConfigStore.instance().store("esper_schema", TrainSchema, provider="esper")
ConfigStore.instance().store("esper_eval_schema", EvalConfig, provider="esper")
ConfigStore.instance().store("esper_grow_schema", GrowConfig, provider="esper")
# The run's name is cached, so that every job of a sweep gets the name that the sweep got.
OmegaConf.register_new_resolver("esper.run_name", _run_name, replace=True, use_cache=True)
OmegaConf.register_new_resolver("esper.job_name", _job_name, replace=True)
