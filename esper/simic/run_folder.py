"""A run's own folder, and the plain files in it."""

import json
import platform
from collections.abc import Sequence
from dataclasses import asdict
from functools import cache
from importlib import metadata
from pathlib import Path

from esper.config import TrainingConfig
from esper.errors import ConfigError, EsperError
from esper.files import check_format, write_json
from esper.leyline.events import RoundRecord

CONFIG_FILE = "config.json"
RECIPE_FILE = "recipe.yaml"
RESULT_FILE = "result.json"
RESULT_FORMAT = 1


def claim(run_dir: Path, config: TrainingConfig) -> None:
    """Take the folder for this run, unless another has it."""
    try:
        run_dir.mkdir(parents=True, exist_ok=True)
        (run_dir / CONFIG_FILE).touch(exist_ok=False)  # atomic: of two runs, one wins
    except OSError as error:
        taken = isinstance(error, FileExistsError) and run_dir.is_dir()
        cause = "it already holds a run" if taken else error.strerror
        raise EsperError(f"Cannot use {run_dir}: {cause}. Choose another folder.") from None
    write_json(run_dir / CONFIG_FILE, config.to_dict())


def read_result(run_dir: Path) -> tuple[TrainingConfig, list[RoundRecord]]:
    path = run_dir / RESULT_FILE
    if not path.is_file():
        cause = f"has no {RESULT_FILE}" if run_dir.is_dir() else "is no folder"
        raise ConfigError(f"{run_dir} {cause}. Name a folder that esper-train wrote.")
    try:
        result = json.loads(path.read_bytes())
        check_format(result["format"], RESULT_FORMAT, path)
        history = [RoundRecord(**entry) for entry in result["history"]]
        return TrainingConfig.from_dict(result["config"]), history
    except (OSError, UnicodeError, json.JSONDecodeError, KeyError, TypeError):
        raise ConfigError(
            f"{path} is damaged or is not Esper's. Name a folder that esper-train wrote."
        ) from None


def write_result(run_dir: Path, config: TrainingConfig, history: Sequence[RoundRecord]) -> None:
    result = {
        "format": RESULT_FORMAT,
        "config": config.to_dict(),
        "versions": _versions(),
        "history": [asdict(record) for record in history],
    }
    write_json(run_dir / RESULT_FILE, result)


@cache
def _versions() -> dict[str, str]:
    libraries = ("esper-morph", "torch", "torchvision", "numpy", "scikit-learn", "hydra-core")
    return {"python": platform.python_version()} | {n: metadata.version(n) for n in libraries}
