"""This module manages a training run's output folder: its lock, checkpoints and `result.json`."""

import json
import platform
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import cache
from importlib import metadata
from numbers import Real
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from esper.config import TrainingConfig
from esper.errors import ConfigError, EsperError, note_once, shell_word
from esper.files import NewerFormatError, check_format, read_json, write_atomically, write_json
from esper.leyline.events import RanOn, RoundRecord
from esper.leyline.measures import Measure

CHECKPOINTS_FOLDER = "checkpoints"
EVENTS_FILE = "events.jsonl"
POLICY_FILE = "policy.pt"
DUEL_FILE = "dual_ab.json"
CONFIG_FILE = "config.json"
FAILURE_FILE = "failure.txt"
RECIPE_FILE = "recipe.yaml"
GIVEN_RECIPE_FILE = "given_recipe.yaml"  # a copy of `policy.recipe`, as the run began with it
STOPPED_FILE = "stopped.txt"
RESULT_FILE = "result.json"
RESULT_FORMAT = 3  # 2 has no `task.read_as`; 1 also no `ran_on`, `trainer` or `policy.network`
CHECKPOINT_FORMAT = 3  # before it, only a slotwise fit could have an `unseen_rate`

Result = tuple[TrainingConfig, list[RoundRecord], RanOn | None]
_DAMAGE = (OSError, ValueError, KeyError, TypeError, RecursionError)  # raised by bad JSON

_first_files: dict[Path, Mapping[str, str]] = {}


@contextmanager
def locked(run_dir: Path) -> Iterator[None]:
    """Lock a run's folder against other processes, until the block or this process ends."""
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


@contextmanager
def beginning_with(run_dir: Path, files: Mapping[str, str]) -> Iterator[None]:
    """Queue extra files to be written into a new run's folder with its first `result.json`."""
    _first_files[run_dir] = files
    try:
        yield
    finally:
        _first_files.pop(run_dir, None)


def holds_run(run_dir: Path) -> bool:
    """Return whether a folder has a run's result or checkpoint."""
    return (run_dir / RESULT_FILE).exists() or checkpoint_paths(run_dir)[0].exists()


def check_free(run_dir: Path) -> None:
    """Raise an error if starting a new run in the folder would overwrite existing files."""
    if holds_run(run_dir):
        raise EsperError(
            f"{run_dir} already holds a run. Choose another folder, or go on with that run: "
            f"{resume_command(run_dir)}"
        )
    for name in (
        CONFIG_FILE,
        RECIPE_FILE,
        GIVEN_RECIPE_FILE,
        POLICY_FILE,
        EVENTS_FILE,
        CHECKPOINTS_FOLDER,
    ):
        if (run_dir / name).exists():
            raise EsperError(f"A run would overwrite {run_dir / name}. Choose another folder.")


def resume_command(run_dir: Path, also: Sequence[str] = ()) -> str:
    """Return the shell command that resumes a run."""
    return " ".join(["esper-train", *map(shell_word, [f"resume={run_dir}", *also])])


def record_failure(run_dir: Path, error: BaseException) -> None:
    """Write why a run failed into its folder, if the disk allows."""
    cause = str(error) if isinstance(error, EsperError) else f"{type(error).__name__}: {error}"
    with suppress(EsperError):  # the disk may be what failed
        write_atomically(run_dir / FAILURE_FILE, f"{cause}\n".encode(errors="replace"))


def read_note(path: Path) -> str:
    """Read one of a run's small text files, or return "" if it cannot be read."""
    with suppress(OSError):
        return path.read_text("utf-8", "replace").strip()
    return ""


def read_result(run_dir: Path) -> tuple[TrainingConfig, list[RoundRecord]]:
    """Read a run's config, and the record of each of its PPO iterations."""
    return read_whole_result(run_dir)[:2]


def read_whole_result(run_dir: Path) -> Result:
    """Read a run's config, history and device from `result.json`, or else from a checkpoint."""
    path = run_dir / RESULT_FILE
    if not holds_run(run_dir):
        cause = f"has no {RESULT_FILE}" if run_dir.is_dir() else "is no folder"
        raise ConfigError(f"{run_dir} {cause}. Name a folder that esper-train wrote.")
    fault = ""
    try:
        stored = json.loads(path.read_bytes())
        check_format(stored["format"], RESULT_FORMAT, path)
        return _result_in(stored)
    except NewerFormatError:
        raise
    except ConfigError as error:
        fault = f" ({str(error).rstrip('.')})"
    except _DAMAGE:
        pass
    with suppress(*_DAMAGE):
        source, result = _fallback_result(run_dir)
        note_once(f"warning: {path} is damaged or missing{fault}, so {source.name} stands in.")
        return result
    raise ConfigError(
        f"{path} is damaged or is not Esper's{fault}. Name a folder that esper-train wrote."
    )


def _result_in(stored: Mapping[str, Any]) -> Result:
    """Return the run's result parsed from the content of `result.json` or of a checkpoint."""
    history = [RoundRecord(**entry) for entry in stored["history"]]
    for number, record in enumerate(history, start=1):
        figures = record.gain, record.quality, record.params
        if record.round != number or not all(isinstance(each, Real) for each in figures):
            raise ValueError
        Measure(record.measure)
    ran_on = RanOn(**stored["ran_on"]) if "ran_on" in stored else None
    ran_on = ran_on if stored["format"] > 1 else RanOn(None, "torch")
    settings = stored["config"] if stored["format"] > 2 else with_earlier_reading(stored["config"])
    return TrainingConfig.from_dict(settings), history, ran_on


def with_earlier_reading(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return settings from before version 0.3.0, changed to keep the data that they gave."""
    if (task := settings["task"])["dataset"] not in ("table", "images"):
        return dict(settings)
    return {**settings, "task": {**task, "read_as": "0.2.0"}}


def _fallback_result(run_dir: Path) -> tuple[Path, Result]:
    if found := newest_checkpoint(run_dir):
        return found[0], _result_in(found[1])
    if (run_dir / CHECKPOINTS_FOLDER).exists() or (run_dir / POLICY_FILE).exists():
        raise ValueError  # rounds were played, so an empty history would be wrong
    # No round has been played yet, or this folder only holds the two arms of `dual_ab`.
    path = run_dir / CONFIG_FILE
    return path, (TrainingConfig.from_dict(read_json(path)), [], None)


def checkpoint_paths(run_dir: Path) -> list[Path]:
    """Return the paths of a run's latest, previous and best checkpoints."""
    return [run_dir / CHECKPOINTS_FOLDER / f"{name}.pt" for name in ("latest", "previous", "best")]


def newest_checkpoint(run_dir: Path) -> tuple[Path, dict[str, Any]] | None:
    """Return the path and the content of the newest checkpoint that can be read."""
    from esper.tensor_files import DamagedFileError, load_tensors  # loads torch

    for path in filter(Path.exists, checkpoint_paths(run_dir)):
        with suppress(DamagedFileError):
            return path, load_tensors(path, CHECKPOINT_FORMAT)
    return None


def write_result(
    run_dir: Path, config: TrainingConfig, history: Sequence[RoundRecord], ran_on: RanOn
) -> None:
    """Write a run's config and history to `result.json`, along with any queued extra files."""
    for name, text in _first_files.pop(run_dir, {}).items():
        (run_dir / name).parent.mkdir(exist_ok=True)
        write_atomically(run_dir / name, text.encode(errors="replace"))
    result = {
        "format": RESULT_FORMAT,
        "config": config.to_dict(),
        "versions": _versions(),
        "ran_on": asdict(ran_on),
        "history": [asdict(record) for record in history],
    }
    write_json(run_dir / RESULT_FILE, result)


@cache
def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in ("esper-morph", "torch", "torchvision", "numpy", "scikit-learn", "hydra-core"):
        with suppress(metadata.PackageNotFoundError):  # `make run` may leave torchvision out
            versions[name] = metadata.version(name)
    return versions
