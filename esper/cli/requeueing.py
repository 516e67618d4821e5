"""How a job that Slurm has requeued finds the run that it began."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

from omegaconf import OmegaConf

from esper.config import TrainingConfig
from esper.run_folder import holds_run, read_note, read_result

SLURM_FILE = ".slurm_job"


def slurm_note() -> dict[str, str]:
    """The file by which a requeued job knows its run."""
    job = os.environ.get("SLURM_JOB_ID")
    return {SLURM_FILE: job} if job else {}


def sweep_before_requeue(folder: Path, overrides: Sequence[str]) -> Path | None:
    """The folder in which this Slurm job began this sweep, if the job has been restarted."""
    for note in _notes_of_this_job(folder.parent.glob(f"*/*/{SLURM_FILE}")):
        launched = note.parents[1] / "multirun.yaml"
        if launched.is_file() and OmegaConf.load(launched).hydra.overrides.task == overrides:
            return launched.parent
    return None


def run_before_requeue(run_dir: Path, config: TrainingConfig) -> Path | None:
    """The folder in which this Slurm job began this run, if the job has been restarted."""
    # The default folder has the time in its name, so the first try's is another beside it.
    beside = run_dir.parent.glob(f"*/{SLURM_FILE}")
    notes = _notes_of_this_job(chain(beside, Path("outputs").glob(f"*/*/{SLURM_FILE}")))
    for note in sorted(notes, key=lambda note: note.parent != run_dir):
        if holds_run(note.parent) and is_same_run(read_result(note.parent)[0], config):
            return note.parent
    return None


def _notes_of_this_job(notes: Iterable[Path]) -> list[Path]:
    if os.environ.get("SLURM_RESTART_COUNT", "0") == "0":
        return []
    return [note for note in notes if read_note(note) == os.environ.get("SLURM_JOB_ID")]


def is_same_run(stored: TrainingConfig, config: TrainingConfig) -> bool:
    """But for what a run fills in as it starts."""
    filled = replace(config, hardware=stored.hardware, required_plugins=stored.required_plugins)
    return filled == stored
