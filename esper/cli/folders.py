"""Hydra's part in a run's folder: making it, and `.hydra`."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from esper.config import TrainingConfig, with_key_names
from esper.files import full_path, read_yaml

HYDRA_FOLDER = ".hydra"


class NewFolders(Callback):
    """Notes the folders that Hydra will make. Hydra builds it, so the note is on the class."""

    made: ClassVar[list[Path]] = []

    def on_run_start(self, config: DictConfig, **_: Any) -> None:
        run_dir = full_path(config.hydra.run.dir)
        NewFolders.made = [each for each in (run_dir, *run_dir.parents) if not each.exists()]


def remove_if_empty(run_dir: Path) -> None:
    """Hydra makes the folder before the run can be refused."""
    made, NewFolders.made = NewFolders.made, []
    with suppress(OSError):
        for folder in made if run_dir in made else [run_dir]:
            folder.rmdir()


def hydra_files(config: TrainingConfig, overrides: Sequence[str]) -> dict[str, str]:
    """What Hydra saves of a job, but with `config_json` laid over and paths made absolute."""
    own = HydraConfig.instance().cfg
    return {
        f"{HYDRA_FOLDER}/config.yaml": OmegaConf.to_yaml(literal(with_key_names(config))),
        f"{HYDRA_FOLDER}/hydra.yaml": OmegaConf.to_yaml(own),
        f"{HYDRA_FOLDER}/overrides.yaml": OmegaConf.to_yaml(overrides),
    }


def literal(values: Mapping[str, Any]) -> DictConfig:
    """`values` as a config in which `${...}` is only text."""
    escaped: dict[str, Any] = json.loads(json.dumps(values).replace("${", r"\\${"))
    return OmegaConf.create(escaped)


def is_runs_yaml(path: Path) -> bool:
    return path.parent.name == HYDRA_FOLDER


def read_runs_yaml(path: Path) -> Any:
    """As plain values. It may be a stranger's, and Hydra would run what it names."""
    return json.loads(json.dumps(read_yaml(path), default=str).replace(r"\\${", "${"))
