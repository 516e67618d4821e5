"""A run's state after a round: the latest, the one before it, and the best."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from esper.errors import ConfigError
from esper.files import cannot_write
from esper.runs.folder import CHECKPOINT_FORMAT, checkpoint_paths, newest_checkpoint
from esper.tensor_files import save_tensors


def save_checkpoint(run_dir: Path, state: dict[str, Any], is_best: bool) -> None:
    latest, previous, best = checkpoint_paths(run_dir)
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
    paths, found = [p for p in checkpoint_paths(run_dir) if p.exists()], newest_checkpoint(run_dir)
    if found is None:
        if paths:
            raise ConfigError(
                f"Every checkpoint in {paths[0].parent} is damaged. Restore one, or start anew."
            )
        return None
    path, state = found
    for broken in paths[: paths.index(path)]:
        warn(f"{broken} is damaged, so the run goes on from {path.name}.")
        broken.replace(broken.with_suffix(".damaged"))  # or it would replace a good one
    return state
