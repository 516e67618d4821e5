"""A run's state after a round: the latest, the one before it, and the best."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from esper.errors import ConfigError
from esper.files import cannot_write
from esper.run_folder import CHECKPOINTS_FOLDER
from esper.simic.tensor_files import DamagedFileError, load_tensors, save_tensors

CHECKPOINT_FORMAT = 1


def save_checkpoint(run_dir: Path, state: dict[str, Any], is_best: bool) -> None:
    latest, previous, best = _paths(run_dir)
    try:
        latest.parent.mkdir(exist_ok=True)
        if latest.exists():
            latest.replace(previous)
    except OSError as error:
        raise cannot_write(latest, error) from None
    # The best goes first: once the latest is there, its round is never played again.
    save_tensors({"format": CHECKPOINT_FORMAT, **state}, *[best] * is_best, latest)


def load_checkpoint(run_dir: Path, warn: Callable[[str], None]) -> dict[str, Any] | None:
    """The newest that can be read, or None if the run never finished a round."""
    latest, previous, best = _paths(run_dir)
    damaged: list[Path] = []
    for path in filter(Path.exists, (latest, previous, best)):
        try:
            state = load_tensors(path, CHECKPOINT_FORMAT)
        except DamagedFileError:
            damaged.append(path)
            continue
        for broken in damaged:
            warn(f"{broken} is damaged, so the run goes on from {path.name}.")
            broken.replace(broken.with_suffix(".damaged"))  # or it would replace a good one
        return state
    if damaged:
        raise ConfigError(
            f"Every checkpoint in {latest.parent} is damaged. Restore one, or start a new run."
        )
    return None


def _paths(run_dir: Path) -> list[Path]:
    return [run_dir / CHECKPOINTS_FOLDER / f"{name}.pt" for name in ("latest", "previous", "best")]
