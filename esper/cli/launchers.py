"""This module adapts jobs to Hydra's launchers: sharing cores, waiting, and Slurm requeues."""

import os
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from joblib import cpu_count
from omegaconf import OmegaConf

from esper.config import TrainingConfig
from esper.runs.folder import holds_run, read_note, read_result

SLURM_FILE = ".slurm_job"


@contextmanager
def waiting_for_every_job(launcher: Any) -> Iterator[None]:
    """Make submitit's submission block until every job has ended.

    Hydra collects the results in turn and raises at the first job that was killed, which would
    otherwise end the sweep while other jobs still run.
    """
    if "submitit" not in launcher._target_:
        yield
        return
    import submitit

    usual = submitit.AutoExecutor

    class WaitingExecutor(submitit.AutoExecutor):
        def map_array(self, *arguments: Any) -> Any:
            """Submit the jobs, and return them once all have ended."""
            jobs = super().map_array(*arguments)
            for job in jobs:
                job.wait()
            return jobs

    submitit.AutoExecutor = WaitingExecutor  # type: ignore[misc]
    try:
        yield
    finally:
        submitit.AutoExecutor = usual  # type: ignore[misc]


def _shares_this_machine(launcher: Any) -> bool:
    return bool(launcher._target_.endswith(("JoblibLauncher", ".LocalLauncher")))


def workers_for_a_job(launcher: Any, backend: str) -> int | None:
    """Return how many CPU workers this job gets, or None unless jobs share one machine's CPU."""
    jobs = int(os.environ.get("ESPER_SWEEP_JOBS", 0))
    if not jobs or not _shares_this_machine(launcher) or backend in ("cuda", "multi_gpu"):
        return None
    cores, at_once = cpu_count(), int(getattr(launcher, "n_jobs", jobs))
    if at_once < 0:
        at_once += cores + 1  # as joblib counts
    return max(1, cores // max(1, min(jobs, at_once)))


def exit_with_sweep(launcher: Any) -> None:
    """Start a thread that ends this job's process if the process that launched the sweep dies."""
    sweep = int(os.environ.get("ESPER_SWEEP_PID", os.getpid()))

    def watch() -> None:
        with suppress(OSError):
            while True:
                os.kill(sweep, 0)  # sends nothing, but fails once the process is gone
                time.sleep(0.5)
        os._exit(1)

    if os.name == "posix" and sweep != os.getpid() and _shares_this_machine(launcher):
        threading.Thread(target=watch, daemon=True).start()


def slurm_marker() -> dict[str, str]:
    """Return the name and content of a marker file that lets a requeued Slurm job find its run."""
    job = os.environ.get("SLURM_JOB_ID")
    return {SLURM_FILE: job} if job else {}


def sweep_before_requeue(folder: Path, overrides: Sequence[str]) -> Path | None:
    """Return the sweep folder of this Slurm job's earlier attempt, or None if not requeued."""
    for marker in _markers_of_this_job(folder.parent.glob(f"*/*/{SLURM_FILE}")):
        launched = marker.parents[1] / "multirun.yaml"
        if launched.is_file() and OmegaConf.load(launched).hydra.overrides.task == overrides:
            return launched.parent
    return None


def run_before_requeue(run_dir: Path, config: TrainingConfig) -> Path | None:
    """Return the run folder of this Slurm job's earlier attempt, or None if not requeued."""
    # The default folder has the time in its name, so the first attempt's folder is a sibling.
    beside = run_dir.parent.glob(f"*/{SLURM_FILE}")
    markers = _markers_of_this_job(chain(beside, Path("outputs").glob(f"*/*/{SLURM_FILE}")))
    for marker in sorted(markers, key=lambda marker: marker.parent != run_dir):
        if holds_run(marker.parent) and _is_same_run(read_result(marker.parent)[0], config):
            return marker.parent
    return None


def _markers_of_this_job(markers: Iterable[Path]) -> list[Path]:
    if os.environ.get("SLURM_RESTART_COUNT", "0") == "0":
        return []
    return [marker for marker in markers if read_note(marker) == os.environ.get("SLURM_JOB_ID")]


def _is_same_run(stored: TrainingConfig, config: TrainingConfig) -> bool:
    """Say whether two configs are equal, ignoring the settings that a run fills in at its start."""
    filled = replace(config, hardware=stored.hardware, required_plugins=stored.required_plugins)
    return replace(filled, task=replace(config.task, read_as=stored.task.read_as)) == stored
