"""A run's own folder, and the plain files in it."""

import json
import platform
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import cache
from importlib import metadata
from pathlib import Path

from filelock import FileLock, Timeout

from esper.config import TrainingConfig
from esper.errors import ConfigError, EsperError
from esper.files import check_format, write_atomically, write_json
from esper.leyline.events import RoundRecord

CHECKPOINTS_FOLDER = "checkpoints"
EVENTS_FILE = "events.jsonl"
POLICY_FILE = "policy.pt"
DUEL_FILE = "dual_ab.json"
CONFIG_FILE = "config.json"
FAILURE_FILE = "failure.txt"
RECIPE_FILE = "recipe.yaml"
RESULT_FILE = "result.json"
RESULT_FORMAT = 1


@contextmanager
def locked(run_dir: Path) -> Iterator[None]:
    """Keep other processes out of the folder. The system frees the lock however this one ends."""
    try:
        run_dir.mkdir(parents=True, exist_ok=True)
        lock = FileLock(run_dir / ".lock").acquire(blocking=False)
    except Timeout:
        raise EsperError(f"Another process is running in {run_dir}. Stop it first.") from None
    except OSError as error:
        raise EsperError(
            f"Cannot use {run_dir}: {error.strerror}. Choose another folder."
        ) from None
    with lock:
        yield


def holds_run(run_dir: Path) -> bool:
    return (run_dir / RESULT_FILE).exists()


def check_free(run_dir: Path) -> None:
    """Refuse a folder in which a new run would overwrite something."""
    if holds_run(run_dir):
        raise EsperError(
            f"{run_dir} already holds a run. Choose another folder, or go on with that run: "
            f"{resume_command(run_dir)}"
        )
    for name in (CONFIG_FILE, RECIPE_FILE, POLICY_FILE, EVENTS_FILE, CHECKPOINTS_FOLDER):
        if (run_dir / name).exists():
            raise EsperError(f"A run would overwrite {run_dir / name}. Choose another folder.")


def check_host_is_named(config: TrainingConfig, named: str | None, in_python: str) -> None:
    """A file may be a stranger's, so code that it names is imported only if its user names it."""
    if (target := config.task.host._target_) and target != named:
        raise ConfigError(
            f"The saved settings name the host {target}, and Esper imports no code on a file's "
            f"word. If you trust it, add task.host._target_={target} (in Python, {in_python})."
        )


def resume_command(run_dir: Path) -> str:
    return f"esper-train {shlex.quote(f'resume={run_dir}')}"


def record_failure(run_dir: Path, error: BaseException) -> None:
    cause = str(error) if isinstance(error, EsperError) else f"{type(error).__name__}: {error}"
    with suppress(EsperError):  # the disk may be what failed
        write_atomically(run_dir / FAILURE_FILE, f"{cause}\n".encode(errors="replace"))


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
